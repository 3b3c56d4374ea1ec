"""From text and questions to contexts like those of retrieval."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from qcfuse.errors import DocumentError
from qcfuse.example import Example
from qcfuse.prompt.passages import render
from qcfuse.types import Source

LEAST_PASSAGES = 12

Counter = Callable[[str], int]


def hold_out(passages: Sequence[Source]) -> tuple[list[Source], list[Source]]:
    """Two thirds to fit on, and a third to check on. No text is in both."""
    distinct = list({passage.text: passage for passage in passages}.values())
    if len(distinct) < LEAST_PASSAGES:
        raise DocumentError(
            f"There are {len(distinct)} distinct passages to calibrate on, and it takes {LEAST_PASSAGES}. "
            "Give more text with --text."
        )
    cut = 2 * len(distinct) // 3
    return distinct[:cut], distinct[cut:]


def contexts(passages: Sequence[Source], lengths: Sequence[int], count: Counter) -> list[list[Source]]:
    """For each length in tokens, at least two neighbouring passages, in a random order."""
    draw, stream, found = random.Random(0), cycle(passages), []
    for length in lengths:
        own: list[Source] = []
        room = length
        for passage in islice(stream, len(passages)):
            if (room := room - count(render(passage))) < 0 and len(own) > 1:
                break
            own.append(passage)
        found.append(draw.sample(own, len(own)))
    return found


def pooled(examples: Sequence[Example], lengths: Iterable[int], count: Counter) -> Iterator[list[Example]]:
    """In groups that share all their passages: for each length, as many as fit in it, and at least one."""
    draw = random.Random(0)
    waiting = [
        (own, sum(count(render(p)) for p in own.passages)) for own in draw.sample(examples, len(examples))
    ]
    for room in lengths:
        group: list[Example] = []
        while waiting and ((room := room - waiting[-1][1]) >= 0 or not group):
            group.append(waiting.pop()[0])
        if not group:
            return
        passages = list({render(p): p for own in group for p in own.passages}.values())
        draw.shuffle(passages)
        yield [replace(own, passages=passages) for own in group]
