"""Recovering the structure of a caller's prompt from its tokens alone.

`Outliner` splits it into messages, `find_question` picks the tokens for the probe, and `Layout` labels its
sentences for learning.
"""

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
from qcfuse.prompt.matching import MIN_SHARED, HashedTokens, true_ranges
from qcfuse.prompt.offsets import QUESTION_MARKS, DecodedText, OffsetDecoder, sentences
from qcfuse.prompt.tokens import Span

_LAST_TOKENS = 4  # A prompt's last tokens are always computed, so that the probe has something to run.
_TOOL = re.compile(
    r"""["'](?:parameters|properties|input_?[sS]chema)["']\s*:\s*\{|["']type["']\s*:\s*["']function["']"""
    r"|<parameters>"
)

_MAX_QUESTION_TOKENS = 64
"""The probe takes this many from before the passages, and from after them unless a question is longer."""
_LOOK_BACK = 128

_SEPARATOR = re.compile(
    r"</?[A-Za-z][^<>\n]{0,200}>|(?m:^)\[\w{1,12}\]|(?m:^)[-=*_#]{3,}(?m:$)"
    r'|[\[{]{0,2}"\w{1,32}": ?\[?"?|"(?=[,}\]])[,}\] ]*'
)
"""What stands between passages: a tag, a number, a rule, or the keys and brackets of JSON."""
_NAME = re.compile(r'(?<=<)/?\w+|\w+(?=":)')
_LABEL = re.compile(r"(?m)^[\w ]{1,24}:[ \t]*$| (?=[A-Z]\w+: )")
"""A line such as "Context:", or the space before such a word within a line."""
_MASK = "\v"  # Replaces each character of a separator.
_MAX_REQUEST_TOKENS = 128


class Message(NamedTuple):
    role: str
    tokens: range


@dataclass(frozen=True)
class Outline:
    """A prompt's tokens and text, divided into messages."""

    text: HashedTokens
    decoded: DecodedText
    turns: list[Message]
    markup: NDArray[np.bool_]  # Whether each token is a special token of the chat template.
    fusable: NDArray[np.bool_]
    """Whether each token may be part of a passage. Markup, tool definitions and replies may not."""

    @property
    def history(self) -> int:
        """The position at which the earlier turns end: after the last reply that another message follows."""
        pairs = zip(self.turns, self.turns[1:], strict=False)
        ends = [after.tokens.start for turn, after in pairs if turn.role == "assistant" != after.role]
        return max(ends, default=0)

    def turn_at(self, position: int) -> Message:
        return turn_at(self.turns, position)


def turn_at(turns: Sequence[Message], position: int) -> Message:
    return turns[bisect(turns, position, key=lambda turn: turn.tokens.start) - 1]


def _tool_definitions(text: str, turn: range) -> Iterator[range]:
    """Yield the character range of each paragraph with a tool's schema. Templates word these freely."""
    first, last = text.find("<tools>", turn.start, turn.stop), text.rfind("</tools>", turn.start, turn.stop)
    if 0 <= first < last:
        yield range(first, last)
    start = turn.start
    for paragraph in text[turn.start : turn.stop].split("\n\n"):
        if _TOOL.search(paragraph):
            yield range(start, start + len(paragraph))
        start += len(paragraph) + 2


class Outliner:
    """Makes the `Outline` of a prompt, by searching it for the chat template's message headers."""

    def __init__(self, prompts: PromptBuilder) -> None:
        self._offset_decoder, self._markup = prompts.offset_decoder, list(prompts.markup_tokens)
        openings = {
            "user": prompts.user_header,
            "assistant": prompts.opening("assistant", ["user"]),
            "tool": prompts.opening("tool", ["user", "assistant"]),
            "system": prompts.opening("system", ["user", "assistant"]),
        }
        self._headers = {role: header for role, ids in openings.items() if (header := self._header(ids))}

    def __call__(self, tokens: Sequence[int]) -> Outline:
        decoded = self._offset_decoder((text := HashedTokens(tokens)).tokens)
        markup, turns = np.isin(text.tokens, self._markup), self._turns(text.tokens)
        fusable = ~markup
        fusable[-_LAST_TOKENS:] = False
        for role, positions in turns:
            exact = [positions] if role == "assistant" else []
            exact += map(decoded.tokens, _tool_definitions(decoded.text, decoded.chars(positions)))
            for part in exact:
                fusable[part.start : part.stop] = False
        return Outline(text, decoded, turns, markup, fusable)

    def _header(self, opening: Sequence[int]) -> list[int]:
        """Strip a header of outer spaces and quotes, which may merge with a message's text into one token."""
        stable = [
            index
            for index, token in enumerate(opening)
            if token in self._markup or self._offset_decoder.token(token).strip(' \n"')
        ]
        return list(opening[stable[0] : stable[-1] + 1]) if stable else []

    def _turns(self, tokens: NDArray[np.int32]) -> list[Message]:
        """Split at the headers. Where a tool's header contains a user's, the longer one counts."""
        found: dict[int, tuple[int, str]] = {}
        for role, header in self._headers.items():
            if len(header) <= len(tokens):
                is_header = (sliding_window_view(tokens, len(header)) == header).all(1)
                for header_start in np.flatnonzero(is_header).tolist():
                    found.setdefault(header_start + len(header), (header_start, role))
        turns, start, role = [], 0, "system" if found else "user"
        for end, (header_start, following) in sorted(found.items()):
            if header_start >= start:
                turns.append(Message(role, range(start, header_start)))
            start, role = end, following
        return [*turns, Message(role, range(start, len(tokens)))]


def _token_text(outline: Outline, position: int) -> str:
    return outline.decoded.of(range(position, position + 1))


def _first_question_mark(outline: Outline, positions: range) -> int | None:
    return next((pos for pos in positions if not QUESTION_MARKS.isdisjoint(_token_text(outline, pos))), None)


def _last_user_text(outline: Outline, spans: Sequence[Span]) -> range:
    """The last user message that opens with text, up to its first passage, or else the prompt's start."""
    stops = outline.markup.copy()
    stops[[span.start for span in spans]] = stops[-1] = True
    starts = [positions.start for role, positions in outline.turns if role == "user" and positions]
    turns = (range(start, start + int(stops[start:].argmax())) for start in reversed(starts))
    return next((turn for turn in turns if len(turn) > 2), range(int(stops.argmin()), spans[0].start))


def find_question(outline: Outline, spans: Sequence[Span]) -> tuple[int, ...]:
    """The tokens for the probe: those after the passages, plus the user's own text if they ask nothing."""
    tokens, end = tuple(outline.text.tokens.tolist()), spans[-1].end
    near = range(len(tokens) - 1, max(len(tokens) - _LOOK_BACK, end) - 1, -1)
    if (mark := _first_question_mark(outline, near)) is not None:
        # A long tail has more than the question: a passage that was not found, or later turns.
        line = next((pos + 1 for pos in near if pos < mark and "\n" in _token_text(outline, pos)), near[-1])
        return tokens[line if len(tokens) - end > _MAX_QUESTION_TOKENS else end :]
    tail, words = tokens[max(end, len(tokens) - _MAX_QUESTION_TOKENS) :], _last_user_text(outline, spans)
    words = words[: max(0, len(tokens) - len(tail) - words.start)]
    if (mark := _first_question_mark(outline, words)) is not None:
        return tokens[max(words.start, mark + 1 - _MAX_QUESTION_TOKENS) : mark + 1] + tail
    half = _MAX_QUESTION_TOKENS // 2
    kept = words if len(words) <= _MAX_QUESTION_TOKENS else [*words[:half], *words[-half:]]
    return tuple(tokens[pos] for pos in kept) + tail


class Part(IntEnum):
    """The part that a token's sentence plays in its message."""

    NOTHING = 0  # Markup, separators, punctuation and digits.
    QUESTION = 1
    REQUEST = 2  # A statement on a line that may be the user's own request.
    TEXT = 3
    ITEM = 4  # A list item: one of several texts in a message that open with the same tag, number or key.


class Sentence(NamedTuple):
    """A sentence of a prompt, with its place in the prompt's layout."""

    chars: range
    text: str
    line: int
    paragraph: int
    block: int  # Increases after each separator.
    opening: str  # The kind of the last separator before it in its message, such as "doc" for <doc>.
    is_item: bool = False
    is_beside_items: bool = False

    @property
    def asks(self) -> bool:
        return self.text.endswith(tuple(QUESTION_MARKS))


class Layout:
    """A prompt's sentences, and each token's `Part`. It goes by punctuation alone, never by wording."""

    def __init__(self, outline: Outline, offset_decoder: OffsetDecoder) -> None:
        self._outline, self.sentences = outline, list[Sentence]()
        self.parts: NDArray[np.int8] = np.zeros(len(outline.fusable), np.int8)
        for turn, group in groupby(self._sentences(), lambda s: outline.turn_at(self.tokens([s])[-1])):
            message = self._with_items(list(group))
            request = self._request_lines(message) if turn.role == "user" else ()
            for sentence in message:
                part = (
                    Part.REQUEST if sentence.line in request else Part.ITEM if sentence.is_item else Part.TEXT
                )
                tokens = self.tokens([sentence])
                self.parts[tokens.start : tokens.stop] = Part.QUESTION if sentence.asks else part
            self.sentences += message
        self.parts *= list(map(_has_letter, map(offset_decoder.token, outline.text.tokens.tolist())))

    def tokens(self, group: Sequence[Sentence]) -> range:
        return self._outline.decoded.tokens(range(group[0].chars.start, group[-1].chars.stop))

    def _sentences(self) -> Iterator[Sentence]:
        text, masked = self._outline.decoded.text, _masked_text(self._outline)
        lines = _LABEL.sub(lambda found: "\n" * len(found[0]), masked.replace(_MASK, "\n"))
        line, paragraph, block, opening, end = 0, 0, 0, "", 0
        for chars in sentences(lines, range(len(lines))):
            if any(map(str.isalnum, content := text[chars.start : chars.stop])):
                gap, end = slice(end, chars.start), chars.stop
                line += "\n" in lines[gap] or "\\n" in lines[gap]
                paragraph += "\n\n" in text[gap]
                if _MASK in masked[gap]:
                    block, last = block + 1, _SEPARATOR.findall(text, gap.start, gap.stop)[-1:]
                    opening = "".join(_NAME.findall(last[0])[:1] or last[0][0]) if last else ""
                yield Sentence(chars, content, line, paragraph, block, opening)

    def _with_items(self, message: list[Sentence]) -> list[Sentence]:
        """Mark the sentences of a message that are list items, and those that stand beside the items."""
        blocks = [list(block) for _, block in groupby(message, lambda s: s.block)]
        counts = Counter(block[0].opening for block in blocks if len(self.tokens(block)) >= MIN_SHARED)
        kinds = {kind for kind, count in counts.items() if kind and count > 1}
        kinds -= {f"/{kind}" for kind in kinds}
        if not (items := [block for block in blocks if block[0].opening in kinds]):
            return message
        # The last item may have no closing tag. If the others have one paragraph each, so does it.
        is_plain = all(item[0].paragraph == item[-1].paragraph for item in items[:-1])
        last = items[-1][0].paragraph if is_plain else message[-1].paragraph
        return [
            sentence._replace(is_item=is_item, is_beside_items=not is_item)
            for sentence in message
            for is_item in [sentence.opening in kinds and sentence.paragraph <= last]
        ]

    def _request_lines(self, message: list[Sentence]) -> set[int]:
        """The lines that may be the user's request: the outer lines that ask, or else the first and last."""
        lines = [list(line) for _, line in groupby(message, lambda sentence: sentence.line)]
        asking = [line for line in lines if any(sentence.asks for sentence in line)]
        outer = [*(line for line in asking[:1] if line is lines[0]), *asking[-1:]] or [lines[0], lines[-1]]
        return {
            line[0].line for line in outer if len(lines) > 1 and len(self.tokens(line)) <= _MAX_REQUEST_TOKENS
        }


def _masked_text(outline: Outline) -> str:
    """The prompt's text, with `_MASK` in place of each character that cannot be part of a passage."""
    decoded = outline.decoded
    characters = list(_SEPARATOR.sub(lambda found: _MASK * len(found[0]), decoded.text))
    kept = np.zeros_like(outline.fusable)
    for _, turn in outline.turns:
        kept[turn.start : turn.stop] = outline.fusable[turn.start : turn.stop]
    for tokens in true_ranges(~kept, 1):
        chars = decoded.chars(tokens)
        characters[chars.start : chars.stop] = _MASK * len(chars)
    return "".join(characters)


@lru_cache(1 << 17)
def _has_letter(token: str) -> bool:
    return not token.isascii() or any(map(str.isalpha, token))
