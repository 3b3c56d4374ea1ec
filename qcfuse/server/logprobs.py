"""The log-probabilities of an answer's text, in OpenAI's two shapes."""

from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any

from tokenizers import Tokenizer

from qcfuse.engines.base import Step
from qcfuse.prompt.detokenizer import Piece, token_bytes

Event = tuple[Piece, Step | None]
Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


class Logprobs:
    """Lists a token once its text has been sent, so that the tokens' bytes join to that text.

    Thinking, calls, the end token and a stop string are not in the text, and so are not listed.
    """

    def __init__(self, tokenizer: Tokenizer, alternatives: int) -> None:
        self._tokenizer, self._alternatives = tokenizer, alternatives
        self._waiting: list[tuple[Step, bytes]] = []
        self._unlisted, self._begun, self._offset = "", False, 0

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

    def _take(self, piece: Piece, step: Step | None) -> list[Json]:
        self._unlisted += piece.text
        if step and not step.ends:
            self._waiting.append((step, token_bytes(self._tokenizer, step.token)))
        if piece.ends_thought:
            self._waiting = []
        if not self._begun and piece.text:
            self._begun = True
            # What came before the text's first word: space that was dropped.
            raw, text = self._raw(), piece.text.encode()
            spaces = len(text) - len(text.lstrip())
            self._keep(len(self._raw()) - min(len(raw), len(raw.lstrip()) + spaces), len(self._raw()))
        if step is None or piece.calls:
            raw = self._raw() if self._unlisted else b""
            ends = range(min(len(raw), len(self._unlisted.encode())), -1, -1)
            self._keep(0, next(end for end in ends if self._unlisted.startswith(_text(raw[:end]))))
        elif not self._unlisted or _text(self._raw()) != self._unlisted:
            return []
        ready, self._waiting, self._unlisted = self._waiting, [], ""
        return [self._listed(*token) for token in ready]

    def _raw(self) -> bytes:
        return b"".join(raw for _, raw in self._waiting)

    def _keep(self, start: int, end: int) -> None:
        """Cut the waiting tokens down to these of their bytes."""
        places = accumulate((len(raw) for _, raw in self._waiting), initial=0)
        self._waiting = [
            (step, kept)
            for (step, raw), at in zip(self._waiting, places, strict=False)
            if (kept := raw[max(start - at, 0) : max(end - at, 0)]) or not raw
        ]

    def _listed(self, step: Step, raw: bytes) -> Json:
        others = islice(step.top_logprobs.items(), self._alternatives)
        top = [self._entry(token, value, token_bytes(self._tokenizer, token)) for token, value in others]
        return {**self._entry(step.token, step.logprob, raw), "top_logprobs": top}

    def _entry(self, token: int, logprob: float | None, raw: bytes) -> Json:
        value = _LEAST_LOGPROB if logprob is None else max(logprob, _LEAST_LOGPROB)
        text = _text(raw) or self._tokenizer.decode([token], skip_special_tokens=False)
        return {"token": text, "logprob": value, "bytes": list(raw)}
