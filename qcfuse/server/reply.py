"""An answer in OpenAI's shapes, whole or in chunks."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict

from qcfuse.generation import Generation
from qcfuse.server.logprobs import Event, Json, Logprobs
from qcfuse.types import Answer


class Reply:
    """To a chat, or else to a completion. `numbered` sources have the numbers that a template is given."""

    def __init__(
        self, model: str, stream: Generation, logprobs: Logprobs | None, *, chat: bool, numbered: bool
    ) -> None:
        self._stream, self._logprobs, self._chat, self._numbered = stream, logprobs, chat, numbered
        name = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, events: Sequence[Event]) -> Json:
        answer = self._answer
        message = {"role": "assistant", "content": answer.text, "reasoning_content": answer.reasoning or None}
        body = self._body(message, self._listed(events), answer.finish_reason, whole=True)
        return {**body, **self._usage(), **self._extra()}

    def opening(self) -> list[Json]:
        return [self._body({"role": "assistant", "content": ""})] if self._chat else []

    def chunks(self, event: Event, include_usage: bool) -> list[Json]:
        piece, step = event
        parts = {"content": piece.text, "reasoning_content": piece.reasoning}
        delta = {name: text for name, text in parts.items() if text}
        logprobs = self._listed([event])
        chunks = [self._body(delta, logprobs)] if delta or logprobs else []
        if step is None:
            chunks.append({**self._body({}, finish_reason=self._answer.finish_reason), **self._extra()})
            if include_usage:
                chunks.append({**chunks[-1], "choices": [], **self._usage()})
        return chunks

    @property
    def _answer(self) -> Answer:
        assert self._stream.answer is not None
        return self._stream.answer

    def _body(
        self,
        message: Json,
        logprobs: Json | None = None,
        finish_reason: str | None = None,
        whole: bool = False,
    ) -> Json:
        said: Json
        if not self._chat:
            kind, said = "text_completion", {"text": message.get("content", "")}
        elif whole:
            kind, said = "chat.completion", {"message": message}
        else:
            kind, said = "chat.completion.chunk", {"delta": message}
        choice = {"index": 0, **said, "logprobs": logprobs, "finish_reason": finish_reason}
        return {**self._head, "object": kind, "choices": [choice]}

    def _usage(self) -> Json:
        prompt, completion = self._answer.stats.prompt_tokens, len(self._answer.token_ids)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._stream.cached_tokens},
        }
        return {"usage": usage}

    def _extra(self) -> Json:
        answer = self._answer
        sources = [vars(source) for source in answer.sources]
        if self._numbered:
            sources = [{"number": number, **source} for number, source in enumerate(sources, 1)]
        return {"qcfuse": {"stats": asdict(answer.stats), "sources": sources}}

    def _listed(self, events: Sequence[Event]) -> Json | None:
        if self._logprobs is None:
            return None
        return self._logprobs.for_chat(events) if self._chat else self._logprobs.for_completion(events)
