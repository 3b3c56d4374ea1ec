"""Whether the files that sources came from still hold what was indexed."""

import logging
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from qcfuse.errors import DocumentError
from qcfuse.hashing import digest
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.files import read_bytes
from qcfuse.rag.readers import READERS_VERSION
from qcfuse.types import Source

log = logging.getLogger(__name__)

CHANGED, UNREACHABLE = "has changed since it was indexed", "is gone, or cannot be read"


def fingerprint(data: bytes, version: int = int(READERS_VERSION)) -> str:
    """Of a file, and of the readers that it is read with. The first of those had no number."""
    return digest(data, str(version)) if version > 1 else digest(data)


def is_same_file(data: bytes, indexed: str) -> bool:
    """Whichever readers made the fingerprint that was `indexed`."""
    return any(fingerprint(data, version) == indexed for version in range(int(READERS_VERSION), 0, -1))


def outdated(catalogue: Catalogue, tenant: str, sources: Iterable[Source]) -> dict[str, str]:
    """By path, what has become of those files that no longer hold it."""
    found = {}
    for path in dict.fromkeys(source.path for source in sources):
        if path and (document := catalogue.document(tenant, path)):
            try:
                status = Path(path).stat()
                if not _holds(
                    path, document.fingerprint, (status.st_ino, status.st_size, status.st_ctime_ns)
                ):
                    found[path] = CHANGED
            except (OSError, DocumentError):
                found[path] = UNREACHABLE
    return found


def warn_of_outdated(catalogue: Catalogue, tenant: str, sources: Iterable[Source]) -> None:
    for path, state in outdated(catalogue, tenant, sources).items():
        log.warning("%s %s, so this is from its earlier text. Index it again, or remove it.", path, state)


@lru_cache(4096)
def _holds(path: str, indexed: str, _status: tuple[int, ...]) -> bool:
    """A file is read once for each status that it has."""
    return Path(path).is_file() and is_same_file(read_bytes(Path(path)), indexed)
