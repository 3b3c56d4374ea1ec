"""A caller's prompt as messages again, with nothing but its tokens to go by."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.matching import Text
from qcfuse.prompt.spelling import Spelled

_LAST_TOKENS = 4
"""These are always computed, so that there is something to probe with."""
_TOOL = re.compile(
    r"""["'](?:parameters|properties|input_?[sS]chema)["']\s*:\s*\{|["']type["']\s*:\s*["']function["']"""
    r"|<parameters>"
)


class Turn(NamedTuple):
    role: str
    tokens: range


@dataclass(frozen=True)
class Outline:
    text: Text
    spelled: Spelled
    turns: list[Turn]
    markup: NDArray[np.bool_]
    fusable: NDArray[np.bool_]
    """Where a passage may stand: not in the template's markup, a tool's definition or a reply."""

    @property
    def history(self) -> int:
        """Where the last reply that is followed by another message ends."""
        pairs = zip(self.turns, self.turns[1:], strict=False)
        ends = [after.tokens.start for turn, after in pairs if turn.role == "assistant" != after.role]
        return max(ends, default=0)

    def turn_at(self, position: int) -> Turn:
        return turn_at(self.turns, position)


def turn_at(turns: Sequence[Turn], position: int) -> Turn:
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
        self._speller, self._markup = prompts.speller, list(prompts.markup_tokens)
        openings = {
            "user": prompts.user_header,
            "assistant": prompts.opening("assistant", ["user"]),
            "tool": prompts.opening("tool", ["user", "assistant"]),
            "system": prompts.opening("system", ["user", "assistant"]),
        }
        self._headers = {role: header for role, own in openings.items() if (header := self._header(own))}

    def __call__(self, tokens: Sequence[int]) -> Outline:
        spelled = self._speller((text := Text(tokens)).tokens)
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
            if token in self._markup or self._speller.token(token).strip(' \n"')
        ]
        return list(opening[firm[0] : firm[-1] + 1]) if firm else []

    def _turns(self, tokens: NDArray[np.int32]) -> list[Turn]:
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
                turns.append(Turn(role, range(start, at)))
            start, role = end, following
        return [*turns, Turn(role, range(start, len(tokens)))]
