"""Questions with their passages and answers: from a file, from the Hub by name, or generated."""

import json
import random
import re
import tomllib
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse.example import Example
from qcfuse.prompt.passages import as_sources
from qcfuse.rag.files import read_bytes, warner
from qcfuse.rag.readers import reader_for
from qcfuse.rag.readers.table import read_rows
from qcfuse.rag.records import read_records
from qcfuse_eval.data.layouts import from_record, from_row
from qcfuse_eval.data.mtrag import as_chats
from qcfuse_eval.data.qmsum import by_query
from qcfuse_eval.data.sample import CORPUS, QUESTIONS
from qcfuse_eval.data.squad import DISTRACTORS, flatten, with_distractors
from qcfuse_eval.data.tatqa import by_question

# The arguments of `datasets.load_dataset`. The test splits of these have no answers.
HUB = {
    "hotpotqa": ("hotpotqa/hotpot_qa", "distractor"),
    "2wikimqa": ("framolfese/2WikiMultihopQA", None),
    "musique": ("dgslibisey/MuSiQue", None),
}
HUB_PREFIX = "hf:"


def _examples(origin: object, records: Iterable[tuple[str, Any]], answered: bool) -> list[Example]:
    examples = []
    for place, record in flatten(origin, by_question(origin, by_query(origin, as_chats(origin, records)))):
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
        rows = read_rows(read_bytes(path), warner(path))
        start = next((at for at, (_, row) in enumerate(rows) if "question" in map(str.lower, row)), 0)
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
    """With `answered`, a record without an answer is an error."""
    records = _table(path) if path.suffix.lower() in (".csv", ".tsv") else read_records(path)
    examples = with_distractors(_examples(path, records, answered), distractors, seed)
    named = re.fullmatch(r"\.[a-z]{2}", Path(path.stem).suffix)  # As in xquad.de.json.
    return [replace(example, language=named[0][1:]) for example in examples] if named else examples


def hub_examples(
    name: str, limit: int | None, distractors: int = DISTRACTORS, seed: int = 0
) -> list[Example]:
    """A seeded sample of a name in `HUB`, or of hf:PATH[:CONFIG[:SPLIT]]."""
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
    """A set of written.toml, in which every question has all of the set's passages or tools."""
    written = tomllib.loads(Path(__file__).with_name("written.toml").read_text("utf-8"))[name]
    return [from_record(written | question) for question in written["questions"]]
