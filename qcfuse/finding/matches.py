"""Which of the tokens that a prompt shares with known passages may have their cached KV."""

import re
from bisect import bisect, insort
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from qcfuse.finding.outline import Outline
from qcfuse.prompt.matching import (
    GRAM,
    MIN_SHARED,
    Run,
    cover,
    indentation,
    says_the_same,
    starts_unchanged,
)
from qcfuse.prompt.offsets import DecodedText, OffsetDecoder
from qcfuse.store.passage_tables import PassageRecord

_LONGEST_GAP = 256
_MAX_ESCAPED = 6
"""Tokens that escaping makes of one, at worst."""
_WRAPPER_TOKENS = 24
_LAST_WORD = re.compile(r"[0-9A-Za-z][0-9A-Za-z.,:/-]{0,24}\Z")
_GOES_ON = re.compile(r"[0-9A-Za-z]|[.,:/-]\d")


class PassageMatch(NamedTuple):
    """A known passage, or a stretch of it, as it stands in the prompt. Escapes part its runs."""

    known: PassageRecord
    runs: list[Run]
    complete: bool
    """Whether it has the passage's last word."""

    @property
    def extent(self) -> range:
        return range(self.runs[0].start, self.runs[-1].end)


class _Candidate:
    """A known passage, set against a prompt."""

    def __init__(self, known: PassageRecord, prompt: Outline, offset_decoder: OffsetDecoder) -> None:
        self.known, self._prompt, self._offset_decoder = known, prompt, offset_decoder
        self.runs = sorted(prompt.text.runs(known.text), key=lambda run: run.start)

    @cached_property
    def spelled(self) -> DecodedText:
        return self._offset_decoder(self.known.text.tokens)

    def chain(self, seed: Run) -> list[Run]:
        """With the runs before and after it that only escapes or spaces part from it."""
        chain = [seed]
        for run in reversed(self.runs):
            if self._leads_to(run, chain[0]):
                chain.insert(0, run)
        for run in self.runs:
            if self._leads_to(chain[-1], run):
                chain.append(run)
        return chain

    def has_earlier_part(self, run: Run) -> bool:
        """Whether the prompt has begun the passage already, and then gone another way."""
        return any(
            r.start < run.start and r.first < run.first >= r.first + r.length - GRAM for r in self.runs
        )

    def starts_unchanged(self, run: Run, floor: int) -> bool:
        """It looks at the prompt from position `floor` on."""
        start = max(floor, run.start - _MAX_ESCAPED * run.first - _WRAPPER_TOKENS)
        shown = self._prompt.spelled.of(range(start, run.start + GRAM))
        return starts_unchanged(shown, self.spelled.of(range(run.first + GRAM)))

    def ending(self, run: Run) -> tuple[Run, bool]:
        """Without a last word that goes on differently, as 150 does in 1500; and whether nothing is left."""
        shown, known = self._prompt.spelled, self.spelled
        ours, theirs = shown.starts[run.end], known.starts[run.first + run.length]
        complete = not any(map(str.isalnum, known.text[theirs:]))
        word = _LAST_WORD.search(shown.text, max(shown.starts[run.start], ours - 25), ours)
        if word and (_GOES_ON.match(shown.text, ours) or _GOES_ON.match(known.text, theirs)):
            end = shown.tokens(range(*word.span())).start
            return run.part(run.start, max(end, run.start + 1)), False
        return run, complete

    def _leads_to(self, one: Run, other: Run) -> bool:
        gaps = other.start - one.end, other.first - one.first - one.length
        if (
            other.start <= one.start
            or other.first <= one.first
            or not -GRAM < min(gaps) <= max(gaps) < _LONGEST_GAP
        ):
            return False
        prompt, start, first = self._prompt.spelled, one.end - GRAM, one.first + one.length - GRAM
        shown, known = (
            prompt.of(range(start, other.start + GRAM)),
            self.spelled.of(range(first, other.first + GRAM)),
        )
        if says_the_same(shown, known):
            return True
        ours, theirs = (
            indentation(own.text, own.starts[at]) for own, at in ((prompt, start), (self.spelled, first))
        )
        return ours != theirs and says_the_same(shown, known, ours - theirs)


def find_copies(
    passages: Sequence[PassageRecord], prompt: Outline, offset_decoder: OffsetDecoder
) -> list[PassageMatch]:
    """In order of position. Where several passages share text, the one with the longest run has it."""
    candidates = [_Candidate(known, prompt, offset_decoder) for known in passages]
    seeds = sorted(((run, own) for own in candidates for run in own.runs), key=lambda pair: -pair[0].length)
    free, copies = prompt.fusable.copy(), list[PassageMatch]()
    seen, doubtful = set[tuple[Run, _Candidate]](), list[tuple[_Candidate, list[Run]]]()

    def take(candidate: _Candidate, chain: list[Run]) -> None:
        runs = cover(chain, free)
        if sum(run.length for run in runs) >= MIN_SHARED:
            runs[-1], complete = candidate.ending(runs[-1])
            free[runs[0].start : runs[-1].end] = False
            insort(copies, PassageMatch(candidate.known, runs, complete), key=_start)

    # Text that repeats itself has runs without number, so only so many are looked into.
    due = ((r, own) for r, own in seeds if (r, own) not in seen and free[r.start : r.end].sum() >= GRAM)
    for seed, candidate in islice(due, len(free) // GRAM):
        chain = candidate.chain(seed)
        seen.update((run, candidate) for run in chain)
        opening = prompt.turn_at(chain[0].start).tokens.start
        if candidate.has_earlier_part(chain[0]) or not candidate.starts_unchanged(chain[0], opening):
            doubtful.append((candidate, chain))
        else:
            take(candidate, chain)

    # Right behind another passage, one that has lost its start follows no edit.
    for candidate, chain in sorted(doubtful, key=lambda pair: pair[1][0].start):
        may_be_trimmed = candidate.known.learned or not candidate.has_earlier_part(chain[0])
        if may_be_trimmed and (at := bisect(copies, chain[0].start, key=_start)):
            before, start = copies[at - 1], chain[0].start
            end = min(before.extent.stop, start)
            on_next_line = "\n" in prompt.spelled.of(range(end, start + 2)) and start - end <= 1
            parted = on_next_line or (before.complete and start - end <= GRAM)
            if parted and before.known is not candidate.known and candidate.starts_unchanged(chain[0], end):
                take(candidate, chain)
    return copies


def _start(copy: PassageMatch) -> int:
    return copy.extent.start
