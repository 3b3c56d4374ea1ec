"""QMSum's layout: the transcript of a meeting, with queries and their summaries."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse_eval.data.squad import Records

_PASSAGE_WORDS = 300


def _passages(record: Mapping[str, Any]) -> Iterator[str]:
    """Runs of whole turns."""
    lines, words = [], 0
    for turn in record["meeting_transcripts"]:
        lines.append(f"{turn['speaker']}: {turn['content']}")
        if (words := words + len(lines[-1].split())) >= _PASSAGE_WORDS:
            yield "\n".join(lines)
            lines, words = [], 0
    if lines:
        yield "\n".join(lines)


def by_query(origin: object, records: Records) -> Records:
    """A record for each query, shuffled so that the first few cover many meetings. Other layouts stay."""
    others, flat = [], []
    for place, record in records:
        if not isinstance(record, Mapping) or "meeting_transcripts" not in record:
            others.append((place, record))
            continue
        try:
            passages = list(_passages(record))
            for number, own in enumerate([*record["general_query_list"], *record["specific_query_list"]], 1):
                asked = {"question": own["query"], "answer": own["answer"], "passages": passages}
                flat.append((f"{place}, query {number}", asked))
        except (KeyError, TypeError):
            raise DocumentError(
                f"{origin}, {place}: it is not in QMSum's layout, which has `meeting_transcripts` with a "
                "`speaker` and `content`, and two lists of queries, each with a `query` and an `answer`."
            ) from None
    return [*others, *random.Random(0).sample(flat, len(flat))]
