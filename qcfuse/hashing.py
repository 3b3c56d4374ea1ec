"""Names derived from content."""

import hashlib
import time
from array import array
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from qcfuse.errors import RequestError

_CLOCK_STEP_NS = 2 * 10**9


def digest(*fields: str | bytes | Sequence[int]) -> str:
    """32 hex digits for a list of fields. Each is length-prefixed, so that none runs into the next."""
    state = hashlib.blake2b(digest_size=16)
    for field in fields:
        if isinstance(field, str):
            data = field.encode(errors="surrogatepass")
        else:
            data = field if isinstance(field, bytes) else array("q", field).tobytes()
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


@lru_cache(1024)
def _file_digest(path: Path, _version: tuple[int, ...]) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise RequestError(f"Cannot read {path}, which a method names: {error.strerror}.") from error


def content_digest(path: Path) -> str:
    """Of a file, or of all the files in a folder. One is read again only once it has changed."""
    parts = []
    for file in sorted(filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])):
        status = file.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        # A second write within the clock's step would leave the times as they are.
        is_fresh = time.time_ns() - status.st_ctime_ns < _CLOCK_STEP_NS
        read = _file_digest.__wrapped__ if is_fresh else _file_digest
        parts += [str(file.relative_to(path)), read(file.resolve(), version)]
    return digest(*parts)
