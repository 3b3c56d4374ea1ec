"""Questions with their passages, from files in the layouts that their authors use."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcfuse._passages import as_sources, check_text
from qcfuse.corpus.readers import reader_for
from qcfuse.corpus.records import read_records
from qcfuse.errors import DocumentError
from qcfuse.types import Source
from qcfuse_demo import CORPUS, QUESTIONS


@dataclass(frozen=True)
class Example:
    question: str
    passages: list[Source]


def _join(sentences: list[str]) -> str:
    """HotpotQA's sentences bring their own leading spaces, and 2WikiMQA's do not."""
    return " ".join(sentence.strip() for sentence in sentences)


def _passages(record: dict[str, Any]) -> Any:
    if "paragraphs" in record:  # MuSiQue
        return [{"title": p["title"], "text": p["paragraph_text"]} for p in record["paragraphs"]]
    if "ctxs" in record:  # CacheBlend
        return record["ctxs"]
    if "context" not in record:
        return record["passages"]
    context = record["context"]  # HotpotQA and 2WikiMQA: columns on the Hub, and officially rows.
    rows = zip(context["title"], context["sentences"], strict=True) if isinstance(context, dict) else context
    return [{"title": title, "text": _join(sentences)} for title, sentences in rows]


def load_examples(path: Path) -> list[Example]:
    examples = []
    for place, record in read_records(path):
        try:
            examples.append(
                Example(check_text(record["question"], "question"), as_sources(_passages(record)))
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise DocumentError(
                f"{path}, {place}: {cause}. Give a `question` and its `passages`, or use the layout of "
                "HotpotQA, 2WikiMQA, MuSiQue or CacheBlend."
            ) from None
    return examples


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
        examples.append(Example(record["question"], as_sources(documents[name] for name in names)))
    return examples
