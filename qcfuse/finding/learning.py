"""Deciding which of the text that recurs in prompts is a passage, and so should be learned.

Suppose that one prompt holds passages A, B, C and a later one C, D, A. Then A and C have *moved*: they recur
with different text both before and after them in their message. Instructions stay at the start or end of
their message, and what a user said recurs as the same whole message. Text that does not move is a passage
only if it is all that comes with a question. No rule depends on wording.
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
from qcfuse.prompt.matching import GRAM, MIN_SHARED, HashedTokens, Run, true_ranges
from qcfuse.prompt.offsets import OffsetDecoder
from qcfuse.store.passage_tables import ANYWHERE, NOT_FIRST, NOT_LAST

_REMEMBERED_TOKENS = 8 * 10**6
_PROMPTS_COMPARED = 32
_RECENT_PROMPTS = 256
_TOKENS_COMPARED = 32  # Tokens of earlier prompts to compare, for each token of the new one.

_LEAD_IN = re.compile(
    r"""(?:[:\uff1a\u2013\u2014]|\s-\s|(?<!\w)["'\u201c\u201e\xab]|[\u300c\u300e])[\s"']*"""
)
"""What ends a lead-in, as in "Summarise this: ...": a colon, a dash or an opening quote."""
_MAX_LEAD_IN = 80
_WORD_START = re.compile(r"\b\w")
_MIN_NEW_WORDS = 12  # Fewer new words beside a text are just a date or a name, so it has not moved.
_WORDS = Part.QUESTION, Part.REQUEST, Part.TEXT, Part.ITEM
_MAX_RUNS = 256
_MAX_LEARNED_TOKENS = 1024
_MIN_GAIN = 4
_EDGE_BYTES = np.int32().nbytes  # One token. Those at a message's ends may merge with their neighbours.


class SeenPrompt(NamedTuple):
    """What is remembered of a prompt, to compare later ones with."""

    tenant: str
    epoch: str
    namespace: bytes
    time: float
    text: HashedTokens
    turns: list[Message]
    history: int
    parts: NDArray[np.int8]  # Each token's `Part`.


class RecentPrompts:
    """The recent prompts that a new one is compared with. They are in memory only. It is not thread-safe."""

    def __init__(self) -> None:
        self._prompts: deque[SeenPrompt] = deque()
        self._latest: dict[int, SeenPrompt] = {}
        """The last prompt that had each fingerprint (salted by namespace and epoch) in unknown text."""
        self._tokens = 0

    def see(self, seen: SeenPrompt, unknown: NDArray[np.bool_]) -> list[tuple[Run, SeenPrompt]]:
        """Remember a prompt. Return its runs in the earlier prompts that share the most `unknown` text."""
        text = HashedTokens(seen.text.tokens)  # Work on a copy, so that its gram index is not kept.
        parts = (text.tokens[max(0, gap.start - 2) : gap.stop + 2] for gap in true_ranges(unknown, GRAM))
        keys = [key for part in parts for key in self._fingerprints(seen._replace(text=HashedTokens(part)))]
        alike = [self._latest[key] for key in keys if key in self._latest]
        by_id, runs = {id(earlier): earlier for earlier in alike}, []
        room = _TOKENS_COMPARED * len(text.tokens)
        for key, _ in Counter(map(id, alike)).most_common(_PROMPTS_COMPARED):
            runs += [(run, by_id[key]) for run in text.runs(by_id[key].text)]
            if (room := room - len(by_id[key].text.tokens)) < 0:
                break
        self._prompts.append(seen)
        self._latest.update(dict.fromkeys(keys, seen))
        self._tokens += len(text.tokens)
        while self._tokens > _REMEMBERED_TOKENS:
            self._drop(self._prompts.popleft())
        return runs

    def recent(self, seen: SeenPrompt) -> Iterator[SeenPrompt]:
        """The latest prompts with the same namespace and cache epoch as `seen`."""
        latest = islice(reversed(self._prompts), _RECENT_PROMPTS)
        alike = (past for past in latest if (past.namespace, past.epoch) == (seen.namespace, seen.epoch))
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
        for key in self._fingerprints(seen):
            if self._latest.get(key) is seen:
                del self._latest[key]

    @staticmethod
    def _fingerprints(seen: SeenPrompt) -> list[int]:
        salt = int.from_bytes(seen.namespace, "big") ^ int(seen.epoch[:16], 16)
        return [fingerprint ^ salt for fingerprint in seen.text.fingerprints]


class PassageCandidate(NamedTuple):
    """A stretch of a prompt to be learned as a passage."""

    positions: range
    place: bytes  # Where in a message it may be fused: `ANYWHERE`, `NOT_FIRST` or `NOT_LAST`.


class PromptAnalysis:
    """Picks the new passages out of one prompt. `copies` are the known passages that it contains."""

    def __init__(
        self, outline: Outline, offset_decoder: OffsetDecoder, copies: Sequence[PassageMatch]
    ) -> None:
        self._outline, self._offset_decoder = outline, offset_decoder
        self.layout = Layout(outline, offset_decoder)
        self._sentences, self._tokens = self.layout.sentences, self.layout.tokens
        self.unknown, self._served = outline.fusable.copy(), np.zeros_like(outline.fusable)
        for match in copies:
            self._served[match.extent.start : match.extent.stop] = True
            # A match on part of a line may be the start of another version, or text that two passages share.
            if match.complete and (not match.known.learned or self._has_whole_lines(match.extent)):
                self.unknown[match.extent.start : match.extent.stop] = False

    def candidates(
        self, seen: SeenPrompt, runs: Sequence[tuple[Run, SeenPrompt]], recent: Sequence[SeenPrompt]
    ) -> list[PassageCandidate]:
        """The passages to learn from `seen`. It shares `runs` with earlier prompts, `recent` or not."""
        free, served = self.unknown.copy(), self._served
        prompts = {id(earlier): earlier for _, earlier in runs}
        other_chats = {
            key
            for key, earlier in prompts.items()
            if not _continues(seen, earlier) and not _continues(earlier, seen)
        }
        found = list(self._repeats(seen, [pair for pair in runs if id(pair[1]) in other_chats], free, recent))
        moved: dict[Message, list[int]] = defaultdict(list)
        for extent, moves in found:
            moved[self._outline.turn_at(extent.start)] += [extent.start] * moves
        candidates = []
        for extent, moves in sorted(found, key=lambda pair: pair[0].start):
            # Text that does not move may be an instruction or, beside passages, one that always ranks first.
            others = moved[self._outline.turn_at(extent.start)]
            at_an_end = others and not min(others) < extent.start < max(others)
            if (moves or at_an_end) and (~served[extent.start : extent.stop]).sum() >= _MIN_GAIN:
                place = ANYWHERE if moves else NOT_FIRST if extent.start < others[0] else NOT_LAST
                parts = np.array_split(extent, -(-len(extent) // _MAX_LEARNED_TOKENS))
                candidates += [PassageCandidate(range(part[0], part[-1] + 1), place) for part in parts]
        return candidates

    def _repeats(
        self,
        seen: SeenPrompt,
        runs: Sequence[tuple[Run, SeenPrompt]],
        free: NDArray[np.bool_],
        recent: Sequence[SeenPrompt],
    ) -> Iterator[tuple[range, bool]]:
        """Yield each repeat that may be a passage, and whether it surely is. Longer repeats go first."""

        def is_free(sentence: Sentence) -> bool:
            positions = self._tokens([sentence])
            return bool(free[positions[len(positions) // 2]])

        open_runs = (pair for pair in runs if free[pair[0].start : pair[0].end].sum() >= MIN_SHARED)
        blocks = [
            (list(block), run, earlier)
            for run, earlier in nlargest(_MAX_RUNS, open_runs, key=lambda pair: pair[0].length)
            for _, block in groupby(self._whole_sentences(run, earlier), lambda s: (s.block, s.is_item))
        ]
        for block, run, earlier in sorted(blocks, key=lambda entry: -len(self._tokens(entry[0]))):
            for sentences in [list(part) for is_open, part in groupby(block, is_free) if is_open]:
                if len(extent := self._tokens(sentences)) >= MIN_SHARED:
                    free[extent.start : extent.stop] = False
                    yield from self._judge(sentences, run, seen, earlier, recent)

    def _judge(
        self,
        sentences: list[Sentence],
        run: Run,
        seen: SeenPrompt,
        earlier: SeenPrompt,
        recent: Sequence[SeenPrompt],
    ) -> list[tuple[range, bool]]:
        """The possible passage in these repeated sentences, if any, and whether it surely is one."""
        whole, shift = self._tokens(sentences), run.first - run.start
        here = _Occurrence(seen, whole)
        there = _Occurrence(earlier, range(max(0, whole.start + shift), whole.stop + shift))
        while sentences and (sentences[-1].asks or sentences[-1].text.endswith(":")):
            sentences = sentences[:-1]
        if (
            not sentences
            or len(extent := self._tokens(sentences)) < MIN_SHARED
            or here.is_conversation(there)
            or there.is_conversation(here)
        ):
            return []
        if sentences[0].is_beside_items:  # List items moving around an instruction do not count.
            return [(extent, True)] if min(here.novelty(there, Part.TEXT)) >= _MIN_NEW_WORDS else []
        if min(here.novelty(there, Part.TEXT, Part.ITEM)) >= _MIN_NEW_WORDS:
            return [(extent, True)]
        is_asked = here.is_asking and there.is_asking and not _asks_again(seen, earlier)
        is_alone = max(here.novelty(there, Part.REQUEST, Part.TEXT, Part.ITEM)) < MIN_SHARED
        if not is_asked or not is_alone or run.start == run.first == 0:
            return [(extent, False)]
        return [(extent, not here.precedes_request(there) or any(map(here.is_replaced_in, recent)))]

    def _whole_sentences(self, run: Run, earlier: SeenPrompt) -> list[Sentence]:
        """The sentences that both prompts have whole. Their edge tokens may have merged with other text."""
        decoded, tokens, last = self._outline.decoded, earlier.text.tokens, run.first + run.length
        start, end = decoded.starts[run.start], decoded.starts[run.end]
        before = self._offset_decoder(tokens[max(0, run.first - GRAM) : run.first].tolist()).text
        after = self._offset_decoder(tokens[last : last + GRAM].tolist()).text
        start -= _common_prefix_length(before[::-1], decoded.text[max(0, start - len(before)) : start][::-1])
        end += _common_prefix_length(after, decoded.text[end : end + len(after)])
        first = bisect_left(self._sentences, start, key=lambda sentence: sentence.chars.start)
        stop = bisect_left(self._sentences, end + 1, key=lambda sentence: sentence.chars.stop)
        if (
            0 < first <= stop
            and start < (previous := self._sentences[first - 1]).chars.stop
            and not previous.asks
        ):
            return [*_without_lead_in(previous, start), *self._sentences[first:stop]]
        return self._sentences[first:stop]

    def _has_whole_lines(self, extent: range) -> bool:
        chars, found = self._outline.decoded.chars(extent), self._sentences
        first = bisect_left(found, chars.start + 1, key=lambda sentence: sentence.chars.stop)
        stop = bisect_left(found, chars.stop, key=lambda sentence: sentence.chars.start)
        return all(i in (0, len(found)) or found[i - 1].line != found[i].line for i in (first, stop))


def _without_lead_in(sentence: Sentence, shared: int) -> list[Sentence]:
    """Cut the lead-in off a sentence that another prompt shares from the character offset `shared` on."""
    text, cut = sentence.text, shared - sentence.chars.start
    if mark := _LEAD_IN.search(text, max(0, cut - 3), cut + _MAX_LEAD_IN):
        cut = max(cut, mark.end())
    elif (word := _WORD_START.search(text, cut)) and not (word[0].islower() or word[0].isdigit()):
        cut = word.start() if 2 * cut < len(text) else len(text)  # A late one is just a name in the request.
    else:
        return []
    return [sentence._replace(chars=sentence.chars[cut:], text=text[cut:])] if text[cut:] else []


class _Occurrence:
    """One occurrence of a repeated text in a prompt, with the rest of its message on either side."""

    def __init__(self, seen: SeenPrompt, positions: range) -> None:
        self._seen, self._positions = seen, positions
        self._role, self._turn = turn_at(seen.turns, positions[len(positions) // 2])
        self._sides = slice(self._turn.start, positions.start), slice(positions.stop, self._turn.stop)
        self.is_asking = self._role in ("user", "tool") and self._turn.start >= seen.history

    def novelty(self, other: "_Occurrence", *parts: Part) -> list[int]:
        """Count the words of these `parts` that differ between two occurrences: [before, after]."""
        pairs = zip(self.words(parts), other.words(parts), strict=True)
        return [max(len(here - there), len(there - here)) for here, there in pairs]

    def is_conversation(self, other: "_Occurrence") -> bool:
        """Whether the text is in a reply, is a user's whole message, or is in one that recurred whole."""
        is_whole = not any(self.words(_WORDS)) or np.array_equal(self.message(), other.message())
        return self._role == "assistant" or (self._role == "user" and is_whole)

    def precedes_request(self, other: "_Occurrence") -> bool:
        """Whether the user's request follows the text, as it would follow an instruction."""
        is_asked_first = self.words([Part.QUESTION])[0] or other.words([Part.QUESTION])[0]
        return self._role == "user" and not is_asked_first and bool(self.novelty(other, *_WORDS)[1])

    def is_replaced_in(self, other: SeenPrompt) -> bool:
        """Whether another prompt has the same words before this place, followed by a different text."""
        turn = next((m.tokens for m in reversed(other.turns) if m.role == "user"), range(0))
        tokens, parts = (array[turn.start : turn.stop] for array in (other.text.tokens, other.parts))
        lead = self._seen.text.tokens[self._sides[0]][self._seen.parts[self._sides[0]] > Part.NOTHING]
        text = HashedTokens(self._seen.text.tokens[self._positions.start : self._positions.stop])
        return (
            np.array_equal(tokens[parts > Part.NOTHING][: len(lead)], lead)
            and (parts > Part.QUESTION).sum() - len(lead) >= _MIN_NEW_WORDS
            and not text.runs(HashedTokens(tokens))
        )

    def message(self) -> NDArray[np.int32]:
        return self._seen.text.tokens[self._turn.start : self._turn.stop]

    def words(self, parts: Sequence[Part]) -> list[set[int]]:
        (has_waiters := np.zeros(len(Part), bool))[list(parts)] = True
        return [
            set(self._seen.text.tokens[side][has_waiters[self._seen.parts[side]]].tolist())
            for side in self._sides
        ]


def _message_bytes(seen: SeenPrompt, *roles: str) -> list[bytes]:
    turns = [turn.tokens for turn in seen.turns if turn.role in roles]
    return [seen.text.tokens[turn.start : turn.stop].tobytes() for turn in turns]


def _asks_again(seen: SeenPrompt, earlier: SeenPrompt) -> bool:
    """Whether only the system messages differ."""
    return _message_bytes(seen, "user", "assistant", "tool") == _message_bytes(
        earlier, "user", "assistant", "tool"
    )


def _continues(later: SeenPrompt, first: SeenPrompt) -> bool:
    """Whether `later` is a later step of the same conversation as `first`."""
    asked, results = _message_bytes(first, "user"), _message_bytes(first, "tool")
    if _message_bytes(later, "user") == asked:
        return _message_bytes(later, "tool")[:-1][: len(results)] == results and len(later.turns) > len(
            first.turns
        )
    # An application may have put passages around a question, and left them out of the history.
    return bool(asked) and any(
        past == asked[-1]
        or (len(core := past[_EDGE_BYTES : -2 * _EDGE_BYTES]) > _EDGE_BYTES and core in asked[-1])
        for past in _message_bytes(later, "user")[:-1]
    )


def _common_prefix_length(left: str, right: str) -> int:
    return sum(takewhile(bool, map(eq, left, right)))
