"""Which of the text that a prompt repeats is a passage, and so is to be learned.

A passage *moves*: it comes back with other text both before and after it in its message. Instructions keep
their place at the start or the end of theirs, and what a user said comes back as the same whole message.
Text that keeps its place is a passage only if it is all that a question comes with. No rule looks at wording.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from heapq import nlargest
from itertools import groupby, islice, takewhile
from operator import eq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.finding.matches import PassageMatch
from qcfuse.finding.outline import Layout, Message, Outline, Part, Sentence, turn_at
from qcfuse.prompt.matching import GRAM, MIN_SHARED, HashedTokens, Run, stretches
from qcfuse.prompt.offsets import OffsetDecoder
from qcfuse.store.passage_tables import ANYWHERE, NOT_FIRST, NOT_LAST

# The recent prompts, with which a new one is compared. They are kept in memory only.

_REMEMBERED_TOKENS = 8 * 10**6
_PROMPTS_COMPARED = 32
_RECENT_PROMPTS = 256
_TOKENS_COMPARED = 32
"""For each of the new prompt's own."""


class SeenPrompt(NamedTuple):
    tenant: str
    epoch: str
    namespace: bytes
    time: float
    text: HashedTokens
    turns: list[Message]
    history: int
    parts: NDArray[np.int8]
    """For each token, the `Part` of its message that it is a word of."""


class RecentPrompts:
    """For one thread."""

    def __init__(self) -> None:
        self._prompts: deque[SeenPrompt] = deque()
        self._latest: dict[int, SeenPrompt] = {}
        """For each mark, salted with its namespace and era, the last prompt that had it in unknown text."""
        self._tokens = 0

    def see(self, seen: SeenPrompt, unknown: NDArray[np.bool_]) -> list[tuple[Run, SeenPrompt]]:
        """Remember a prompt. Gives what it shares with earlier ones that have most of its `unknown` text."""
        text = HashedTokens(seen.text.tokens)  # The copy's index of grams is not kept.
        parts = (text.tokens[max(0, own.start - 2) : own.stop + 2] for own in stretches(unknown, GRAM))
        marks = [mark for part in parts for mark in self._marks(seen._replace(text=HashedTokens(part)))]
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

    def recent(self, seen: SeenPrompt) -> Iterator[SeenPrompt]:
        """The latest prompts of its namespace and era."""
        latest = islice(reversed(self._prompts), _RECENT_PROMPTS)
        alike = (own for own in latest if (own.namespace, own.epoch) == (seen.namespace, seen.epoch))
        return islice(alike, _PROMPTS_COMPARED)

    def forget(self, is_gone: Callable[[SeenPrompt], bool]) -> None:
        prompts, self._prompts = self._prompts, deque()
        for seen in prompts:
            if is_gone(seen):
                self._drop(seen)
            else:
                self._prompts.append(seen)

    def _drop(self, seen: SeenPrompt) -> None:
        self._tokens -= len(seen.text.tokens)
        for mark in self._marks(seen):
            if self._latest.get(mark) is seen:
                del self._latest[mark]

    @staticmethod
    def _marks(seen: SeenPrompt) -> list[int]:
        salt = int.from_bytes(seen.namespace, "big") ^ int(seen.epoch[:16], 16)
        return [mark ^ salt for mark in seen.text.fingerprints]


# Which of the text that a prompt repeats is a passage, and so is to be learned.
#
# A passage *moves*: it comes back with other text both before and after it in its message. Instructions keep
# their place at the start or the end of theirs, and what a user said comes back as the same whole message.
# Text that keeps its place is a passage only if it is all that a question comes with. No rule looks at wording.

_LEAD_IN = re.compile(
    r"""(?:[:\uff1a\u2013\u2014]|\s-\s|(?<!\w)["'\u201c\u201e\xab]|[\u300c\u300e])[\s"']*"""
)
"""What parts a lead-in from the text on the same line: a colon, a dash or an opening quote."""
_LONGEST_LEAD_IN = 80
_WORD_START = re.compile(r"\b\w")
_OTHER_WORDS = 12
"""Fewer new words than this beside a text are a date or a name, and no other company."""
_WORDS = Part.QUESTION, Part.REQUEST, Part.TEXT, Part.ITEM
_MAX_RUNS = 256
_LONGEST_LEARNED = 1024
_MIN_GAIN = 4
_EDGE_BYTES = np.int32().nbytes
"""Of a token. Those at a message's ends merge with what stands around it."""


class PassageCandidate(NamedTuple):
    positions: range
    place: bytes
    """Where in a message it may be fused."""


class PromptAnalysis:
    """One prompt, as learning sees it."""

    def __init__(
        self, outline: Outline, offset_decoder: OffsetDecoder, copies: Sequence[PassageMatch]
    ) -> None:
        """It shares `copies` with the store."""
        self._outline, self._offset_decoder, self.layout = (
            outline,
            offset_decoder,
            Layout(outline, offset_decoder),
        )
        self._sentences, self._tokens = self.layout.sentences, self.layout.tokens
        self.unknown, self._served = outline.fusable.copy(), np.zeros_like(outline.fusable)
        for copy in copies:
            self._served[copy.extent.start : copy.extent.stop] = True
            # A mere part of a line may be the start of another version, or what two passages have in common.
            if copy.complete and (not copy.known.learned or self._has_whole_lines(copy.extent)):
                self.unknown[copy.extent.start : copy.extent.stop] = False

    def lessons(
        self, seen: SeenPrompt, runs: Sequence[tuple[Run, SeenPrompt]], recent: Sequence[SeenPrompt]
    ) -> list[PassageCandidate]:
        """The prompt is `seen`. It shares `runs` with earlier ones, which need not be `recent`."""
        free, served = self.unknown.copy(), self._served
        prompts = {id(earlier): earlier for _, earlier in runs}
        apart = {
            key
            for key, earlier in prompts.items()
            if not _goes_on(seen, earlier) and not _goes_on(earlier, seen)
        }
        found = list(self._repeats(seen, [pair for pair in runs if id(pair[1]) in apart], free, recent))
        moved: dict[Message, list[int]] = defaultdict(list)
        for own, moves in found:
            moved[self._outline.turn_at(own.start)] += [own.start] * moves
        lessons = []
        for own, moves in sorted(found, key=lambda pair: pair[0].start):
            # What keeps its place may be an instruction. Beside passages it may also be one that ranks first.
            others = moved[self._outline.turn_at(own.start)]
            at_an_end = others and not min(others) < own.start < max(others)
            if (moves or at_an_end) and (~served[own.start : own.stop]).sum() >= _MIN_GAIN:
                place = ANYWHERE if moves else NOT_FIRST if own.start < others[0] else NOT_LAST
                parts = np.array_split(own, -(-len(own) // _LONGEST_LEARNED))
                lessons += [PassageCandidate(range(part[0], part[-1] + 1), place) for part in parts]
        return lessons

    def _repeats(
        self,
        seen: SeenPrompt,
        runs: Sequence[tuple[Run, SeenPrompt]],
        free: NDArray[np.bool_],
        recent: Sequence[SeenPrompt],
    ) -> Iterator[tuple[range, bool]]:
        """Those that may be passages, each with whether it surely is one. The longest take `free` first."""

        def is_free(sentence: Sentence) -> bool:
            own = self._tokens([sentence])
            return bool(free[own[len(own) // 2]])

        open_runs = (pair for pair in runs if free[pair[0].start : pair[0].end].sum() >= MIN_SHARED)
        blocks = [
            (list(block), run, earlier)
            for run, earlier in nlargest(_MAX_RUNS, open_runs, key=lambda pair: pair[0].length)
            for _, block in groupby(self._whole_sentences(run, earlier), lambda own: (own.block, own.is_item))
        ]
        for block, run, earlier in sorted(blocks, key=lambda own: -len(self._tokens(own[0]))):
            for own in [list(part) for is_open, part in groupby(block, is_free) if is_open]:
                if len(ours := self._tokens(own)) >= MIN_SHARED:
                    free[ours.start : ours.stop] = False
                    yield from self._judge(own, run, seen, earlier, recent)

    def _judge(
        self,
        own: list[Sentence],
        run: Run,
        seen: SeenPrompt,
        earlier: SeenPrompt,
        recent: Sequence[SeenPrompt],
    ) -> list[tuple[range, bool]]:
        """What may be a passage in these sentences of a `run`, if anything, and whether it surely is one."""
        whole, shift = self._tokens(own), run.first - run.start
        here, there = (
            _Place(seen, whole),
            _Place(earlier, range(max(0, whole.start + shift), whole.stop + shift)),
        )
        while own and (own[-1].asks or own[-1].text.endswith(":")):
            own = own[:-1]
        if (
            not own
            or len(ours := self._tokens(own)) < MIN_SHARED
            or here.is_said(there)
            or there.is_said(here)
        ):
            return []
        if own[0].is_beside_items:  # The items of a list move around an instruction that stands among them.
            return [(ours, True)] if min(here.novelty(there, Part.TEXT)) >= _OTHER_WORDS else []
        if min(here.novelty(there, Part.TEXT, Part.ITEM)) >= _OTHER_WORDS:
            return [(ours, True)]
        is_asked = here.is_asking and there.is_asking and not _asks_again(seen, earlier)
        is_alone = max(here.novelty(there, Part.REQUEST, Part.TEXT, Part.ITEM)) < MIN_SHARED
        if not is_asked or not is_alone or run.start == run.first == 0:
            return [(ours, False)]
        return [(ours, not here.opens(there) or any(map(here.is_taken_in, recent)))]

    def _whole_sentences(self, run: Run, earlier: SeenPrompt) -> list[Sentence]:
        """Those that stand in both prompts. Their first and last tokens may have merged with other text."""
        spelled, tokens, last = self._outline.spelled, earlier.text.tokens, run.first + run.length
        start, end = spelled.starts[run.start], spelled.starts[run.end]
        before = self._offset_decoder(tokens[max(0, run.first - GRAM) : run.first].tolist()).text
        after = self._offset_decoder(tokens[last : last + GRAM].tolist()).text
        start -= _shared(before[::-1], spelled.text[max(0, start - len(before)) : start][::-1])
        end += _shared(after, spelled.text[end : end + len(after)])
        first = bisect_left(self._sentences, start, key=lambda sentence: sentence.chars.start)
        stop = bisect_left(self._sentences, end + 1, key=lambda sentence: sentence.chars.stop)
        if 0 < first <= stop and start < (led := self._sentences[first - 1]).chars.stop and not led.asks:
            return [*_without_lead_in(led, start), *self._sentences[first:stop]]
        return self._sentences[first:stop]

    def _has_whole_lines(self, extent: range) -> bool:
        chars, all_ = self._outline.spelled.chars(extent), self._sentences
        first = bisect_left(all_, chars.start + 1, key=lambda sentence: sentence.chars.stop)
        stop = bisect_left(all_, chars.stop, key=lambda sentence: sentence.chars.start)
        return all(at in (0, len(all_)) or all_[at - 1].line != all_[at].line for at in (first, stop))


def _without_lead_in(sentence: Sentence, shared: int) -> list[Sentence]:
    """Its part that is a sentence too, if another prompt shares it from this character on."""
    text, at = sentence.text, shared - sentence.chars.start
    if mark := _LEAD_IN.search(text, max(0, at - 3), at + _LONGEST_LEAD_IN):
        at = max(at, mark.end())
    elif (word := _WORD_START.search(text, at)) and not (word[0].islower() or word[0].isdigit()):
        at = word.start() if 2 * at < len(text) else len(text)  # Or it is the name that a request ends with.
    else:
        return []
    return [sentence._replace(chars=sentence.chars[at:], text=text[at:])] if text[at:] else []


class _Place:
    """Where a text stands in a prompt."""

    def __init__(self, seen: SeenPrompt, positions: range) -> None:
        self._seen, self._positions = seen, positions
        self._role, self._turn = turn_at(seen.turns, positions[len(positions) // 2])
        self._sides = slice(self._turn.start, positions.start), slice(positions.stop, self._turn.stop)
        self.is_asking = self._role in ("user", "tool") and self._turn.start >= seen.history

    def novelty(self, other: "_Place", *parts: Part) -> list[int]:
        """Before the text and after it: how many words of these parts only one of the places has."""
        pairs = zip(self.words(parts), other.words(parts), strict=True)
        return [max(len(ours - theirs), len(theirs - ours)) for ours, theirs in pairs]

    def is_said(self, other: "_Place") -> bool:
        """Whether it is a reply, all the words of a user's message, or in a message that came again whole."""
        is_whole = not any(self.words(_WORDS)) or np.array_equal(self.message(), other.message())
        return self._role == "assistant" or (self._role == "user" and is_whole)

    def opens(self, other: "_Place") -> bool:
        """Whether the user's request follows it, as it would follow an instruction."""
        is_asked_first = self.words([Part.QUESTION])[0] or other.words([Part.QUESTION])[0]
        return self._role == "user" and not is_asked_first and bool(self.novelty(other, *_WORDS)[1])

    def is_taken_in(self, other: SeenPrompt) -> bool:
        """Whether another prompt has the same words before this place, and then another text."""
        turn = next((own.tokens for own in reversed(other.turns) if own.role == "user"), range(0))
        tokens, parts = (own[turn.start : turn.stop] for own in (other.text.tokens, other.parts))
        lead = self._seen.text.tokens[self._sides[0]][self._seen.parts[self._sides[0]] > Part.NOTHING]
        text = HashedTokens(self._seen.text.tokens[self._positions.start : self._positions.stop])
        return (
            np.array_equal(tokens[parts > Part.NOTHING][: len(lead)], lead)
            and (parts > Part.QUESTION).sum() - len(lead) >= _OTHER_WORDS
            and not text.runs(HashedTokens(tokens))
        )

    def message(self) -> NDArray[np.int32]:
        return self._seen.text.tokens[self._turn.start : self._turn.stop]

    def words(self, parts: Sequence[Part]) -> list[set[int]]:
        (is_wanted := np.zeros(len(Part), bool))[list(parts)] = True
        return [
            set(self._seen.text.tokens[own][is_wanted[self._seen.parts[own]]].tolist()) for own in self._sides
        ]


def _spoken(seen: SeenPrompt, *roles: str) -> list[bytes]:
    turns = [turn.tokens for turn in seen.turns if turn.role in roles]
    return [seen.text.tokens[turn.start : turn.stop].tobytes() for turn in turns]


def _asks_again(seen: SeenPrompt, earlier: SeenPrompt) -> bool:
    """Whether only the system messages differ."""
    return _spoken(seen, "user", "assistant", "tool") == _spoken(earlier, "user", "assistant", "tool")


def _goes_on(later: SeenPrompt, first: SeenPrompt) -> bool:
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


def _shared(ours: str, theirs: str) -> int:
    """How many characters they begin with alike."""
    return sum(takewhile(bool, map(eq, ours, theirs)))
