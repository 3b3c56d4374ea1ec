"""From what the user names to the questions that are asked."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from qcfuse.errors import DocumentError
from qcfuse.example import Example
from qcfuse.prompt.passages import as_sources, render
from qcfuse.rag.chunker import split
from qcfuse.types import Passage, Source
from qcfuse_eval.data import generated
from qcfuse_eval.data.datasets import (
    HUB,
    HUB_PREFIX,
    hub_examples,
    load_examples,
    sample_examples,
    written_examples,
)
from qcfuse_eval.data.look_alikes import edits, look_alikes, roles, tables
from qcfuse_eval.data.squad import DISTRACTORS

log = logging.getLogger(__name__)

_GENERATED_EXAMPLES = 100
# Padding draws on this many records whatever the limit, so that a longer run can resume a shorter one.
_POOL_EXAMPLES = 200

Counter = Callable[[str], int]

DRAWN: dict[str, Callable[[int, random.Random], Example]] = {
    "look-alikes": partial(look_alikes, "report"),
    "edits": partial(edits, "report"),
    "look-alikes-tuning": partial(look_alikes, "tuning"),
    "edits-tuning": partial(edits, "tuning"),
    "roles": partial(roles, "report"),
    "roles-tuning": partial(roles, "tuning"),
    "tables": tables,
}
"""Generated tasks of a fixed length."""
WRITTEN: dict[str, Callable[[], list[Example]]] = {
    "sample": sample_examples,
    **{name: partial(written_examples, name) for name in ("tools", "german", "chinese")},
}
"""The few questions that come with QCFuse."""


@dataclass(frozen=True)
class Shape:
    limit: int | None = None
    context_tokens: int | None = None
    chunk_tokens: int | None = None
    seed: int = 0
    distractors: int = DISTRACTORS


def _fit(example: Example, pool: Sequence[Source], shape: Shape, count: Counter) -> list[Source]:
    """As many of its passages as fit, and then other questions' passages at seeded places among them.

    The supporting passages stay, even if they alone are too long.
    """
    draw, own = random.Random(f"{shape.seed} {example.question}"), example.passages
    kept = set(example.supporting or [0])
    room = (shape.context_tokens or 0) - sum(count(render(own[at])) for at in kept)
    for at in sorted(set(range(len(own))) - kept):
        if (room := room - count(render(own[at]))) < 0:
            return [own[at] for at in sorted(kept)]
        kept.add(at)
    passages = list(own)
    for passage in draw.sample(pool, len(pool)):
        if passage not in passages:
            if (room := room - count(render(passage))) < 0:
                break
            passages.insert(draw.randrange(len(passages) + 1), passage)
    return passages


def _resized(name: str, examples: list[Example], shape: Shape, count: Counter) -> list[Example]:
    pool = [passage for example in examples[:_POOL_EXAMPLES] for passage in example.passages]
    examples = examples[: shape.limit]
    fitted = [replace(example, passages=_fit(example, pool, shape, count)) for example in examples]
    if cut := sum(len(new.passages) < len(old.passages) for new, old in zip(fitted, examples, strict=True)):
        log.warning("%s: %d questions lost distractors to the context length.", name, cut)
    if over := sum(sum(count(render(p)) for p in e.passages) > (shape.context_tokens or 0) for e in fitted):
        log.warning("%s: the passages that %d questions need are longer than the context length.", name, over)
    if sum(count(render(passage)) for passage in pool) < (shape.context_tokens or 0):
        log.warning("%s has too few passages to fill the context length.", name)
    return fitted


def _rechunked(example: Example, tokens: int, count: Counter) -> Example:
    whole = Passage("".join(map(render, example.passages)))
    return replace(example, passages=as_sources(split(whole, count, tokens)))


def load_task(name: str, shape: Shape, count: Counter) -> list[Example]:
    """`name` is a file, a data set on the Hub, or a generated task."""
    is_file = Path(name).is_file()
    if name in generated.TASKS and not is_file:
        tokens = shape.context_tokens or generated.DEFAULT_CONTEXT_TOKENS
        examples = generated.generate(name, shape.limit or _GENERATED_EXAMPLES, tokens, count, shape.seed)
    elif name in DRAWN and not is_file:
        numbers = range(shape.limit or _GENERATED_EXAMPLES)
        examples = [DRAWN[name](n, random.Random(f"{name} {shape.seed} {n}")) for n in numbers]
    else:
        if name in WRITTEN and not is_file:
            examples = WRITTEN[name]()
        elif (name in HUB or name.startswith(HUB_PREFIX)) and not is_file:
            limit = shape.limit and max(shape.limit, _POOL_EXAMPLES)
            examples = hub_examples(name, limit, shape.distractors, shape.seed)
        elif Path(name).exists():
            examples = load_examples(
                Path(name), answered=True, distractors=shape.distractors, seed=shape.seed
            )
        else:
            raise DocumentError(
                f"There is no file or data set {name!r}. Give a file, {HUB_PREFIX}PATH[:CONFIG[:SPLIT]], "
                f"or one of {', '.join([*HUB, *generated.TASKS, *DRAWN, *WRITTEN])}."
            )
        examples = _resized(name, examples, shape, count) if shape.context_tokens else examples[: shape.limit]
    if (shape.context_tokens or shape.chunk_tokens) and any(e.tools or e.known for e in examples):
        raise DocumentError(f"{name} has tools or edits, which cannot be resized. Give no length with it.")
    return [_rechunked(e, shape.chunk_tokens, count) for e in examples] if shape.chunk_tokens else examples
