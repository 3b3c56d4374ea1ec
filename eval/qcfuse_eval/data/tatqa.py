"""TAT-QA's layout: a table from a company's report, with its paragraphs and several questions."""

import logging
import random
from collections.abc import Iterator, Mapping
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse_eval.data.squad import Records

log = logging.getLogger(__name__)


def _questions(record: Mapping[str, Any]) -> Iterator[dict[str, Any] | None]:
    """None stands for one whose answer has to be worked out, which says little about the cache."""
    table = "\n".join(f"| {' | '.join(row)} |" for row in record["table"]["table"])
    passages = [table, *(paragraph["text"] for paragraph in record["paragraphs"])]
    for own in record["questions"]:
        is_span = own["answer_type"] in ("span", "multi-span")
        answer = ", ".join(own["answer"]) if is_span and isinstance(own["answer"], list) else own["answer"]
        yield {"question": own["question"], "answer": answer, "passages": passages} if is_span else None


def by_question(origin: object, records: Records) -> Records:
    """A record for each question, shuffled so that the first few cover many tables. Other layouts stay."""
    others, flat = [], []
    for place, record in records:
        if not isinstance(record, Mapping) or not {"table", "questions"} <= record.keys():
            others.append((place, record))
            continue
        try:
            flat += [(f"{place}, question {n}", own) for n, own in enumerate(_questions(record), 1)]
        except (KeyError, TypeError):
            raise DocumentError(
                f"{origin}, {place}: it is not in TAT-QA's layout, which has a `table` with rows of text, "
                "`paragraphs` with `text`, and `questions` with an `answer` and its `answer_type`."
            ) from None
    kept = [(place, own) for place, own in flat if own]
    if left_out := len(flat) - len(kept):
        log.warning("%s: %d questions that need arithmetic or counting are left out.", origin, left_out)
    return [*others, *random.Random(0).sample(kept, len(kept))]
