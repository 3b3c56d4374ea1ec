"""The user's text: documents, their chunks and the chunks' embeddings, by tenant.

docs/store.md gives the tables. Each method is one transaction.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from qcfuse._hashing import digest
from qcfuse.errors import RequestError
from qcfuse.store.database import Database, Transaction
from qcfuse.types import Passage, Source

_TABLES = ("settings", "tenants", "documents", "chunks", "numbers", "uses", "vectors")


@dataclass(frozen=True)
class Document:
    id: str
    """A file's absolute path, or a name that the caller chose."""
    path: str | None
    fingerprint: str
    """Changes when the chunks would."""
    chunks: list[int] = field(default_factory=list)


@dataclass
class Totals:
    """A tenant's counters. The last two only grow, and tell a retrieval index what it has missed."""

    tenant: str
    documents: int = 0
    chunks: int = 0
    chunks_added: int = 0
    chunks_removed: int = 0


def _hash(*fields: str) -> bytes:
    return bytes.fromhex(digest(*fields))


def _number(number: int) -> bytes:
    return number.to_bytes(8, "big")


def _json(value: Any) -> bytes:
    return json.dumps(value).encode()


def chunk_id(passage: Passage) -> str:
    return digest(passage.title or "", passage.text)


class _Tenant:
    """One tenant's rows, within a transaction."""

    def __init__(self, tables: Transaction, name: str) -> None:
        self.tables, self.key = tables, _hash(name)
        saved = tables.get("tenants", self.key)
        self.totals = Totals(**json.loads(saved)) if saved else Totals(name)

    def document(self, name: str) -> Document | None:
        saved = self.tables.get("documents", self.key + _hash(name))
        return Document(**json.loads(saved)) if saved else None

    def passage(self, number: int) -> Passage | None:
        saved = self.tables.get("chunks", self.key + _number(number))
        return Passage(**json.loads(saved)) if saved else None

    def number(self, passage: Passage) -> int | None:
        saved = self.tables.get("numbers", self.key + bytes.fromhex(chunk_id(passage)))
        return int.from_bytes(saved, "big") if saved else None

    def first_use(self, number: int) -> dict[str, Any] | None:
        uses = self.tables.scan("uses", self.key + _number(number))
        return next((json.loads(use) for _, use in uses), None)

    def add(self, document: Document, passages: Sequence[Passage], vectors: Mapping[str, bytes]) -> None:
        numbers: dict[int, None] = {}
        for passage in passages:
            number = self.number(passage)
            if number is None:
                number = self._add_chunk(passage, vectors[chunk_id(passage)])
            if number not in numbers:
                numbers[number] = None
                use = {"document": document.id, "path": document.path, "metadata": passage.metadata}
                self.tables.put("uses", self.key + _number(number) + _hash(document.id), _json(use))
        record = {**asdict(document), "chunks": list(numbers)}
        self.tables.put("documents", self.key + _hash(document.id), _json(record))
        self.totals.documents += 1

    def unlink(self, name: str) -> list[int]:
        """Remove a document but not its chunks, and return their numbers."""
        document = self.document(name)
        if document is None:
            return []
        self.tables.pop("documents", self.key + _hash(name))
        for number in document.chunks:
            self.tables.pop("uses", self.key + _number(number) + _hash(name))
        self.totals.documents -= 1
        return document.chunks

    def sweep(self, numbers: Sequence[int]) -> list[Passage]:
        """Remove and return those of the chunks that no document uses."""
        removed = []
        for number in numbers:
            if self.first_use(number) is None and (passage := self.passage(number)):
                self.tables.pop("chunks", self.key + _number(number))
                self.tables.pop("vectors", self.key + _number(number))
                self.tables.pop("numbers", self.key + bytes.fromhex(chunk_id(passage)))
                removed.append(passage)
        self.totals.chunks -= len(removed)
        self.totals.chunks_removed += len(removed)
        return removed

    def _add_chunk(self, passage: Passage, vector: bytes) -> int:
        number = self.totals.chunks_added
        self.tables.put(
            "chunks", self.key + _number(number), _json({"text": passage.text, "title": passage.title})
        )
        self.tables.put("vectors", self.key + _number(number), vector)
        self.tables.put("numbers", self.key + bytes.fromhex(chunk_id(passage)), _number(number))
        self.totals.chunks += 1
        self.totals.chunks_added += 1
        return number


class Catalogue:
    def __init__(self, folder: Path) -> None:
        self._database = Database.open(folder, _TABLES)

    def setting(self, name: str) -> str | None:
        saved = self._database.read(lambda tables: tables.get("settings", name.encode()))
        return saved.decode() if saved else None

    def fix_setting(self, name: str, value: str) -> str:
        """Set a setting unless it is set. Returns the value that stands."""

        def work(tables: Transaction) -> str:
            saved = tables.get("settings", name.encode()) or value.encode()
            tables.put("settings", name.encode(), saved)
            return saved.decode()

        return self.setting(name) or self._database.write(work)

    def totals(self, tenant: str) -> Totals:
        return self._database.read(lambda tables: _Tenant(tables, tenant).totals)

    def require_documents(self, tenant: str) -> None:
        if not self.totals(tenant).chunks:
            raise RequestError(
                f"The store is empty: it has no documents for tenant {tenant!r}. "
                "Add some with `qcfuse index` (in Python, `add`), or give passages."
            )

    def tenants(self) -> list[Totals]:
        return self._database.read(
            lambda tables: [Totals(**json.loads(t)) for _, t in tables.scan("tenants")]
        )

    def document(self, tenant: str, name: str) -> Document | None:
        return self._database.read(lambda tables: _Tenant(tables, tenant).document(name))

    def documents(self, tenant: str, after: str | None = None, limit: int | None = None) -> list[Document]:
        """The documents in a fixed order, from the one that follows the id `after`."""
        start = b"" if after is None else _hash(after) + b"\0"

        def work(tables: Transaction) -> list[Document]:
            rows = islice(tables.scan("documents", _hash(tenant), start), limit)
            return [Document(**json.loads(saved)) for _, saved in rows]

        return self._database.read(work)

    def source(self, tenant: str, number: int, score: float | None = None) -> Source | None:
        """A chunk and where it came from, or None if it has been removed."""

        def work(tables: Transaction) -> Source | None:
            rows = _Tenant(tables, tenant)
            passage, use = rows.passage(number), rows.first_use(number)
            if passage is None or use is None:
                return None
            metadata = {**use["metadata"], "document": use["document"]}
            return Source(passage.text, passage.title, chunk_id(passage), metadata, use["path"], score)

        return self._database.read(work)

    def known_vectors(self, tenant: str, passages: Sequence[Passage]) -> dict[str, bytes]:
        """By chunk id, the embeddings of those passages that are stored already."""

        def work(tables: Transaction) -> dict[str, bytes]:
            rows = _Tenant(tables, tenant)
            return {
                chunk_id(passage): vector
                for passage in passages
                if (number := rows.number(passage)) is not None
                and (vector := tables.get("vectors", rows.key + _number(number)))
            }

        return self._database.read(work)

    def vectors(self, tenant: str, first: int, limit: int) -> list[tuple[int, bytes]]:
        """Chunk numbers and embeddings, from number `first` on."""

        def work(tables: Transaction) -> list[tuple[int, bytes]]:
            rows = islice(tables.scan("vectors", _hash(tenant), _number(first)), limit)
            return [(int.from_bytes(key[-8:], "big"), vector) for key, vector in rows]

        return self._database.read(work)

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
            rows = _Tenant(tables, tenant)
            released = [number for name in remove for number in rows.unlink(name)]
            for document, passages in put:
                released += rows.unlink(document.id)
                rows.add(document, passages, vectors or {})
            removed = rows.sweep(released)
            tables.put("tenants", rows.key, _json(asdict(rows.totals)))
            return removed

        return self._database.write(work)
