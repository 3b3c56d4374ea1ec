"""The catalogue's rows. docs/store.md gives the tables."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from qcfuse.hashing import digest
from qcfuse.prompt.passages import owner_of
from qcfuse.store.db.transaction import Transaction
from qcfuse.types import Passage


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
    """One tenant's rows, within a transaction."""

    def __init__(self, tables: Transaction, name: str) -> None:
        self.tables, self.key = tables, hash_key(name)
        saved = tables.get("tenants", self.key)
        self.totals = Totals(**json.loads(saved)) if saved else Totals(name)
        # Rows of `uses`, by chunk number and document, so that `touched` can tell what really changed.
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
            # A damaged row must not keep its document from being removed.
            self._dropped.setdefault((number, name), dict(self.tables.inspect("uses", key)).get(key))
            self._written.pop((number, name), None)
            self.tables.delete("uses", key)
        self.totals.documents -= 1
        return document.chunks

    def sweep(self, numbers: Sequence[int]) -> list[Passage]:
        """Remove and return those of the chunks that no document uses."""
        removed = []
        for number in numbers:
            if not any(self.uses(number)) and (passage := self.passage(number)):
                self.tables.delete("chunks", self.key + number_key(number))
                self.tables.delete("vectors", self.key + number_key(number))
                self.tables.delete("numbers", self.key + bytes.fromhex(chunk_id(passage)))
                self.tables.put("released", self._owner(passage), self.totals.tenant.encode())
                removed.append(passage)
        self.totals.chunks -= len(removed)
        self.totals.chunks_removed += len(removed)
        return removed

    def _owner(self, passage: Passage) -> bytes:
        return bytes.fromhex(owner_of(passage, self.totals.tenant))

    def _add_chunk(self, passage: Passage, vector: bytes) -> int:
        number = self.totals.chunks_added
        self.tables.put(
            "chunks", self.key + number_key(number), to_json({"text": passage.text, "title": passage.title})
        )
        self.tables.put("vectors", self.key + number_key(number), vector)
        self.tables.put("numbers", self.key + bytes.fromhex(chunk_id(passage)), number_key(number))
        self.tables.delete("released", self._owner(passage))
        self.totals.chunks += 1
        self.totals.chunks_added += 1
        return number
