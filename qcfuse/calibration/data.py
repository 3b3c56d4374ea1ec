"""Calibration data: contexts like those of retrieval, and questions made up with no model and no labels."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from qcfuse.errors import DocumentError
from qcfuse.example import Example
from qcfuse.prompt.messages import render_passage
from qcfuse.types import Source

MIN_PASSAGES = 12
_SUBJECT_WORDS = 4
_RESTATED_WORDS = 6
_CLUE_SHARE = 0.75
_ASKING = ("What", "Who", "Which", "When", "Where", "What is the name of", "How many")
_FORMS = (
    "{asking} {clue}?",
    "For {subject}, {asking} {clue}?",
    "{asking} {clue}, and has to do with {other}?",
    "{asking} {clue}, {subject} or {other}?",
    "What is said about {subject}, and how does it relate to {other}?",
)

TokenCounter = Callable[[str], int]
"""Counts the tokens of a text."""


def hold_out(passages: Sequence[Source]) -> tuple[list[Source], list[Source]]:
    """Split the passages into two thirds to fit on and a third to check on. No text is in both."""
    distinct = list({passage.text: passage for passage in passages}.values())
    if len(distinct) < MIN_PASSAGES:
        raise DocumentError(
            f"There are {len(distinct)} distinct passages to calibrate on, and it takes {MIN_PASSAGES}. "
            "Give more text with --text."
        )
    cut = 2 * len(distinct) // 3
    return distinct[:cut], distinct[cut:]


def contexts(passages: Sequence[Source], lengths: Sequence[int], count: TokenCounter) -> list[list[Source]]:
    """Build a context for each length in tokens, from at least two neighbouring passages, shuffled."""
    rng, stream, found = random.Random(0), cycle(passages), []
    for length in lengths:
        context: list[Source] = []
        room = length
        for passage in islice(stream, len(passages)):
            if (room := room - count(render_passage(passage))) < 0 and len(context) > 1:
                break
            context.append(passage)
        found.append(rng.sample(context, len(context)))
    return found


def pool_passages(
    examples: Sequence[Example], lengths: Iterable[int], count: TokenCounter
) -> Iterator[list[Example]]:
    """Group examples and pool their passages. Each group has as many as fit its length, and at least one."""
    rng = random.Random(0)
    shuffled = rng.sample(examples, len(examples))
    waiting = [(example, sum(count(render_passage(p)) for p in example.passages)) for example in shuffled]
    for room in lengths:
        group: list[Example] = []
        while waiting and ((room := room - waiting[-1][1]) >= 0 or not group):
            group.append(waiting.pop()[0])
        if not group:
            return
        passages = list({render_passage(p): p for example in group for p in example.passages}.values())
        rng.shuffle(passages)
        yield [replace(example, passages=passages) for example in group]


def _words(text: str) -> list[str]:
    """Split text into words, each with the space before it. Text without spaces is cut into short pieces."""
    return re.findall(r"\s*\S{1,16}", text) or [text]


def _subject(passage: Source, rng: random.Random) -> str:
    words = _words(passage.text)
    start = rng.randrange(max(1, len(words) - _SUBJECT_WORDS))
    return (passage.title or "".join(words[start : start + _SUBJECT_WORDS])).strip()[:100]


def make_up_example(passages: Sequence[Source], draw: random.Random, *, short: bool) -> Example:
    """Make up an example: the answer is a few words of one passage, and the question has some around them.

    An answer that is not `short` restates what leads up to those words, as a model would.
    """
    source, other = draw.sample(passages, 2)
    words = _words(source.text)
    # Favour names and numbers, which real questions ask for most.
    (start,) = draw.choices(range(len(words)), [1 + 5 * (not word.islower()) for word in words])
    end = start + draw.randint(1, 3)
    around = words[max(0, start - draw.randint(2, 10)) : start] + words[end : end + draw.randint(0, 8)]
    question = draw.choice(_FORMS).format(
        asking=draw.choice(_ASKING),
        clue="".join(word for word in around if draw.random() < _CLUE_SHARE).strip().rstrip(".,"),
        subject=_subject(source, draw),
        other=_subject(other, draw),
    )
    first = start if short else max(0, start - draw.randrange(_RESTATED_WORDS))
    return Example(question, list(passages), ("".join(words[first:end]).strip() or ".",))
