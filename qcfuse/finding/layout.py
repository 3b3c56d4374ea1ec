"""A prompt's sentences, and the part that each plays in its message. It goes by punctuation alone."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.finding.outline import Outline
from qcfuse.prompt.matching import LEAST_SHARED, stretches
from qcfuse.prompt.spelling import QUESTION_MARKS, Speller, sentences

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
    def __init__(self, outline: Outline, speller: Speller) -> None:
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
        self.parts *= list(map(_has_letter, map(speller.token, outline.text.tokens.tolist())))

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
        counts = Counter(own[0].opening for own in blocks if len(self.tokens(own)) >= LEAST_SHARED)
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
