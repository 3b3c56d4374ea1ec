"""From unlabelled text to contexts like those of retrieval."""

import logging
import random
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from pathlib import Path

from qcfuse.corpus.chunker import CHUNK_TOKENS, split
from qcfuse.corpus.files import read_bytes
from qcfuse.corpus.readers import reader_for
from qcfuse.corpus.walk import walk
from qcfuse.errors import DocumentError
from qcfuse.prompt.passages import as_sources, render
from qcfuse.store.catalogue import Catalogue
from qcfuse.types import Passage, Source

log = logging.getLogger(__name__)

LEAST_PASSAGES = 12
MOST_PASSAGES = 4000
_RUN = 20
"""Neighbouring chunks are kept together. Like retrieved ones, they share a subject."""

Counter = Callable[[str], int]


def from_store(catalogue: Catalogue, tenant: str) -> list[Source]:
    """Runs of chunks from all over the tenant's documents."""
    starts = range(0, added := catalogue.totals(tenant).chunks_added, _RUN)
    drawn = random.Random(0).sample(starts, len(starts))
    numbers = (number for start in drawn for number in range(start, min(start + _RUN, added)))
    return list(islice(filter(None, (catalogue.source(tenant, n) for n in numbers)), MOST_PASSAGES))


def from_files(roots: Sequence[Path], count: Counter) -> list[Source]:
    chunks: list[Passage] = []
    skipped: dict[str, str] = {}
    for path in (path for root in roots for path in walk(root, skipped)):
        try:
            if not path.is_file():
                raise DocumentError("it is not a regular file")
            sections = reader_for(path)(read_bytes(path))
            own = (chunk for section in sections for chunk in split(section, count, CHUNK_TOKENS))
            chunks += islice(own, MOST_PASSAGES - len(chunks))
        except DocumentError as error:
            skipped[str(path)] = str(error)
        if len(chunks) == MOST_PASSAGES:
            break
    for name, reason in skipped.items():
        log.warning("Skipped %s: %s.", name, reason)
    return as_sources(chunks)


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
