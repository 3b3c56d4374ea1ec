"""The RAGPulse trace (arXiv 2511.12979) as requests. It has only ids and lengths, so the words are made up.

The system message has the instructions and then the passages. The history follows, and the last message has
the search results and the question. A part has the same words wherever it stands.
"""

import random
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, ValidationError

from qcfuse.errors import DocumentError
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.query import Query
from qcfuse.server.service import Defaults
from qcfuse.types import Passage
from qcfuse_eval.estimating.log import BadLines, Clock, LoggedRequest, lines_of

_TRACE = "0_trace.jsonl"
_TABLES = {
    "sys_prompt": ("1_sys_prompt.jsonl", "sys_prompt_id"),
    "passages_ids": ("2_passages.jsonl", "passage_id"),
    "history": ("3_history.jsonl", "history_id"),
    "user_input": ("4_user_input.jsonl", "user_input_id"),
    "web_search": ("5_web_search.jsonl", "web_search_id"),
}
_MAX_PART_TOKENS = 100_000
_SENTENCE_TOKENS, _TURN_TOKENS = 20, 12
_MAX_TURNS = 16


class _Request(BaseModel):
    timestamp: FiniteFloat
    hash_ids: dict[str, list[NonNegativeInt]]
    session_id: str | int = ""


def _lengths(path: Path, name: str) -> dict[int, int]:
    bad, lengths = BadLines(), {}
    for number, record in lines_of(path, bad):
        part, length = record.get(name), record.get("token_length")
        if isinstance(part, int) and isinstance(length, int) and 0 <= length <= _MAX_PART_TOKENS:
            lengths[part] = length
        else:
            bad.add(number, f"it needs `{name}`, and a `token_length` of up to {_MAX_PART_TOKENS:,}")
    bad.refuse(path)
    return lengths


def passages_asked(folder: Path) -> Iterator[tuple[float, int]]:
    """Yield the time and the id of each passage of each request."""
    clock = Clock(folder)
    for number, record in lines_of(folder / _TRACE, bad := BadLines()):
        try:
            request = _Request.model_validate(record)
            seconds = clock.read(number, request.timestamp)
            yield from ((seconds, part) for part in request.hash_ids.get("passages_ids", ()))
        except ValidationError:
            bad.add(number, "it needs a `timestamp` and `hash_ids`")
    bad.refuse(folder / _TRACE)


class RagPulse:
    """RAGPulse's folder, read as passages and chat requests."""

    def __init__(self, folder: Path, prompts: PromptBuilder) -> None:
        if not (folder / _TRACE).is_file():
            raise DocumentError(f"{folder} has no {_TRACE}. Give RAGPulse's folder, or a file of requests.")
        self._folder = folder
        self._lengths = {kind: _lengths(folder / file, name) for kind, (file, name) in _TABLES.items()}
        spelled = map(prompts.offset_decoder.token, range(prompts.tokenizer.get_vocab_size()))
        words = [w for w in spelled if re.fullmatch(" [A-Za-z]{3,}", w)]
        self._words = [word for word in words if len(prompts.text_tokens(word)) == 1]
        self._openings = [word for word in self._words if word.istitle()] or self._words
        self._text = lru_cache(1 << 14)(self._random_text)

    def _random_text(self, kind: str, part: int, fewer: int = 0) -> str:
        """Make up a part's text. With the line break after it, it has the part's length less `fewer`."""
        draw, count = random.Random(f"{kind} {part}"), max(self._lengths[kind][part] - fewer - 2, 1)
        words = draw.choices(self._words, k=count)
        for index in range(_SENTENCE_TOKENS, count - 2, _SENTENCE_TOKENS):
            words[index : index + 2] = ".", draw.choice(self._openings)
        return "".join(words) + ("?" if kind == "user_input" else ".")

    def passages(self) -> list[Passage]:
        return [Passage(self._text("passages_ids", part)) for part in self._lengths["passages_ids"]]

    def requests(self, defaults: Defaults, bad: BadLines) -> Iterator[LoggedRequest]:
        asked: dict[str | int, list[int]] = {}
        for number, record in lines_of(self._folder / _TRACE, bad):
            try:
                request = _Request.model_validate(record)
                messages = self._messages(request.hash_ids, asked.get(request.session_id, ()))
            except (ValidationError, KeyError):
                bad.add(number, "it needs a `timestamp`, and `hash_ids` that the other files list")
                continue
            if request.session_id:
                asked.setdefault(request.session_id, []).extend(request.hash_ids.get("user_input", ()))
            query = Query(messages=messages, context="find", method=defaults.method, ratio=defaults.ratio)
            yield LoggedRequest(number, request.timestamp, query)

    def _messages(self, parts: dict[str, list[int]], asked: Sequence[int]) -> list[dict[str, str]]:
        """Build a request's messages. Its session's earlier questions, `asked`, make it one conversation."""

        def joined(*kinds: str) -> str:
            return "\n".join(self._text(kind, part) for kind in kinds for part in parts.get(kind, ()))

        turns = [("system", joined("sys_prompt", "passages_ids"))]
        if history := parts.get("history"):
            earlier = [self._text("user_input", part) for part in asked[-_MAX_TURNS:]] or ["Hello."]
            fewer = sum(self._lengths["user_input"][part] + _TURN_TOKENS for part in asked[-_MAX_TURNS:])
            replies = [self._text("history", part, fewer * (not i)) for i, part in enumerate(history)]
            turns += [turn for question in earlier for turn in (("user", question), ("assistant", "So."))]
            turns[-1] = "assistant", "\n".join(replies)
        turns.append(("user", joined("web_search", "user_input")))
        return [{"role": role, "content": content} for role, content in turns]
