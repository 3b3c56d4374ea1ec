"""Content hashes of values, of files and of blocks of tokens."""

import hashlib
import time
from array import array
from bisect import bisect
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from qcfuse.errors import RequestError

_CLOCK_STEP_NS = 2 * 10**9
BLOCK_TOKENS = 16

Roles = tuple[tuple[int, str], ...]
"""Pairs of a position and the kind of the tokens from there on, in ascending order."""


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
    """Hash a file, or all the files in a folder. A file is read again only once it has changed."""
    parts = []
    for file in sorted(filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])):
        status = file.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        # A second write within the clock's step would leave the times as they are.
        is_fresh = time.time_ns() - status.st_ctime_ns < _CLOCK_STEP_NS
        read = _file_digest.__wrapped__ if is_fresh else _file_digest
        parts += [str(file.relative_to(path)), read(file.resolve(), version)]
    return digest(*parts)


def block_names(namespace: str, tokens: Sequence[int]) -> list[str]:
    """Name each block of tokens by a hash of all the tokens up to its end. The last may be short."""
    names = [namespace]
    for start in range(0, len(tokens), BLOCK_TOKENS):
        names.append(digest(names[-1], tokens[start : start + BLOCK_TOKENS]))
    return names[1:]


def block_kinds(roles: Roles, count: int) -> list[str]:
    """The kind of each of `count` blocks, which is that of its first token."""
    starts, kinds = [start for start, _ in roles], ["unknown", *(kind for _, kind in roles)]
    return [kinds[bisect(starts, index * BLOCK_TOKENS)] for index in range(count)]
