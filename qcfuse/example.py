"""A question with its passages and its right answer, for calibration and evaluation."""

from dataclasses import dataclass, field
from typing import Any

from qcfuse.types import Source


@dataclass(frozen=True)
class Example:
    question: str
    passages: list[Source]
    answers: tuple[str, ...] = ()
    """The gold answer, and then its aliases."""
    needles: tuple[str, ...] = ()
    """For a generated task: what a right answer must contain."""
    supporting: frozenset[int] = field(default=frozenset(), compare=False)
    """Which of the passages the answer needs, as far as that is known."""
    alone: bool = field(default=False, compare=False)
    """Whether it came as in SQuAD, with its own passage and no distractor."""
    known: tuple[Source, ...] = ()
    """If given, the store has these in place of the passages, which then have to be found in the prompt."""
    stale: str = ""
    """What the answer was before its passage was edited."""
    tools: tuple[dict[str, Any], ...] = ()
    """If given, the right answer is a call of one of these, and there are no passages."""
    calls: tuple[dict[str, Any], ...] = ()
    """The right calls, as BFCL gives them: each tool's name, with the values that each argument may have."""
    language: str = "en"
    history: tuple[dict[str, str], ...] = ()
    """The messages of a chat before the question."""
    opening: str = ""
    """If given, the reply is begun with these words, whatever the evaluation's wording."""
