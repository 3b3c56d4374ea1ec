"""Loading questions with their passages and answers, from a file, the Hub or a generator. See `load_task`."""

import json
import logging
import random
import re
import tomllib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse.example import Example
from qcfuse.prompt.messages import as_sources, render_passage
from qcfuse.rag.chunker import split
from qcfuse.rag.files import read_bytes, read_records, warning_logger
from qcfuse.rag.readers import reader_for
from qcfuse.rag.readers.table import read_rows
from qcfuse.types import Passage, Source
from qcfuse_eval.data import generated
from qcfuse_eval.data.formats import (
    DISTRACTORS,
    convert_mtrag,
    flatten_qmsum,
    flatten_squad,
    flatten_tatqa,
    from_record,
    from_row,
    with_distractors,
)
from qcfuse_eval.data.generated import edits, look_alikes, roles, tables
from qcfuse_eval.data.sample import CORPUS, QUESTIONS

log = logging.getLogger(__name__)


# The arguments of `datasets.load_dataset`. The test splits of these have no answers.
HUB = {
    "hotpotqa": ("hotpotqa/hotpot_qa", "distractor"),
    "2wikimqa": ("framolfese/2WikiMultihopQA", None),
    "musique": ("dgslibisey/MuSiQue", None),
}
HUB_PREFIX = "hf:"
_GENERATED_EXAMPLES = 100
# Padding draws on this many records whatever the limit, so that a longer run can resume a shorter one.
_POOL_EXAMPLES = 200

TokenCounter = Callable[[str], int]

FIXED_LENGTH_TASKS: dict[str, Callable[[int, random.Random], Example]] = {
    "look-alikes": partial(look_alikes, "report"),
    "edits": partial(edits, "report"),
    "look-alikes-tuning": partial(look_alikes, "tuning"),
    "edits-tuning": partial(edits, "tuning"),
    "roles": partial(roles, "report"),
    "roles-tuning": partial(roles, "tuning"),
    "tables": tables,
}
"""Generated tasks of a fixed length."""


def _examples(origin: object, records: Iterable[tuple[str, Any]], answered: bool) -> list[Example]:
    examples = []
    for place, record in flatten_squad(
        origin, flatten_tatqa(origin, flatten_qmsum(origin, convert_mtrag(origin, records)))
    ):
        try:
            examples.append(from_record(record))
            if answered and not examples[-1].answers:
                raise KeyError("answers")
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise DocumentError(
                f"{origin}, {place}: {cause}. Give a `question`, its `answers` and its `passages`, or use "
                "the layout of HotpotQA, 2WikiMQA, MuSiQue, SQuAD, TAT-QA, BFCL, MTRAG, QMSum, LongBench or "
                "CacheBlend."
            ) from None
    return examples


def _table(path: Path) -> list[tuple[str, Any]]:
    try:
        rows = read_rows(read_bytes(path), warning_logger(path))
        start = next((index for index, (_, row) in enumerate(rows) if "question" in map(str.lower, row)), 0)
        if len(rows) <= start + 1:
            raise DocumentError("it has no rows")
        (_, names), *rows = rows[start:]
        if wide := [number for number, cells in rows if len(cells) > len(names)]:
            raise DocumentError(
                f"row {wide[0]} has more cells than the header; quote the cells that hold the separator"
            )
    except DocumentError as error:
        raise DocumentError(f"Cannot read {path}: {error}.") from None
    return [(f"row {number}", from_row(names, cells)) for number, cells in rows if cells != names]


def load_examples(
    path: Path, *, answered: bool = False, distractors: int = DISTRACTORS, seed: int = 0
) -> list[Example]:
    """Load the questions in a file. With `answered`, a record without an answer is an error."""
    records = _table(path) if path.suffix.lower() in (".csv", ".tsv") else read_records(path)
    examples = with_distractors(_examples(path, records, answered), distractors, seed)
    named = re.fullmatch(r"\.[a-z]{2}", Path(path.stem).suffix)  # As in xquad.de.json.
    return [replace(example, language=named[0][1:]) for example in examples] if named else examples


def hub_examples(
    name: str, limit: int | None, distractors: int = DISTRACTORS, seed: int = 0
) -> list[Example]:
    """Load a seeded sample of a data set that is named in `HUB`, or as hf:PATH[:CONFIG[:SPLIT]]."""
    import datasets

    path, config, split = (*HUB.get(name, name.removeprefix(HUB_PREFIX).split(":")), None, None)[:3]
    try:
        table = datasets.load_dataset(path, config or None, split=split or "validation")
    except Exception as error:  # The hub client's errors have no common base.
        raise DocumentError(
            f"Cannot load data set {name!r} from {path} ({type(error).__name__}: {error}). "
            "Check the name and the network, or download it and give the file."
        ) from error
    order = random.Random(0).sample(range(len(table)), len(table))  # Some are sorted by difficulty.
    records = ((f"record {index + 1}", table[index]) for index in islice(order, limit))
    return with_distractors(_examples(name, records, True), distractors, seed)


def sample_examples(passages: int = 8) -> list[Example]:
    """The sample questions, each with the documents that it needs among seeded distractors."""
    documents = {path.name: reader_for(path)(path.read_bytes())[0] for path in sorted(CORPUS.iterdir())}
    draw = random.Random(0)
    examples = []
    for record in json.loads(QUESTIONS.read_bytes()):
        needed = record["documents"]
        names = needed + draw.sample(
            [name for name in documents if name not in needed], passages - len(needed)
        )
        draw.shuffle(names)
        sources = as_sources(documents[name] for name in names)
        examples.append(Example(record["question"], sources, tuple(record["answers"])))
    return examples


def written_examples(name: str) -> list[Example]:
    """Load a set from written.toml. Every question gets all of the set's passages or tools."""
    written = tomllib.loads(Path(__file__).with_name("written.toml").read_text("utf-8"))[name]
    return [from_record(written | question) for question in written["questions"]]


def load_or_sample(data: Path | None, *, answered: bool = False) -> list[Example]:
    """The questions in the file that `--data` names, or those of the sample corpus."""
    return load_examples(data, answered=answered) if data else sample_examples()


BUILT_IN_TASKS: dict[str, Callable[[], list[Example]]] = {
    "sample": sample_examples,
    **{name: partial(written_examples, name) for name in ("tools", "german", "chinese")},
}
"""The few questions that come with QCFuse."""


@dataclass(frozen=True)
class TaskOptions:
    """Which questions to load, and what sizes to bring their contexts and chunks to."""

    limit: int | None = None
    context_tokens: int | None = None
    chunk_tokens: int | None = None
    seed: int = 0
    distractors: int = DISTRACTORS
    min_context_tokens: int = 0
    later_turns: bool = False


def _wanted(name: str, examples: list[Example], shape: TaskOptions, count: TokenCounter) -> list[Example]:
    """The examples that are long enough and, if only later turns are wanted, that follow an answer."""
    if shape.later_turns:
        examples = [e for e in examples if any(turn["role"] == "assistant" for turn in e.history)]
        if not examples:
            raise DocumentError(f"No question of {name} follows an answer, as --later-turns asks.")
    if least := shape.min_context_tokens:
        count = cache(count)  # Many questions may share one long document.
        examples = [e for e in examples if sum(count(render_passage(p)) for p in e.passages) >= least]
        if not examples:
            raise DocumentError(
                f"No question of {name} has the {least} tokens that --min-context-tokens asks."
            )
    return examples


def _fit(example: Example, pool: Sequence[Source], shape: TaskOptions, count: TokenCounter) -> list[Source]:
    """Trim an example's passages to the context length, or pad them at seeded places from `pool`.

    The supporting passages stay, even if they alone are too long.
    """
    draw, original = random.Random(f"{shape.seed} {example.question}"), example.passages
    kept = set(example.supporting or [0])
    room = (shape.context_tokens or 0) - sum(count(render_passage(original[index])) for index in kept)
    for index in sorted(set(range(len(original))) - kept):
        if (room := room - count(render_passage(original[index]))) < 0:
            return [original[index] for index in sorted(kept)]
        kept.add(index)
    passages = list(original)
    for passage in draw.sample(pool, len(pool)):
        if passage not in passages:
            if (room := room - count(render_passage(passage))) < 0:
                break
            passages.insert(draw.randrange(len(passages) + 1), passage)
    return passages


def _resized(name: str, examples: list[Example], shape: TaskOptions, count: TokenCounter) -> list[Example]:
    pool = [passage for example in examples[:_POOL_EXAMPLES] for passage in example.passages]
    examples = examples[: shape.limit]
    fitted = [replace(example, passages=_fit(example, pool, shape, count)) for example in examples]
    if cut := sum(len(new.passages) < len(old.passages) for new, old in zip(fitted, examples, strict=True)):
        log.warning("%s: %d questions lost distractors to the context length.", name, cut)
    if over := sum(
        sum(count(render_passage(p)) for p in e.passages) > (shape.context_tokens or 0) for e in fitted
    ):
        log.warning("%s: the passages that %d questions need are longer than the context length.", name, over)
    if sum(count(render_passage(passage)) for passage in pool) < (shape.context_tokens or 0):
        log.warning("%s has too few passages to fill the context length.", name)
    return fitted


def _rechunked(example: Example, tokens: int, count: TokenCounter) -> Example:
    whole = Passage("".join(map(render_passage, example.passages)))
    return replace(example, passages=as_sources(split(whole, count, tokens)))


def load_task(name: str, shape: TaskOptions, count: TokenCounter) -> list[Example]:
    """Load the questions of `name`: a file, a data set on the Hub, or a built-in or generated task."""
    is_file = Path(name).is_file()
    if name in generated.TASKS and not is_file:
        tokens = shape.context_tokens or generated.DEFAULT_CONTEXT_TOKENS
        examples = generated.generate(name, shape.limit or _GENERATED_EXAMPLES, tokens, count, shape.seed)
        examples = _wanted(name, examples, shape, count)
    elif name in FIXED_LENGTH_TASKS and not is_file:
        numbers = range(shape.limit or _GENERATED_EXAMPLES)
        examples = [FIXED_LENGTH_TASKS[name](n, random.Random(f"{name} {shape.seed} {n}")) for n in numbers]
        examples = _wanted(name, examples, shape, count)
    else:
        if name in BUILT_IN_TASKS and not is_file:
            examples = BUILT_IN_TASKS[name]()
        elif (name in HUB or name.startswith(HUB_PREFIX)) and not is_file:
            is_filtered = shape.min_context_tokens or shape.later_turns
            limit = None if is_filtered else shape.limit and max(shape.limit, _POOL_EXAMPLES)
            examples = hub_examples(name, limit, shape.distractors, shape.seed)
        elif Path(name).exists():
            examples = load_examples(
                Path(name), answered=True, distractors=shape.distractors, seed=shape.seed
            )
        else:
            raise DocumentError(
                f"There is no file or data set {name!r}. Give a file, {HUB_PREFIX}PATH[:CONFIG[:SPLIT]], "
                f"or one of {', '.join([*HUB, *generated.TASKS, *FIXED_LENGTH_TASKS, *BUILT_IN_TASKS])}."
            )
        examples = _wanted(name, examples, shape, count)
        examples = _resized(name, examples, shape, count) if shape.context_tokens else examples[: shape.limit]
    if (shape.context_tokens or shape.chunk_tokens) and any(e.tools or e.known for e in examples):
        raise DocumentError(f"{name} has tools or edits, which cannot be resized. Give no length with it.")
    return [_rechunked(e, shape.chunk_tokens, count) for e in examples] if shape.chunk_tokens else examples
