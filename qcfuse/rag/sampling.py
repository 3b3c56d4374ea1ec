"""Drawing chunks from a store or from files, to calibrate on."""

import logging
import random
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from qcfuse.errors import DocumentError
from qcfuse.prompt.messages import as_sources
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.chunker import CHUNK_TOKENS, split
from qcfuse.rag.files import read_bytes, walk
from qcfuse.rag.readers import reader_for
from qcfuse.types import Passage, Source

log = logging.getLogger(__name__)

MAX_PASSAGES = 4000
_RUN_LENGTH = 20
"""How many neighbouring chunks are drawn together. Like retrieved chunks, neighbours share a subject."""


def from_store(catalogue: Catalogue, tenant: str) -> list[Source]:
    """Draw runs of neighbouring chunks at random from all of the tenant's documents."""
    starts = range(0, added := catalogue.added(tenant), _RUN_LENGTH)
    drawn = random.Random(0).sample(starts, len(starts))
    numbers = (number for start in drawn for number in range(start, min(start + _RUN_LENGTH, added)))
    return list(islice(filter(None, (catalogue.source(tenant, n) for n in numbers)), MAX_PASSAGES))


def from_files(roots: Sequence[Path], count: Callable[[str], int]) -> list[Source]:
    chunks: list[Passage] = []
    skipped: dict[str, str] = {}
    for path in (path for root in roots for path in walk(root, skipped)):
        try:
            if not path.is_file():
                raise DocumentError("it is not a regular file")
            sections = reader_for(path)(read_bytes(path))
            file_chunks = (chunk for section in sections for chunk in split(section, count, CHUNK_TOKENS))
            chunks += islice(file_chunks, MAX_PASSAGES - len(chunks))
        except DocumentError as error:
            skipped[str(path)] = str(error)
        if len(chunks) == MAX_PASSAGES:
            break
    for name, reason in skipped.items():
        log.warning("Skipped %s: %s.", name, reason)
    return as_sources(chunks)
