"""Which of the text that a prompt repeats is a passage, and so is to be learned.

A passage *moves*: it comes back with other text both before and after it in its message. Instructions keep
their place at the start or the end of theirs, and what a user said comes back as the same whole message.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from heapq import nlargest
from itertools import groupby, takewhile
from operator import eq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.finding.copies import Copy
from qcfuse.finding.instructions import instructs
from qcfuse.finding.outline import Outline, Turn, turn_at
from qcfuse.finding.traffic import Seen
from qcfuse.prompt.matching import GRAM, LEAST_SHARED, Run, stretches
from qcfuse.prompt.spelling import QUESTION_MARKS, Speller, sentences
from qcfuse.store.passages.rows import ANYWHERE, NOT_FIRST, NOT_LAST

_SEPARATOR = re.compile(
    r"</?[A-Za-z][^<>\n]{0,200}>|(?m:^)\[\w{1,12}\]|(?m:^)[-=*_#]{3,}(?m:$)"
    r'|[\[{]{0,2}"\w{1,32}": ?\[?"?|"(?=[,}\]])[,}\] ]*'
)
"""What stands between passages: a tag, a number, a rule, or the keys and brackets of JSON."""
_LABEL = re.compile(r"(?m)^[\w ]{1,24}:[ \t]*$| (?=[A-Z]\w+: )")
"""A line such as "Context:", or the space before such a word within a line."""
_PARTED = "\v"
"""Stands for a separator's characters."""
_OTHER_WORDS = 12
"""Fewer new words than this beside a text are a date or a name, and no other company."""
_MOST_RUNS = 256
_LONGEST_LEARNED = 1024
_LEAST_GAIN = 4
_EDGE_BYTES = np.int32().nbytes
"""Of a token. Those at a message's ends merge with what stands around it."""


class Lesson(NamedTuple):
    positions: range
    place: bytes
    """Where in a message it may be fused."""


class _Sentence(NamedTuple):
    chars: range
    text: str
    line: int
    block: int
    """Counts the separators before it."""


class Reading:
    """One prompt, as learning sees it."""

    def __init__(self, outline: Outline, speller: Speller, copies: Sequence[Copy]) -> None:
        """It shares `copies` with the store."""
        self._outline, self._speller, spelled = outline, speller, outline.spelled
        text, parted = spelled.text, _parted(outline)
        lines = _LABEL.sub(lambda found: "\n" * len(found[0]), parted.replace(_PARTED, "\n"))
        self._sentences, line, block, end = list[_Sentence](), 0, 0, 0
        self.stating = np.zeros(len(outline.fusable), bool)
        for chars in sentences(lines, range(len(lines))):
            if any(map(str.isalnum, own_text := text[chars.start : chars.stop])):
                gap, end = slice(end, chars.start), chars.stop
                line += "\n" in lines[gap] or "\\n" in lines[gap]
                block += _PARTED in parted[gap]
                self._sentences.append(_Sentence(chars, own_text, line, block))
                own = spelled.tokens(chars)
                self.stating[own.start : own.stop] = not _asks(own_text)
        self.stating &= list(map(_has_letter, map(speller.token, outline.text.tokens.tolist())))
        self.unknown, self._served = outline.fusable.copy(), np.zeros_like(self.stating)
        for copy in copies:
            self._served[copy.extent.start : copy.extent.stop] = True
            # A mere part of a line may be the start of another version, or what two passages have in common.
            if copy.complete and (not copy.known.learned or self._has_whole_lines(copy.extent)):
                self.unknown[copy.extent.start : copy.extent.stop] = False

    def lessons(self, seen: Seen, runs: Sequence[tuple[Run, Seen]]) -> list[Lesson]:
        """The prompt is `seen`. It shares `runs` with earlier ones."""
        free, served = self.unknown.copy(), self._served
        prompts = {id(earlier): earlier for _, earlier in runs}
        apart = {
            key
            for key, earlier in prompts.items()
            if not _goes_on(seen, earlier) and not _goes_on(earlier, seen)
        }
        found = list(self._repeats(seen, [pair for pair in runs if id(pair[1]) in apart], free))
        moved: dict[Turn, list[int]] = defaultdict(list)
        for own, moves in found:
            moved[self._outline.turn_at(own.start)] += [own.start] * moves
        lessons = []
        for own, moves in sorted(found, key=lambda pair: pair[0].start):
            # What keeps its place may be an instruction. Beside passages it may also be one that ranks first.
            others = moved[self._outline.turn_at(own.start)]
            at_an_end = others and not min(others) < own.start < max(others)
            if (moves or at_an_end) and (~served[own.start : own.stop]).sum() >= _LEAST_GAIN:
                place = ANYWHERE if moves else NOT_FIRST if own.start < others[0] else NOT_LAST
                parts = np.array_split(own, -(-len(own) // _LONGEST_LEARNED))
                lessons += [Lesson(range(part[0], part[-1] + 1), place) for part in parts]
        return lessons

    def _repeats(
        self, seen: Seen, runs: Sequence[tuple[Run, Seen]], free: NDArray[np.bool_]
    ) -> Iterator[tuple[range, bool]]:
        """Those that may be passages, each with whether it surely is one. The longest take `free` first."""

        def is_free(sentence: _Sentence) -> bool:
            own = self._tokens([sentence])
            return bool(free[own[len(own) // 2]])

        open_runs = (pair for pair in runs if free[pair[0].start : pair[0].end].sum() >= LEAST_SHARED)
        blocks = [
            (list(block), run, earlier)
            for run, earlier in nlargest(_MOST_RUNS, open_runs, key=lambda pair: pair[0].length)
            for _, block in groupby(self._whole_sentences(run, earlier), lambda sentence: sentence.block)
        ]
        for block, run, earlier in sorted(blocks, key=lambda own: -len(self._tokens(own[0]))):
            for own in [list(part) for is_open, part in groupby(block, is_free) if is_open]:
                if len(ours := self._tokens(own)) >= LEAST_SHARED:
                    free[ours.start : ours.stop] = False
                    yield from self._judge(own, run, seen, earlier)

    def _judge(self, own: list[_Sentence], run: Run, seen: Seen, earlier: Seen) -> list[tuple[range, bool]]:
        """What may be a passage in these sentences of a `run`, if anything, and whether it surely is one."""
        ours, shift = self._tokens(own), run.first - run.start
        sides = [_Place(seen, ours), _Place(earlier, range(max(0, ours.start + shift), ours.stop + shift))]
        moves = _differ(*(side.before for side in sides)) and _differ(*(side.after for side in sides))
        own = _without_instructions(own, surely=moves)
        if not own or len(ours := self._tokens(own)) < LEAST_SHARED or any(s.is_conversation for s in sides):
            return []
        # In the message that asks, or in a tool's result, text that instructs nothing is a passage too.
        asked = all(side.is_asking for side in sides) and not run.start == run.first == 0
        return [(ours, moves or (asked and not _asks_again(seen, earlier)))]

    def _whole_sentences(self, run: Run, earlier: Seen) -> list[_Sentence]:
        """Those that stand in both prompts. Their first and last tokens may have merged with other text."""
        spelled, tokens, last = self._outline.spelled, earlier.text.tokens, run.first + run.length
        start, end = spelled.starts[run.start], spelled.starts[run.end]
        before = self._speller(tokens[max(0, run.first - GRAM) : run.first].tolist()).text
        after = self._speller(tokens[last : last + GRAM].tolist()).text
        start -= _shared(before[::-1], spelled.text[max(0, start - len(before)) : start][::-1])
        end += _shared(after, spelled.text[end : end + len(after)])
        first = bisect_left(self._sentences, start, key=lambda sentence: sentence.chars.start)
        stop = bisect_left(self._sentences, end + 1, key=lambda sentence: sentence.chars.stop)
        return self._sentences[first:stop]

    def _tokens(self, own: Sequence[_Sentence]) -> range:
        return self._outline.spelled.tokens(range(own[0].chars.start, own[-1].chars.stop))

    def _has_whole_lines(self, extent: range) -> bool:
        chars, all_ = self._outline.spelled.chars(extent), self._sentences
        first = bisect_left(all_, chars.start + 1, key=lambda sentence: sentence.chars.stop)
        stop = bisect_left(all_, chars.stop, key=lambda sentence: sentence.chars.start)
        return all(at in (0, len(all_)) or all_[at - 1].line != all_[at].line for at in (first, stop))


def _parted(outline: Outline) -> str:
    """The prompt's text, with a mark for each character that can be no part of a passage."""
    spelled = outline.spelled
    characters = list(_SEPARATOR.sub(lambda found: _PARTED * len(found[0]), spelled.text))
    kept = np.zeros_like(outline.fusable)
    for _, own in outline.turns:
        kept[own.start : own.stop] = outline.fusable[own.start : own.stop]
    for tokens in stretches(~kept, 1):
        own = spelled.chars(tokens)
        characters[own.start : own.stop] = _PARTED * len(own)
    return "".join(characters)


class _Place:
    """Where a text stands in a prompt."""

    def __init__(self, seen: Seen, positions: range) -> None:
        role, turn = turn_at(seen.turns, positions[len(positions) // 2])
        self.before = _words(seen, slice(turn.start, positions.start))
        self.after = _words(seen, slice(positions.stop, turn.stop))
        self.is_asking = role in ("user", "tool") and turn.start >= seen.history
        alone = len(turn) - len(positions) < GRAM
        self.is_conversation = role == "assistant" or (role == "user" and alone)


def _words(seen: Seen, positions: slice) -> set[int]:
    return set(seen.text.tokens[positions][seen.stating[positions]].tolist())


def _differ(ours: set[int], theirs: set[int]) -> bool:
    return max(len(ours - theirs), len(theirs - ours)) >= _OTHER_WORDS


def _spoken(seen: Seen, *roles: str) -> list[bytes]:
    turns = [turn.tokens for turn in seen.turns if turn.role in roles]
    return [seen.text.tokens[turn.start : turn.stop].tobytes() for turn in turns]


def _asks_again(seen: Seen, earlier: Seen) -> bool:
    """Whether only the system messages differ."""
    return _spoken(seen, "user", "assistant", "tool") == _spoken(earlier, "user", "assistant", "tool")


def _goes_on(later: Seen, first: Seen) -> bool:
    """Whether a prompt is a later step of the other's conversation."""
    asked, results = _spoken(first, "user"), _spoken(first, "tool")
    if _spoken(later, "user") == asked:
        return _spoken(later, "tool")[:-1][: len(results)] == results and len(later.turns) > len(first.turns)
    # An application may have put passages around a question, and left them out of the history.
    return bool(asked) and any(
        past == asked[-1]
        or (len(core := past[_EDGE_BYTES : -2 * _EDGE_BYTES]) > _EDGE_BYTES and core in asked[-1])
        for past in _spoken(later, "user")[:-1]
    )


def _without_instructions(own: list[_Sentence], *, surely: bool) -> list[_Sentence]:
    """Less a closing question or label, and the outer lines that instruct. Empty if the whole does."""
    while own and (_asks(own[-1].text) or own[-1].text.endswith(":")):
        own = own[:-1]
    lines = [list(line) for _, line in groupby(own, lambda sentence: sentence.line)]
    plain = [at for at, line in enumerate(lines) if not instructs([s.text for s in line], surely=surely)]
    kept = [sentence for line in lines[plain[0] : plain[-1] + 1] for sentence in line] if plain else []
    return [] if instructs([sentence.text for sentence in kept], surely=surely) else kept


def _shared(ours: str, theirs: str) -> int:
    """How many characters they begin with alike."""
    return sum(takewhile(bool, map(eq, ours, theirs)))


def _asks(sentence: str) -> bool:
    return sentence.endswith(tuple(QUESTION_MARKS))


@lru_cache(1 << 17)
def _has_letter(token: str) -> bool:
    return not token.isascii() or any(map(str.isalpha, token))
