"""An answer in OpenAI's shapes, whole or in chunks."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tokenizers import Tokenizer

from qcfuse.engines.base import Step
from qcfuse.generation import Generation
from qcfuse.prompt.detokenizer import Piece
from qcfuse.server.schemas import Chat
from qcfuse.types import Answer

Event = tuple[Piece, Step | None]
Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Reply:
    def __init__(self, chat: Chat, model: str, stream: Generation, tokenizer: Tokenizer) -> None:
        self._chat, self._stream, self._tokenizer = chat, stream, tokenizer
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, events: Sequence[Event]) -> Json:
        answer = self._answer
        message = {"role": "assistant", "content": answer.text, "reasoning_content": answer.reasoning or None}
        choice = {
            "index": 0,
            "message": message,
            "logprobs": self._logprobs([step for _, step in events if step]),
            "finish_reason": answer.finish_reason,
        }
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [choice],
            **self._usage(),
            **self._extra(),
        }

    def opening(self) -> Json:
        return self._chunk({"role": "assistant", "content": ""})

    def chunks(self, event: Event) -> list[Json]:
        piece, step = event
        parts = {"content": piece.text, "reasoning_content": piece.reasoning}
        delta = {name: text for name, text in parts.items() if text}
        logprobs = self._logprobs([step]) if step else None
        chunks = [self._chunk(delta, logprobs)] if delta or logprobs else []
        if step is None:
            chunks.append({**self._chunk({}, finish_reason=self._answer.finish_reason), **self._extra()})
            if self._chat.stream_options.include_usage:
                chunks.append({**chunks[-1], "choices": [], **self._usage()})
        return chunks

    @property
    def _answer(self) -> Answer:
        assert self._stream.answer is not None
        return self._stream.answer

    def _chunk(self, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}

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
        return {"qcfuse": {"stats": asdict(answer.stats), "sources": [asdict(s) for s in answer.sources]}}

    def _logprobs(self, steps: Sequence[Step]) -> Json | None:
        if not self._chat.logprobs:
            return None

        def entry(token: int, logprob: float | None) -> Json:
            text = self._tokenizer.decode([token], skip_special_tokens=False)
            value = _LEAST_LOGPROB if logprob is None else max(logprob, _LEAST_LOGPROB)
            return {
                "token": text,
                "logprob": value,
                "bytes": None if "\ufffd" in text else list(text.encode()),
            }

        count = self._chat.top_logprobs
        return {
            "content": [
                {
                    **entry(step.token, step.logprob),
                    "top_logprobs": [entry(*pair) for pair in list(step.top_logprobs.items())[:count]],
                }
                for step in steps
            ]
        }
