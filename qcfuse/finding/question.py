"""Telling which tokens of a caller's prompt are its question, with nothing but the tokens to go by."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.spelling import QUESTION_MARKS
from qcfuse.prompt.tokens import Span

_LONGEST = 64
"""The most tokens to take from before the passages, and from after them unless a question has more."""
_LOOK_BACK = 128


class Questions:
    def __init__(self, prompts: PromptBuilder) -> None:
        self._header, self._markup = prompts.user_header, list(prompts.markup_tokens)
        self._spell = prompts.speller.token

    def _is_markup(self, tokens: NDArray[np.int32]) -> NDArray[np.bool_]:
        return np.isin(tokens, self._markup)

    def _last_question(self, tokens: Sequence[int]) -> int | None:
        """The start of the line that has the last question mark, if that is near the end."""
        near = range(len(tokens) - 1, max(len(tokens) - _LOOK_BACK, 0) - 1, -1)
        if (mark := next((at for at in near if self._asks(tokens[at])), None)) is None:
            return None
        return next((at + 1 for at in near if at < mark and "\n" in self._spell(tokens[at])), near[-1])

    def of(self, tokens: tuple[int, ...], spans: Sequence[Span]) -> tuple[int, ...]:
        """What the probe runs: what follows the passages and, if that asks nothing, the user's words."""
        end, asked = spans[-1].end, self._last_question(tokens[spans[-1].end :])
        # A long tail has more than the question: a passage that was not found, or later turns.
        long = len(tokens) - end > _LONGEST
        tail = (
            tokens[end + asked :]
            if long and asked is not None
            else tokens[max(end, len(tokens) - _LONGEST) :]
        )
        if asked is not None:
            return tail
        words = self._last_words(tokens, spans)
        words = words[: max(0, len(tokens) - len(tail) - words.start)]
        if (mark := next((at for at in words if self._asks(tokens[at])), None)) is not None:
            return tokens[max(words.start, mark + 1 - _LONGEST) : mark + 1] + tail
        half = _LONGEST // 2
        return (
            tuple(tokens[at] for at in (words if len(words) <= _LONGEST else [*words[:half], *words[-half:]]))
            + tail
        )

    def _asks(self, token: int) -> bool:
        return not QUESTION_MARKS.isdisjoint(self._spell(token))

    def _last_words(self, tokens: tuple[int, ...], spans: Sequence[Span]) -> range:
        """The last user turn that opens with text, as far as its first passage. Without one, the start."""
        stops = self._is_markup(array := np.array(tokens, np.int32))
        stops[[span.start for span in spans]] = stops[-1] = True
        size, starts = len(self._header), []
        if 0 < size < len(tokens):
            windows = np.lib.stride_tricks.sliding_window_view(array[:-1], size)
            starts = (np.flatnonzero((windows == self._header).all(1)) + size).tolist()
        turns = (range(start, start + int(stops[start:].argmax())) for start in reversed(starts))
        # Some templates show a tool's result as a user turn that opens with markup.
        return next((turn for turn in turns if len(turn) > 1), range(int(stops.argmin()), spans[0].start))
