"""The record that calibration and evaluation share."""

from dataclasses import dataclass, field
from typing import Any

from qcfuse.types import Source


@dataclass(frozen=True)
class Example:
    """A question with its passages and its correct answer."""

    question: str
    passages: list[Source]
    answers: tuple[str, ...] = ()  # The gold answer, and then its aliases.
    needles: tuple[str, ...] = ()  # For a generated task: what a right answer must contain.
    supporting: frozenset[int] = field(default=frozenset(), compare=False)
    """The indices of the passages that the answer needs, as far as they are known."""
    alone: bool = field(default=False, compare=False)
    """Whether the data set gave it with a single passage and no distractors, as SQuAD does."""
    known: tuple[Source, ...] = ()
    """If given, these are stored in place of `passages`, and find mode must find them in the prompt."""
    stale: str = ""  # What the answer was before its passage was edited.
    tools: tuple[dict[str, Any], ...] = ()
    """If given, the right answer is a call of one of these, and there are no passages."""
    calls: tuple[dict[str, Any], ...] = ()
    """The right calls, as BFCL gives them: each tool's name, with the values that each argument may have."""
    language: str = "en"
    history: tuple[dict[str, str], ...] = ()  # The messages of a chat before the question.
    opening: str = ""
    """If given, the reply is prefilled with these words, whatever wording the evaluation uses."""
