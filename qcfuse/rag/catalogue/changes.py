"""What a retrieval index has missed, whichever process made the change.

New chunks need no record, since their numbers only grow. The numbers of the chunks that were removed,
or whose metadata changed, go in a short log. It is kept in `settings`, so that it needs no new format.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from qcfuse.rag.catalogue.rows import TenantRows, number_key
from qcfuse.store.db.transaction import DamagedRow
from qcfuse.types import Passage

LOG_PREFIX = b"changes"

_LOG_LENGTH = 1000
_PAGE = 2048


class Position(NamedTuple):
    """How much of a tenant's history a reader has seen."""

    logged: int = 0
    next_number: int = 0


class IndexedChunk(NamedTuple):
    number: int
    passage: Passage
    vector: bytes
    metadata: list[dict[str, Any]]
    """From each document that holds it."""


@dataclass(frozen=True)
class Changes:
    stale: list[int]
    """Chunks to drop. Those that still exist are among `chunks`."""
    chunks: list[IndexedChunk]
    position: Position
    total: int | None
    """How many chunks the reader should now have, or None if there are more to fetch."""


def _log_key(rows: TenantRows, entry: int | None = None) -> bytes:
    return LOG_PREFIX + rows.key + (b"" if entry is None else number_key(entry))


def _logged(rows: TenantRows) -> int:
    return int.from_bytes(rows.tables.get("settings", _log_key(rows)) or b"", "big")


def record(rows: TenantRows, numbers: Collection[int]) -> None:
    if numbers:
        entry = _logged(rows)
        rows.tables.put("settings", _log_key(rows, entry), json.dumps(sorted(numbers)).encode())
        rows.tables.put("settings", _log_key(rows), number_key(entry + 1))
        if entry >= _LOG_LENGTH:
            rows.tables.delete("settings", _log_key(rows, entry - _LOG_LENGTH))


def since(rows: TenantRows, seen: Position) -> Changes | None:
    """None if the log does not reach back that far."""
    logged = _logged(rows)
    missed = range(seen.logged, logged) if seen.next_number else ()
    entries = [rows.tables.get("settings", _log_key(rows, entry)) for entry in missed]
    if logged < seen.logged or not all(entries):
        return None
    stale = sorted({n for entry in filter(None, entries) for n in json.loads(entry) if n < seen.next_number})
    later = islice(rows.tables.scan("chunks", rows.key, number_key(seen.next_number)), _PAGE)
    new = [int.from_bytes(key[-8:], "big") for key, _ in later]
    chunks = [chunk for number in stale + new if (chunk := _chunk(rows, number))]
    position = Position(logged, new[-1] + 1 if new else seen.next_number)
    return Changes(stale, chunks, position, rows.totals.chunks if len(new) < _PAGE else None)


def _chunk(rows: TenantRows, number: int) -> IndexedChunk | None:
    if (passage := rows.passage(number)) is None:
        return None
    if not (vector := rows.tables.get("vectors", rows.key + number_key(number))):
        raise DamagedRow("a chunk has no vector")
    return IndexedChunk(number, passage, vector, [metadata for metadata, _ in rows.uses(number)])
