"""The recent prompts, with which a new one is compared. They are kept in memory only."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.finding.outline import Turn
from qcfuse.prompt.matching import GRAM, Run, Text, stretches

_REMEMBERED_TOKENS = 8 * 10**6
_PROMPTS_COMPARED = 32
_RECENT_PROMPTS = 256
_TOKENS_COMPARED = 32
"""For each of the new prompt's own."""


class Seen(NamedTuple):
    tenant: str
    era: str
    namespace: bytes
    time: float
    text: Text
    turns: list[Turn]
    history: int
    parts: NDArray[np.int8]
    """For each token, the `Part` of its message that it is a word of."""


class Traffic:
    """For one thread."""

    def __init__(self) -> None:
        self._prompts: deque[Seen] = deque()
        self._latest: dict[int, Seen] = {}
        """For each mark, salted with its namespace and era, the last prompt that had it in unknown text."""
        self._tokens = 0

    def see(self, seen: Seen, unknown: NDArray[np.bool_]) -> list[tuple[Run, Seen]]:
        """Remember a prompt. Gives what it shares with earlier ones that have most of its `unknown` text."""
        text = Text(seen.text.tokens)  # The copy's index of grams is not kept.
        parts = (text.tokens[max(0, own.start - 2) : own.stop + 2] for own in stretches(unknown, GRAM))
        marks = [mark for part in parts for mark in self._marks(seen._replace(text=Text(part)))]
        alike = [self._latest[mark] for mark in marks if mark in self._latest]
        by_id, runs = {id(earlier): earlier for earlier in alike}, []
        room = _TOKENS_COMPARED * len(text.tokens)
        for key, _ in Counter(map(id, alike)).most_common(_PROMPTS_COMPARED):
            runs += [(run, by_id[key]) for run in text.runs(by_id[key].text)]
            if (room := room - len(by_id[key].text.tokens)) < 0:
                break
        self._prompts.append(seen)
        self._latest.update(dict.fromkeys(marks, seen))
        self._tokens += len(text.tokens)
        while self._tokens > _REMEMBERED_TOKENS:
            self._drop(self._prompts.popleft())
        return runs

    def recent(self, seen: Seen) -> Iterator[Seen]:
        """The latest prompts of its namespace and era."""
        latest = islice(reversed(self._prompts), _RECENT_PROMPTS)
        alike = (own for own in latest if (own.namespace, own.era) == (seen.namespace, seen.era))
        return islice(alike, _PROMPTS_COMPARED)

    def forget(self, is_gone: Callable[[Seen], bool]) -> None:
        prompts, self._prompts = self._prompts, deque()
        for seen in prompts:
            if is_gone(seen):
                self._drop(seen)
            else:
                self._prompts.append(seen)

    def _drop(self, seen: Seen) -> None:
        self._tokens -= len(seen.text.tokens)
        for mark in self._marks(seen):
            if self._latest.get(mark) is seen:
                del self._latest[mark]

    @staticmethod
    def _marks(seen: Seen) -> list[int]:
        salt = int.from_bytes(seen.namespace, "big") ^ int(seen.era[:16], 16)
        return [mark ^ salt for mark in seen.text.marks]
