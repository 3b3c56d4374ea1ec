"""The catalogue: each tenant's documents, chunks and embeddings on disk. docs/reference.md lists the tables.

A chunk has a number that is never reused, and a "use" for each document that contains it. Search indexes in
any process catch up through a change log: new chunks are found by their rising numbers, and the log lists the
chunks that were removed or whose metadata changed. The log is kept in the `settings` table.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from qcfuse.errors import RequestError
from qcfuse.prompt.messages import passage_id_of
from qcfuse.store.database import CorruptRow, Database, Transaction
from qcfuse.store.folder import CATALOGUE_TABLES
from qcfuse.types import Passage, Source
from qcfuse.utils.hashing import digest

LOG_PREFIX = b"changes"
_LOG_LENGTH = 1000
_PAGE = 2048

ReleaseCallback = Callable[[Sequence[str], str | None], object]
"""A callback that removes KV. It gets the passage ids of removed chunks, and their tenant if known."""


@dataclass(frozen=True)
class Document:
    """The stored record of a document, with the numbers of its chunks."""

    id: str
    """A file's absolute path, or a name that the caller chose."""
    path: str | None
    fingerprint: str
    """A hash that changes whenever the document would give different chunks."""
    chunks: list[int] = field(default_factory=list)


@dataclass
class Totals:
    """A tenant's counters. The last two only grow."""

    tenant: str
    documents: int = 0
    chunks: int = 0
    chunks_added: int = 0
    chunks_removed: int = 0


def hash_key(*fields: str) -> bytes:
    return bytes.fromhex(digest(*fields))


def number_key(number: int) -> bytes:
    return number.to_bytes(8, "big")


def to_json(value: Any) -> bytes:
    return json.dumps(value).encode()


def chunk_id(passage: Passage) -> str:
    return digest(passage.title or "", passage.text)


class TenantRows:
    """Reads and writes one tenant's rows within a transaction."""

    def __init__(self, tables: Transaction, name: str) -> None:
        self.tables, self.key = tables, hash_key(name)
        saved = tables.get("tenants", self.key)
        self.totals = Totals(**json.loads(saved)) if saved else Totals(name)
        # The `uses` rows deleted and written, by chunk number and document. `touched` compares the two.
        self._dropped: dict[tuple[int, str], bytes | None] = {}
        self._written: dict[tuple[int, str], bytes] = {}

    def document(self, name: str) -> Document | None:
        saved = self.tables.get("documents", self.key + hash_key(name))
        return Document(**json.loads(saved)) if saved else None

    def passage(self, number: int) -> Passage | None:
        saved = self.tables.get("chunks", self.key + number_key(number))
        return Passage(**json.loads(saved)) if saved else None

    def number(self, passage: Passage) -> int | None:
        saved = self.tables.get("numbers", self.key + bytes.fromhex(chunk_id(passage)))
        return int.from_bytes(saved, "big") if saved else None

    def uses(self, number: int) -> Iterator[tuple[dict[str, Any], str | None]]:
        """A chunk's metadata and path in each document that holds it."""
        for _, saved in self.tables.scan("uses", self.key + number_key(number)):
            use = json.loads(saved)
            yield {**use["metadata"], "document": use["document"]}, use["path"]

    def touched(self) -> set[int]:
        """The chunks that have gained, lost or changed a use in this transaction."""
        return {number for (number, _), _ in self._dropped.items() ^ self._written.items()}

    def add(self, document: Document, passages: Sequence[Passage], vectors: Mapping[str, bytes]) -> None:
        numbers: dict[int, None] = {}
        for passage in passages:
            number = self.number(passage)
            if number is None:
                number = self._add_chunk(passage, vectors[chunk_id(passage)])
            if number not in numbers:
                numbers[number] = None
                use = {"document": document.id, "path": document.path, "metadata": passage.metadata}
                saved = self._written[number, document.id] = to_json(use)
                self.tables.put("uses", self.key + number_key(number) + hash_key(document.id), saved)
        record = {**asdict(document), "chunks": list(numbers)}
        self.tables.put("documents", self.key + hash_key(document.id), to_json(record))
        self.totals.documents += 1

    def unlink(self, name: str) -> list[int]:
        """Remove a document but not its chunks, and return their numbers."""
        document = self.document(name)
        if document is None:
            return []
        self.tables.delete("documents", self.key + hash_key(name))
        for number in document.chunks:
            key = self.key + number_key(number) + hash_key(name)
            # `inspect` tolerates a corrupt row, which must not block its document's removal.
            self._dropped.setdefault((number, name), dict(self.tables.inspect("uses", key)).get(key))
            self._written.pop((number, name), None)
            self.tables.delete("uses", key)
        self.totals.documents -= 1
        return document.chunks

    def sweep(self, numbers: Sequence[int]) -> list[Passage]:
        """Remove and return those of the chunks that no document uses. Their KV is listed for removal."""
        removed = []
        for number in numbers:
            if not any(self.uses(number)) and (passage := self.passage(number)):
                self.tables.delete("chunks", self.key + number_key(number))
                self.tables.delete("vectors", self.key + number_key(number))
                self.tables.delete("numbers", self.key + bytes.fromhex(chunk_id(passage)))
                self.tables.put("released", self._passage_key(passage), self.totals.tenant.encode())
                removed.append(passage)
        self.totals.chunks -= len(removed)
        self.totals.chunks_removed += len(removed)
        return removed

    def _passage_key(self, passage: Passage) -> bytes:
        return bytes.fromhex(passage_id_of(passage, self.totals.tenant))

    def _add_chunk(self, passage: Passage, vector: bytes) -> int:
        number = self.totals.chunks_added
        self.tables.put(
            "chunks", self.key + number_key(number), to_json({"text": passage.text, "title": passage.title})
        )
        self.tables.put("vectors", self.key + number_key(number), vector)
        self.tables.put("numbers", self.key + bytes.fromhex(chunk_id(passage)), number_key(number))
        self.tables.delete("released", self._passage_key(passage))
        self.totals.chunks += 1
        self.totals.chunks_added += 1
        return number


class IndexPosition(NamedTuple):
    """How far a search index has caught up: the log entries it has read, and the next new chunk."""

    logged: int = 0
    next_number: int = 0


class IndexedChunk(NamedTuple):
    """A chunk as the search indexes need it."""

    number: int
    passage: Passage
    vector: bytes
    metadata: list[dict[str, Any]]
    """One entry for each document that contains the chunk."""


@dataclass(frozen=True)
class Changes:
    """One page of the changes that a search index has to apply."""

    stale: list[int]
    """The numbers of the chunks to drop. Those that still exist come again in `chunks`."""
    chunks: list[IndexedChunk]
    position: IndexPosition
    total: int | None
    """How many chunks the index should now have, or None if more pages follow."""


def _log_key(rows: TenantRows, entry: int | None = None) -> bytes:
    return LOG_PREFIX + rows.key + (b"" if entry is None else number_key(entry))


def _entries_logged(rows: TenantRows) -> int:
    return int.from_bytes(rows.tables.get("settings", _log_key(rows)) or b"", "big")


def record(rows: TenantRows, numbers: Collection[int]) -> None:
    """Append the numbers of removed or changed chunks to the change log."""
    if numbers:
        entry = _entries_logged(rows)
        rows.tables.put("settings", _log_key(rows, entry), json.dumps(sorted(numbers)).encode())
        rows.tables.put("settings", _log_key(rows), number_key(entry + 1))
        if entry >= _LOG_LENGTH:
            rows.tables.delete("settings", _log_key(rows, entry - _LOG_LENGTH))


def changes_since(rows: TenantRows, seen: IndexPosition) -> Changes | None:
    """The next page of changes after `seen`, or None if the log does not reach back that far."""
    logged = _entries_logged(rows)
    missed = range(seen.logged, logged) if seen.next_number else ()
    entries = [rows.tables.get("settings", _log_key(rows, entry)) for entry in missed]
    if logged < seen.logged or not all(entries):
        return None
    stale = sorted({n for entry in filter(None, entries) for n in json.loads(entry) if n < seen.next_number})
    later = islice(rows.tables.scan("chunks", rows.key, number_key(seen.next_number)), _PAGE)
    new = [int.from_bytes(key[-8:], "big") for key, _ in later]
    chunks = [chunk for number in stale + new if (chunk := _indexed_chunk(rows, number))]
    position = IndexPosition(logged, new[-1] + 1 if new else seen.next_number)
    return Changes(stale, chunks, position, rows.totals.chunks if len(new) < _PAGE else None)


def _indexed_chunk(rows: TenantRows, number: int) -> IndexedChunk | None:
    if (passage := rows.passage(number)) is None:
        return None
    if not (vector := rows.tables.get("vectors", rows.key + number_key(number))):
        raise CorruptRow("a chunk has no vector")
    return IndexedChunk(number, passage, vector, [metadata for metadata, _ in rows.uses(number)])


class Catalogue:
    """The database of documents and chunks. Each method except `release` is one transaction."""

    def __init__(self, folder: Path) -> None:
        self.database = Database.open(folder, CATALOGUE_TABLES)

    def setting(self, name: str) -> str | None:
        saved = self.database.read(lambda tables: tables.get("settings", name.encode()))
        return saved.decode() if saved else None

    def set_setting_once(self, name: str, value: str) -> str:
        """Set a setting unless it already has a value, and return the stored value."""

        def work(tables: Transaction) -> str:
            saved = tables.get("settings", name.encode()) or value.encode()
            tables.put("settings", name.encode(), saved)
            return saved.decode()

        return self.setting(name) or self.database.write(work)

    def totals(self, tenant: str) -> Totals:
        return self.database.read(lambda tables: TenantRows(tables, tenant).totals)

    def added(self, tenant: str) -> int:
        """The number that the tenant's next chunk will get."""
        return self.totals(tenant).chunks_added

    def require_documents(self, tenant: str) -> None:
        if not self.totals(tenant).chunks:
            raise RequestError(
                f"The store is empty: it has no documents for tenant {tenant!r}. "
                "Add some with `qcfuse index` (in Python, `add`), or give passages."
            )

    def tenants(self) -> list[Totals]:
        return self.database.read(lambda tables: [Totals(**json.loads(t)) for _, t in tables.scan("tenants")])

    def document(self, tenant: str, name: str) -> Document | None:
        return self.database.read(lambda tables: TenantRows(tables, tenant).document(name))

    def documents(self, tenant: str, after: str | None = None, limit: int | None = None) -> list[Document]:
        """The documents in a fixed order, from the one that follows the id `after`."""
        start = b"" if after is None else hash_key(after) + b"\0"

        def work(tables: Transaction) -> list[Document]:
            rows = islice(tables.scan("documents", hash_key(tenant), start), limit)
            return [Document(**json.loads(saved)) for _, saved in rows]

        return self.database.read(work)

    def source(
        self,
        tenant: str,
        number: int,
        score: float | None = None,
        accept: Callable[[dict[str, Any]], bool] = bool,
    ) -> Source | None:
        """A chunk with the metadata and path of its first document that passes `accept`, or None."""

        def work(tables: Transaction) -> Source | None:
            rows = TenantRows(tables, tenant)
            if passage := rows.passage(number):
                for metadata, path in rows.uses(number):
                    if accept(metadata):
                        return Source(passage.text, passage.title, chunk_id(passage), metadata, path, score)
            return None

        return self.database.read(work)

    def known_vectors(self, tenant: str, passages: Sequence[Passage]) -> dict[str, bytes]:
        """By chunk id, the embeddings of those passages that are stored already."""

        def work(tables: Transaction) -> dict[str, bytes]:
            rows = TenantRows(tables, tenant)
            return {
                chunk_id(passage): vector
                for passage in passages
                if (number := rows.number(passage)) is not None
                and (vector := tables.get("vectors", rows.key + number_key(number)))
            }

        return self.database.read(work)

    def changes(self, tenant: str, seen: IndexPosition) -> Changes | None:
        """The next page of changes after `seen`. None means that the index must be rebuilt."""
        return self.database.read(lambda tables: changes_since(TenantRows(tables, tenant), seen))

    def update(
        self,
        tenant: str,
        *,
        put: Sequence[tuple[Document, Sequence[Passage]]] = (),
        vectors: Mapping[str, bytes] | None = None,
        remove: Sequence[str] = (),
    ) -> list[Passage]:
        """Add, replace and remove documents. Returns the chunks that thereby left the catalogue."""

        def work(tables: Transaction) -> list[Passage]:
            rows = TenantRows(tables, tenant)
            first_new = rows.totals.chunks_added
            released = [number for name in remove for number in rows.unlink(name)]
            for document, passages in put:
                released += rows.unlink(document.id)
                rows.add(document, passages, vectors or {})
            removed = rows.sweep(released)
            record(rows, [number for number in rows.touched() if number < first_new])
            tables.put("tenants", rows.key, to_json(asdict(rows.totals)))
            return removed

        return self.database.write(work)

    def replace_vectors(self, tenant: str, vectors: Mapping[int, bytes]) -> None:
        def work(tables: Transaction) -> None:
            rows = TenantRows(tables, tenant)
            for number, vector in vectors.items():
                if rows.passage(number):
                    tables.put("vectors", rows.key + number_key(number), vector)

        self.database.write(work)

    def release(self, forget: ReleaseCallback) -> None:
        """Call `forget` for removed chunks. They stay listed until it returns, to survive a crash."""

        def clear(tables: Transaction) -> None:
            for key in released:
                tables.delete("released", key)

        if released := self.database.read(lambda tables: dict(tables.scan("released"))):
            for tenant in set(released.values()):
                forget([key.hex() for key in released if released[key] == tenant], tenant.decode() or None)
            self.database.write(clear)

    def passage_ids(self) -> set[str]:
        """The passage ids of every tenant's chunks."""

        def work(tables: Transaction) -> set[str]:
            return {
                passage_id_of(Passage(**json.loads(chunk)), json.loads(totals)["tenant"])
                for key, totals in tables.scan("tenants")
                for _, chunk in tables.scan("chunks", key)
            }

        return self.database.read(work)
