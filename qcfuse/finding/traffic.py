"""Noticing text that comes back in other company. It remembers recent prompts, in memory only."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.store.passages.index import shares
from qcfuse.store.passages.matching import LEAST_SHARED, Text, cover

_REMEMBERED_TOKENS = 2 * 10**6
_PROMPTS_COMPARED = 32


class _Seen(NamedTuple):
    scope: bytes
    namespace: bytes
    text: Text


class Repeat(NamedTuple):
    positions: range
    opening: bool
    """Whether the earlier prompt was the same all the way up to here."""


class Traffic:
    """For one thread."""

    def __init__(self) -> None:
        self._prompts: deque[_Seen] = deque()
        self._latest: dict[int, _Seen] = {}
        """For each mark, salted with its namespace, the last prompt that had it."""
        self._tokens = 0

    def see(
        self, scope: bytes, namespace: bytes, text: Text, free: NDArray[np.bool_], turns: NDArray[np.int64]
    ) -> list[Repeat]:
        """Remember a prompt, and give what it repeats among its `free` positions.

        A prompt's recurring start is the prefix cache's to serve. It counts only in a turn where other text
        has moved, since it may then hold a passage that came first twice. `turns` numbers each token's.
        """
        seen = _Seen(scope, namespace, Text(text.tokens))
        marks = self._marks(seen)
        votes = Counter(self._latest[mark] for mark in marks if mark in self._latest)
        runs = [
            (run, run.start == run.first == 0)
            for earlier, _ in votes.most_common(_PROMPTS_COMPARED)
            for run in text.runs(earlier.text)
        ]
        self._remember(seen, marks)
        repeats = [
            Repeat(range(run.start, run.start + run.length), opening)
            for run, opening in cover(runs, free)
            if run.length >= LEAST_SHARED
        ]
        moved = {turns[repeat.positions.start] for repeat in repeats if not repeat.opening}
        return [repeat for repeat in repeats if turns[repeat.positions.start] in moved]

    def forget(self, texts: Sequence[tuple[bytes, Text]]) -> None:
        """Drop the prompts that hold any of these, each of which comes with its scope."""
        scopes = {scope for scope, _ in texts}
        marks = {(scope, mark): text for scope, text in texts for mark in text.marks}
        for seen in [seen for seen in self._prompts if seen.scope in scopes]:
            near = {marks.get((seen.scope, mark)) for mark in seen.text.marks}
            if any(text and shares(text, seen.text) for text in near):
                self._prompts.remove(seen)
                self._drop(seen)

    def _remember(self, seen: _Seen, marks: Sequence[int]) -> None:
        self._prompts.append(seen)
        self._latest.update(dict.fromkeys(marks, seen))
        self._tokens += len(seen.text.tokens)
        while self._tokens > _REMEMBERED_TOKENS:
            self._drop(self._prompts.popleft())

    def _drop(self, seen: _Seen) -> None:
        self._tokens -= len(seen.text.tokens)
        for mark in self._marks(seen):
            if self._latest.get(mark) is seen:
                del self._latest[mark]

    @staticmethod
    def _marks(seen: _Seen) -> list[int]:
        salt = int.from_bytes(seen.namespace, "big")
        return [mark ^ salt for mark in seen.text.marks]
