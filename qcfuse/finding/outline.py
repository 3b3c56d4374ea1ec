"""A caller's prompt as messages again, with nothing but its tokens to go by."""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.matching import MIN_SHARED, HashedTokens, stretches
from qcfuse.prompt.offsets import QUESTION_MARKS, DecodedText, OffsetDecoder, sentences
from qcfuse.prompt.tokens import Span

# A caller's prompt as messages again, with nothing but its tokens to go by.

_LAST_TOKENS = 4
"""These are always computed, so that there is something to probe with."""
_TOOL = re.compile(
    r"""["'](?:parameters|properties|input_?[sS]chema)["']\s*:\s*\{|["']type["']\s*:\s*["']function["']"""
    r"|<parameters>"
)


class Message(NamedTuple):
    role: str
    tokens: range


@dataclass(frozen=True)
class Outline:
    text: HashedTokens
    spelled: DecodedText
    turns: list[Message]
    markup: NDArray[np.bool_]
    fusable: NDArray[np.bool_]
    """Where a passage may stand: not in the template's markup, a tool's definition or a reply."""

    @property
    def history(self) -> int:
        """Where the last reply that is followed by another message ends."""
        pairs = zip(self.turns, self.turns[1:], strict=False)
        ends = [after.tokens.start for turn, after in pairs if turn.role == "assistant" != after.role]
        return max(ends, default=0)

    def turn_at(self, position: int) -> Message:
        return turn_at(self.turns, position)


def turn_at(turns: Sequence[Message], position: int) -> Message:
    return turns[bisect(turns, position, key=lambda turn: turn.tokens.start) - 1]


def _tool_definitions(text: str, turn: range) -> Iterator[range]:
    """The characters of each paragraph that has a tool's schema. Templates word these freely."""
    first, last = text.find("<tools>", turn.start, turn.stop), text.rfind("</tools>", turn.start, turn.stop)
    if 0 <= first < last:
        yield range(first, last)
    start = turn.start
    for paragraph in text[turn.start : turn.stop].split("\n\n"):
        if _TOOL.search(paragraph):
            yield range(start, start + len(paragraph))
        start += len(paragraph) + 2


class Outliner:
    def __init__(self, prompts: PromptBuilder) -> None:
        self._offset_decoder, self._markup = prompts.offset_decoder, list(prompts.markup_tokens)
        openings = {
            "user": prompts.user_header,
            "assistant": prompts.opening("assistant", ["user"]),
            "tool": prompts.opening("tool", ["user", "assistant"]),
            "system": prompts.opening("system", ["user", "assistant"]),
        }
        self._headers = {role: header for role, own in openings.items() if (header := self._header(own))}

    def __call__(self, tokens: Sequence[int]) -> Outline:
        spelled = self._offset_decoder((text := HashedTokens(tokens)).tokens)
        markup, turns = np.isin(text.tokens, self._markup), self._turns(text.tokens)
        fusable = ~markup
        fusable[-_LAST_TOKENS:] = False
        for role, own in turns:
            exact = [own] if role == "assistant" else []
            exact += map(spelled.tokens, _tool_definitions(spelled.text, spelled.chars(own)))
            for part in exact:
                fusable[part.start : part.stop] = False
        return Outline(text, spelled, turns, markup, fusable)

    def _header(self, opening: Sequence[int]) -> list[int]:
        """Without the spaces and quotes at its ends, which may merge with a message's text."""
        firm = [
            at
            for at, token in enumerate(opening)
            if token in self._markup or self._offset_decoder.token(token).strip(' \n"')
        ]
        return list(opening[firm[0] : firm[-1] + 1]) if firm else []

    def _turns(self, tokens: NDArray[np.int32]) -> list[Message]:
        """Each begins after its header. Where a tool's header holds a user's, the longer one counts."""
        found: dict[int, tuple[int, str]] = {}
        for role, header in self._headers.items():
            if len(header) <= len(tokens):
                for at in np.flatnonzero(
                    (sliding_window_view(tokens, len(header)) == header).all(1)
                ).tolist():
                    found.setdefault(at + len(header), (at, role))
        turns, start, role = [], 0, "system" if found else "user"
        for end, (at, following) in sorted(found.items()):
            if at >= start:
                turns.append(Message(role, range(start, at)))
            start, role = end, following
        return [*turns, Message(role, range(start, len(tokens)))]


# Telling which tokens of a caller's prompt are its question.

_LONGEST = 64
"""The most tokens to take from before the passages, and from after them unless a question has more."""
_LOOK_BACK = 128


def _spell(outline: Outline, at: int) -> str:
    return outline.spelled.of(range(at, at + 1))


def _first_mark(outline: Outline, positions: range) -> int | None:
    return next((at for at in positions if not QUESTION_MARKS.isdisjoint(_spell(outline, at))), None)


def _last_words(outline: Outline, spans: Sequence[Span]) -> range:
    """The last user turn that opens with text, as far as its first passage. Without one, the start."""
    stops = outline.markup.copy()
    stops[[span.start for span in spans]] = stops[-1] = True
    starts = [own.start for role, own in outline.turns if role == "user" and own]
    turns = (range(start, start + int(stops[start:].argmax())) for start in reversed(starts))
    return next((turn for turn in turns if len(turn) > 2), range(int(stops.argmin()), spans[0].start))


def question_in(outline: Outline, spans: Sequence[Span]) -> tuple[int, ...]:
    """What the probe runs: what follows the passages and, if that asks nothing, the user's words."""
    tokens, end = tuple(outline.text.tokens.tolist()), spans[-1].end
    near = range(len(tokens) - 1, max(len(tokens) - _LOOK_BACK, end) - 1, -1)
    if (mark := _first_mark(outline, near)) is not None:
        # A long tail has more than the question: a passage that was not found, or later turns.
        line = next((at + 1 for at in near if at < mark and "\n" in _spell(outline, at)), near[-1])
        return tokens[line if len(tokens) - end > _LONGEST else end :]
    tail, words = tokens[max(end, len(tokens) - _LONGEST) :], _last_words(outline, spans)
    words = words[: max(0, len(tokens) - len(tail) - words.start)]
    if (mark := _first_mark(outline, words)) is not None:
        return tokens[max(words.start, mark + 1 - _LONGEST) : mark + 1] + tail
    half = _LONGEST // 2
    return (
        tuple(tokens[at] for at in (words if len(words) <= _LONGEST else [*words[:half], *words[-half:]]))
        + tail
    )


# A prompt's sentences, and the part that each plays in its message. It goes by punctuation alone.

_SEPARATOR = re.compile(
    r"</?[A-Za-z][^<>\n]{0,200}>|(?m:^)\[\w{1,12}\]|(?m:^)[-=*_#]{3,}(?m:$)"
    r'|[\[{]{0,2}"\w{1,32}": ?\[?"?|"(?=[,}\]])[,}\] ]*'
)
"""What stands between passages: a tag, a number, a rule, or the keys and brackets of JSON."""
_NAME = re.compile(r'(?<=<)/?\w+|\w+(?=":)')
_LABEL = re.compile(r"(?m)^[\w ]{1,24}:[ \t]*$| (?=[A-Z]\w+: )")
"""A line such as "Context:", or the space before such a word within a line."""
_PARTED = "\v"
"""Stands for a separator's characters."""
_LONGEST_REQUEST = 128


class Part(IntEnum):
    """What a token is a word of."""

    NOTHING = 0
    QUESTION = 1
    REQUEST = 2
    """A statement on the line that may be the user's own."""
    TEXT = 3
    ITEM = 4
    """Of a list: texts of one message that are opened alike, by a tag, a number or a key."""


class Sentence(NamedTuple):
    chars: range
    text: str
    line: int
    paragraph: int
    block: int
    """Counts the separators before it."""
    opening: str
    """The kind of the last of them in its message."""
    is_item: bool = False
    is_beside_items: bool = False

    @property
    def asks(self) -> bool:
        return self.text.endswith(tuple(QUESTION_MARKS))


class Layout:
    def __init__(self, outline: Outline, offset_decoder: OffsetDecoder) -> None:
        self._outline, self.sentences = outline, list[Sentence]()
        self.parts: NDArray[np.int8] = np.zeros(len(outline.fusable), np.int8)
        for turn, group in groupby(self._sentences(), lambda own: outline.turn_at(self.tokens([own])[-1])):
            own = self._with_items(list(group))
            request = self._request_lines(own) if turn.role == "user" else ()
            for sentence in own:
                part = (
                    Part.REQUEST if sentence.line in request else Part.ITEM if sentence.is_item else Part.TEXT
                )
                tokens = self.tokens([sentence])
                self.parts[tokens.start : tokens.stop] = Part.QUESTION if sentence.asks else part
            self.sentences += own
        self.parts *= list(map(_has_letter, map(offset_decoder.token, outline.text.tokens.tolist())))

    def tokens(self, own: Sequence[Sentence]) -> range:
        return self._outline.spelled.tokens(range(own[0].chars.start, own[-1].chars.stop))

    def _sentences(self) -> Iterator[Sentence]:
        text, parted = self._outline.spelled.text, _parted(self._outline)
        lines = _LABEL.sub(lambda found: "\n" * len(found[0]), parted.replace(_PARTED, "\n"))
        line, paragraph, block, opening, end = 0, 0, 0, "", 0
        for chars in sentences(lines, range(len(lines))):
            if any(map(str.isalnum, own := text[chars.start : chars.stop])):
                gap, end = slice(end, chars.start), chars.stop
                line += "\n" in lines[gap] or "\\n" in lines[gap]
                paragraph += "\n\n" in text[gap]
                if _PARTED in parted[gap]:
                    block, last = block + 1, _SEPARATOR.findall(text, gap.start, gap.stop)[-1:]
                    opening = "".join(_NAME.findall(last[0])[:1] or last[0][0]) if last else ""
                yield Sentence(chars, own, line, paragraph, block, opening)

    def _with_items(self, message: list[Sentence]) -> list[Sentence]:
        blocks = [list(block) for _, block in groupby(message, lambda own: own.block)]
        counts = Counter(own[0].opening for own in blocks if len(self.tokens(own)) >= MIN_SHARED)
        kinds = {kind for kind, count in counts.items() if kind and count > 1}
        kinds -= {f"/{kind}" for kind in kinds}
        if not (items := [own for own in blocks if own[0].opening in kinds]):
            return message
        # Nothing need close the last item. If no other has several paragraphs, it ends with its first.
        is_plain = all(own[0].paragraph == own[-1].paragraph for own in items[:-1])
        last = items[-1][0].paragraph if is_plain else message[-1].paragraph
        return [
            own._replace(is_item=is_item, is_beside_items=not is_item)
            for own in message
            for is_item in [own.opening in kinds and own.paragraph <= last]
        ]

    def _request_lines(self, message: list[Sentence]) -> set[int]:
        """The first and the last line that ask something or, if none does, the message's."""
        lines = [list(line) for _, line in groupby(message, lambda own: own.line)]
        asking = [line for line in lines if any(own.asks for own in line)]
        outer = [*(line for line in asking[:1] if line is lines[0]), *asking[-1:]] or [lines[0], lines[-1]]
        return {
            line[0].line for line in outer if len(lines) > 1 and len(self.tokens(line)) <= _LONGEST_REQUEST
        }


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


@lru_cache(1 << 17)
def _has_letter(token: str) -> bool:
    return not token.isascii() or any(map(str.isalpha, token))
