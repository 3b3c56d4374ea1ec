"""Matching known passages against a prompt, and keeping only the runs whose cached KV is still valid.

If the store has "The limit is 150 dollars" and the prompt has 450, only the text before the number matches.
"""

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
    same_but_for_formatting,
    starts_unchanged,
)
from qcfuse.prompt.offsets import DecodedText, OffsetDecoder
from qcfuse.store.passage_tables import PassageRecord

_MAX_GAP_TOKENS = 256
_MAX_ESCAPED = 6  # The most tokens that escaping can make of one.
_WRAPPER_TOKENS = 24
_LAST_WORD = re.compile(r"[0-9A-Za-z][0-9A-Za-z.,:/-]{0,24}\Z")
_WORD_CONTINUES = re.compile(r"[0-9A-Za-z]|[.,:/-]\d")


class PassageMatch(NamedTuple):
    """All or part of a known passage in a prompt. It has several runs if escapes or spacing break it up."""

    known: PassageRecord
    runs: list[Run]
    complete: bool  # Whether it includes the passage's last word.

    @property
    def extent(self) -> range:
        return range(self.runs[0].start, self.runs[-1].end)


class _Candidate:
    """A known passage, with the runs of tokens that it shares with a prompt."""

    def __init__(self, known: PassageRecord, prompt: Outline, offset_decoder: OffsetDecoder) -> None:
        self.known, self._prompt, self._offset_decoder = known, prompt, offset_decoder
        self.runs = sorted(prompt.text.runs(known.text), key=lambda run: run.start)

    @cached_property
    def decoded(self) -> DecodedText:
        return self._offset_decoder(self.known.text.tokens)

    def chain(self, seed: Run) -> list[Run]:
        """Extend a run with the runs before and after it that only escapes or spacing separate from it."""
        chain = [seed]
        for run in reversed(self.runs):
            if self._leads_to(run, chain[0]):
                chain.insert(0, run)
        for run in self.runs:
            if self._leads_to(chain[-1], run):
                chain.append(run)
        return chain

    def has_earlier_part(self, run: Run) -> bool:
        """Whether an earlier part of the passage matched before this run, which suggests an edit between."""
        return any(
            r.start < run.start and r.first < run.first >= r.first + r.length - GRAM for r in self.runs
        )

    def starts_unchanged(self, run: Run, floor: int) -> bool:
        """Whether the passage's text before `run` is intact or trimmed, in the prompt from `floor` on."""
        start = max(floor, run.start - _MAX_ESCAPED * run.first - _WRAPPER_TOKENS)
        shown = self._prompt.decoded.of(range(start, run.start + GRAM))
        return starts_unchanged(shown, self.decoded.of(range(run.first + GRAM)))

    def ending(self, run: Run) -> tuple[Run, bool]:
        """Trim a last word that continues differently, as 150 does in 1500. Also say if the passage ended."""
        shown, known = self._prompt.decoded, self.decoded
        shown_end, known_end = shown.starts[run.end], known.starts[run.first + run.length]
        complete = not any(map(str.isalnum, known.text[known_end:]))
        word = _LAST_WORD.search(shown.text, max(shown.starts[run.start], shown_end - 25), shown_end)
        if word and (
            _WORD_CONTINUES.match(shown.text, shown_end) or _WORD_CONTINUES.match(known.text, known_end)
        ):
            end = shown.tokens(range(*word.span())).start
            return run.part(run.start, max(end, run.start + 1)), False
        return run, complete

    def _leads_to(self, one: Run, other: Run) -> bool:
        """Whether `other` follows `one` in both texts, with only a change of formatting between them."""
        gaps = other.start - one.end, other.first - one.first - one.length
        if (
            other.start <= one.start
            or other.first <= one.first
            or not -GRAM < min(gaps) <= max(gaps) < _MAX_GAP_TOKENS
        ):
            return False
        prompt, start, first = self._prompt.decoded, one.end - GRAM, one.first + one.length - GRAM
        shown = prompt.of(range(start, other.start + GRAM))
        known = self.decoded.of(range(first, other.first + GRAM))
        if same_but_for_formatting(shown, known):
            return True
        shown_indent, known_indent = (
            indentation(side.text, side.starts[pos]) for side, pos in ((prompt, start), (self.decoded, first))
        )
        return shown_indent != known_indent and same_but_for_formatting(
            shown, known, shown_indent - known_indent
        )


def find_matches(
    passages: Sequence[PassageRecord], prompt: Outline, offset_decoder: OffsetDecoder
) -> list[PassageMatch]:
    """The passages' matches in the prompt, by position. Text that several share goes to the longest run."""
    candidates = [_Candidate(known, prompt, offset_decoder) for known in passages]
    seeds = sorted(
        ((run, cand) for cand in candidates for run in cand.runs), key=lambda pair: -pair[0].length
    )
    free, matches = prompt.fusable.copy(), list[PassageMatch]()
    seen, doubtful = set[tuple[Run, _Candidate]](), list[tuple[_Candidate, list[Run]]]()

    def take(candidate: _Candidate, chain: list[Run]) -> None:
        runs = cover(chain, free)
        if sum(run.length for run in runs) >= MIN_SHARED:
            runs[-1], complete = candidate.ending(runs[-1])
            free[runs[0].start : runs[-1].end] = False
            insort(matches, PassageMatch(candidate.known, runs, complete), key=_start)

    # Repetitive text can have a huge number of runs, so only a bounded number are examined.
    pending = (
        (r, cand) for r, cand in seeds if (r, cand) not in seen and free[r.start : r.end].sum() >= GRAM
    )
    for seed, candidate in islice(pending, len(free) // GRAM):
        chain = candidate.chain(seed)
        seen.update((run, candidate) for run in chain)
        opening = prompt.turn_at(chain[0].start).tokens.start
        if candidate.has_earlier_part(chain[0]) or not candidate.starts_unchanged(chain[0], opening):
            doubtful.append((candidate, chain))
        else:
            take(candidate, chain)

    # Second pass: a passage that has lost its start was trimmed, not edited, if it directly follows another.
    for candidate, chain in sorted(doubtful, key=lambda pair: pair[1][0].start):
        may_be_trimmed = candidate.known.learned or not candidate.has_earlier_part(chain[0])
        if may_be_trimmed and (index := bisect(matches, chain[0].start, key=_start)):
            before, start = matches[index - 1], chain[0].start
            end = min(before.extent.stop, start)
            on_next_line = "\n" in prompt.decoded.of(range(end, start + 2)) and start - end <= 1
            is_separated = on_next_line or (before.complete and start - end <= GRAM)
            if (
                is_separated
                and before.known is not candidate.known
                and candidate.starts_unchanged(chain[0], end)
            ):
                take(candidate, chain)
    return matches


def _start(match: PassageMatch) -> int:
    return match.extent.start
