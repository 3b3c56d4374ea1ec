"""Formatting answers as OpenAI's chat completions and completions, whole or streamed."""

import json
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate, islice
from typing import Any, Protocol

from tokenizers import Tokenizer

from qcfuse.generation import Generation
from qcfuse.outputs import TokenOutput
from qcfuse.prompt.detokenizer import Piece, token_bytes
from qcfuse.prompt.tool_calls import Call
from qcfuse.server.schemas import ChunkOptions

Event = tuple[Piece, TokenOutput | None]  # New text and its token, which is None in an answer's last event.
Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def _decode(raw: bytes) -> str:
    return raw.decode(errors="replace")


class Logprobs:
    """Builds an answer's `logprobs`. A token is held back until its text is sent, so that the two agree.

    Thinking, tool calls, the end token and a stop string are not in the text, and so are not listed.
    """

    def __init__(self, tokenizer: Tokenizer, alternatives: int) -> None:
        self._tokenizer, self._alternatives = tokenizer, alternatives
        self._waiting: list[tuple[TokenOutput, bytes]] = []
        self._pending_text, self._begun, self._offset = "", False, 0

    def for_chat(self, events: Sequence[Event]) -> Json | None:
        entries = [entry for event in events for entry in self._take(*event)]
        return {"content": entries} if entries or events[-1][1] is None else None

    def for_completion(self, events: Sequence[Event]) -> Json | None:
        if not (listed := self.for_chat(events)):
            return None
        entries = listed["content"]
        tokens = [entry["token"] for entry in entries]
        *offsets, self._offset = accumulate(map(len, tokens), initial=self._offset)
        return {
            "tokens": tokens,
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{o["token"]: o["logprob"] for o in e["top_logprobs"][::-1]} for e in entries],
            "text_offset": offsets,
        }

    def _take(self, piece: Piece, step: TokenOutput | None) -> list[Json]:
        self._pending_text += piece.text
        if step and not step.ends:
            self._waiting.append((step, token_bytes(self._tokenizer, step.token)))
        if piece.ends_thought:
            self._waiting = []
        if not self._begun and piece.text:
            self._begun = True
            # Drop the leading white space that was stripped from the text.
            raw, text = self._waiting_bytes(), piece.text.encode()
            spaces = len(text) - len(text.lstrip())
            self._trim(
                len(self._waiting_bytes()) - min(len(raw), len(raw.lstrip()) + spaces),
                len(self._waiting_bytes()),
            )
        if step is None or piece.calls:
            raw = self._waiting_bytes() if self._pending_text else b""
            ends = range(min(len(raw), len(self._pending_text.encode())), -1, -1)
            self._trim(0, next(end for end in ends if self._pending_text.startswith(_decode(raw[:end]))))
        elif not self._pending_text or _decode(self._waiting_bytes()) != self._pending_text:
            return []
        ready, self._waiting, self._pending_text = self._waiting, [], ""
        return [self._token_entry(*token) for token in ready]

    def _waiting_bytes(self) -> bytes:
        return b"".join(raw for _, raw in self._waiting)

    def _trim(self, start: int, end: int) -> None:
        """Trim the waiting tokens to the range from `start` to `end` of their joined bytes."""
        offsets = accumulate((len(raw) for _, raw in self._waiting), initial=0)
        self._waiting = [
            (step, kept)
            for (step, raw), pos in zip(self._waiting, offsets, strict=False)
            if (kept := raw[max(start - pos, 0) : max(end - pos, 0)]) or not raw
        ]

    def _token_entry(self, step: TokenOutput, raw: bytes) -> Json:
        others = islice(step.top_logprobs.items(), self._alternatives)
        top = [self._entry(token, value, token_bytes(self._tokenizer, token)) for token, value in others]
        return {**self._entry(step.token, step.logprob, raw), "top_logprobs": top}

    def _entry(self, token: int, logprob: float | None, raw: bytes) -> Json:
        value = _MIN_LOGPROB if logprob is None else max(logprob, _MIN_LOGPROB)
        text = _decode(raw) or self._tokenizer.decode([token], skip_special_tokens=False)
        return {"token": text, "logprob": value, "bytes": list(raw)}


@dataclass(frozen=True)
class RequestInfo:
    """What a reply needs to know about its request."""

    model: str
    tokenizer: Tokenizer
    alternatives: int | None
    """How many of the likeliest tokens to list. None lists no log-probabilities."""
    numbered: bool
    """Whether to give each source the number that it has in the prompt's template."""
    ignored: Sequence[str]

    def logprobs(self) -> Logprobs | None:
        return None if self.alternatives is None else Logprobs(self.tokenizer, self.alternatives)

    def extra(self, stream: Generation) -> Json:
        sources = [vars(source) for source in stream.sources]
        if self.numbered:
            sources = [{"number": number, **source} for number, source in enumerate(sources, 1)]
        return {
            "qcfuse": {"stats": asdict(stream.stats()), "sources": sources, "ignored": list(self.ignored)}
        }


class ReplyFormatter(Protocol):
    """Formats one route's reply. It is given every event of each answer, in order."""

    def take(self, stream: Generation, event: Event) -> str:
        """Consume an event, and return the server-sent events to stream for it."""

    def ending(self, failure: Json | None = None) -> str:
        """The last server-sent events of a stream. `failure` is an error's body, if there was one."""

    def whole(self) -> Json:
        """The body of a reply that is not streamed."""


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def call_id() -> str:
    """A tool call's id. It is nine letters and digits, since Mistral's chat templates accept no other."""
    return uuid.uuid4().hex[:9]


@dataclass
class _Choice:
    stream: Generation
    logprobs: Logprobs | None
    listed: Json | None = None
    calls: list[Json] = field(default_factory=list)

    def add_call(self, call: Call) -> Json:
        self.calls.append({"id": call_id(), "type": "function", "function": call._asdict()})
        return {"index": len(self.calls) - 1, **self.calls[-1]}

    @property
    def finish_reason(self) -> str:
        assert self.stream.answer
        reason = self.stream.answer.finish_reason
        return "tool_calls" if self.calls and reason == "stop" else reason


class ChatFormatter:
    """Formats the reply to a chat, or to a completion if `chat` is false."""

    def __init__(self, asked: RequestInfo, *, chat: bool, options: ChunkOptions) -> None:
        self._info, self._chat, self._options = asked, chat, options
        self._choices: list[_Choice] = []
        name = new_id("chatcmpl-" if chat else "cmpl-")
        self._head = {"id": name, "created": int(time.time()), "model": asked.model}

    def take(self, stream: Generation, event: Event) -> str:
        (piece, step), chunks = event, []
        if not self._choices or self._choices[-1].stream is not stream:
            self._choices.append(_Choice(stream, self._info.logprobs()))
            chunks += [self._chunk({"role": "assistant", "content": ""})] if self._chat else []
        choice = self._choices[-1]
        calls = [choice.add_call(call) for call in piece.calls]
        parts = {"content": piece.text, "reasoning_content": piece.reasoning, "tool_calls": calls}
        delta, listed = (
            {name: part for name, part in parts.items() if part},
            self._new_logprobs(choice, event),
        )
        if delta or listed:
            chunks.append(self._chunk(delta, listed))
        if step is None:
            chunks.append(self._chunk({}, None, choice.finish_reason) | self._info.extra(stream))
        return _as_sse(chunks)

    def ending(self, failure: Json | None = None) -> str:
        last = [failure] if failure else []
        if self._options.include_usage and not failure:
            last.append(self._chunk({}) | {"choices": []} | self._totals())
        return f"{_as_sse(last)}data: [DONE]\n\n"

    def whole(self) -> Json:
        choices = []
        for index, choice in enumerate(self._choices):
            answer = choice.stream.answer
            assert answer
            message: Json = {
                "role": "assistant",
                "content": answer.text,
                "reasoning_content": answer.reasoning or None,
            }
            if choice.calls:
                message |= {"content": answer.text or None, "tool_calls": choice.calls}
            payload = {"message": message} if self._chat else {"text": answer.text}
            choices.append(
                {"index": index, **payload, "logprobs": choice.listed, "finish_reason": choice.finish_reason}
            )
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, **self._totals()}

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        payload = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
        choice = {
            "index": len(self._choices) - 1,
            **payload,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        chunk: Json = {**self._head, "object": kind, "choices": [choice]}
        if self._options.continuous_usage_stats:
            return chunk | {"usage": self._usage()}
        return chunk | {"usage": None} if self._options.include_usage else chunk

    def _totals(self) -> Json:
        """The usage, and the first answer's statistics and sources."""
        return {"usage": self._usage(), **self._info.extra(self._choices[0].stream)}

    def _usage(self) -> Json:
        """The token counts so far. The prompt is counted once, however many answers there are."""
        first = self._choices[0].stream
        prompt = len(first.request.prompt.tokens)
        completion = sum(len(choice.stream.generated) for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        }

    def _new_logprobs(self, choice: _Choice, event: Event) -> Json | None:
        if choice.logprobs is None:
            return None
        listed = (choice.logprobs.for_chat if self._chat else choice.logprobs.for_completion)([event])
        choice.listed = choice.listed or {}
        for name, values in (listed or {}).items():
            choice.listed.setdefault(name, []).extend(values)
        return listed


def _as_sse(chunks: Sequence[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
