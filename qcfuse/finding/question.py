"""Telling which tokens of a caller's prompt are its question."""

from collections.abc import Sequence

from qcfuse.finding.outline import Outline
from qcfuse.prompt.spelling import QUESTION_MARKS
from qcfuse.prompt.tokens import Span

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
