"""Answers in the shapes of OpenAI's chats and completions, whole or in chunks."""

import json
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Protocol

from tokenizers import Tokenizer

from qcfuse.generation import Generation
from qcfuse.server.logprobs import Event, Json, Logprobs
from qcfuse.server.schemas import ChunkOptions
from qcfuse.structure.calls import Call


@dataclass(frozen=True)
class Asked:
    """What a reply needs to know of its request."""

    model: str
    tokenizer: Tokenizer
    alternatives: int | None
    """How many of the likeliest tokens to list. None lists no log-probabilities."""
    numbered: bool
    """Whether the sources have the numbers that a template is given."""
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


class Shape(Protocol):
    """A route's reply. It is given every event of one answer after another."""

    def take(self, stream: Generation, event: Event) -> str:
        """Returns the server-sent events that tell of it."""

    def ending(self, failure: Json | None = None) -> str: ...

    def whole(self) -> Json: ...


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def call_id() -> str:
    """Nine letters and digits, since Mistral's chat templates take no other."""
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


class Reply:
    """To a chat, or else to a completion."""

    def __init__(self, asked: Asked, *, chat: bool, options: ChunkOptions) -> None:
        self._asked, self._chat, self._options = asked, chat, options
        self._choices: list[_Choice] = []
        name = new_id("chatcmpl-" if chat else "cmpl-")
        self._head = {"id": name, "created": int(time.time()), "model": asked.model}

    def take(self, stream: Generation, event: Event) -> str:
        (piece, step), chunks = event, []
        if not self._choices or self._choices[-1].stream is not stream:
            self._choices.append(_Choice(stream, self._asked.logprobs()))
            chunks += [self._chunk({"role": "assistant", "content": ""})] if self._chat else []
        choice = self._choices[-1]
        calls = [choice.add_call(call) for call in piece.calls]
        parts = {"content": piece.text, "reasoning_content": piece.reasoning, "tool_calls": calls}
        delta, listed = {name: part for name, part in parts.items() if part}, self._list(choice, event)
        if delta or listed:
            chunks.append(self._chunk(delta, listed))
        if step is None:
            chunks.append(self._chunk({}, None, choice.finish_reason) | self._asked.extra(stream))
        return _encode(chunks)

    def ending(self, failure: Json | None = None) -> str:
        last = [failure] if failure else []
        if self._options.include_usage and not failure:
            last.append(self._chunk({}) | {"choices": []} | self._totals())
        return f"{_encode(last)}data: [DONE]\n\n"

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
            said = {"message": message} if self._chat else {"text": answer.text}
            choices.append(
                {"index": index, **said, "logprobs": choice.listed, "finish_reason": choice.finish_reason}
            )
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, **self._totals()}

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        said = {"delta": delta} if self._chat else {"text": delta.get("content", "")}
        choice = {
            "index": len(self._choices) - 1,
            **said,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        chunk: Json = {**self._head, "object": kind, "choices": [choice]}
        if self._options.continuous_usage_stats:
            return chunk | {"usage": self._usage()}
        return chunk | {"usage": None} if self._options.include_usage else chunk

    def _totals(self) -> Json:
        """The statistics are the first answer's."""
        return {"usage": self._usage(), **self._asked.extra(self._choices[0].stream)}

    def _usage(self) -> Json:
        """So far. The prompt is counted once."""
        first = self._choices[0].stream
        prompt, completion = (
            len(first.request.prompt.tokens),
            sum(len(own.stream.taken) for own in self._choices),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
        }

    def _list(self, choice: _Choice, event: Event) -> Json | None:
        if choice.logprobs is None:
            return None
        listed = (choice.logprobs.for_chat if self._chat else choice.logprobs.for_completion)([event])
        choice.listed = choice.listed or {}
        for name, values in (listed or {}).items():
            choice.listed.setdefault(name, []).extend(values)
        return listed


def _encode(chunks: Sequence[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
