"""Making a benchmark read stored KV from the disk itself."""

import os
from collections.abc import Iterable
from pathlib import Path

from qcfuse.errors import RequestError
from qcfuse.prompt.passages import owner_of
from qcfuse.types import Passage


def drop_pages(folder: Path, passages: Iterable[Passage], tenant: str) -> None:
    """Take these passages' KV files, and nothing else, out of the page cache."""
    if not hasattr(os, "posix_fadvise"):
        raise RequestError("This system cannot drop files from its page cache. Time them warm.")
    for passage in passages:
        owner = owner_of(passage, tenant)
        for path in (folder / owner[:2]).glob(f"{owner}-*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Unwritten pages would stay.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
