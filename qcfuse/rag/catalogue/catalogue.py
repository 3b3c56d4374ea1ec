"""The user's text: documents, their chunks and the chunks' embeddings, by tenant."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.prompt.passages import owner_of
from qcfuse.rag.catalogue.changes import Changes, Position, record, since
from qcfuse.rag.catalogue.rows import (
    Document,
    TenantRows,
    Totals,
    chunk_id,
    hash_key,
    number_key,
    to_json,
)
from qcfuse.store.db.database import Database
from qcfuse.store.db.transaction import Transaction
from qcfuse.store.folder import CATALOGUE_TABLES
from qcfuse.types import Passage, Source

Release = Callable[[Sequence[str], str | None], object]
"""Is told the KV owners of removed chunks, and their tenant if that is known."""


class Catalogue:
    """Each method but `release` is one transaction."""

    def __init__(self, folder: Path) -> None:
        self.database = Database.open(folder, CATALOGUE_TABLES)

    def setting(self, name: str) -> str | None:
        saved = self.database.read(lambda tables: tables.get("settings", name.encode()))
        return saved.decode() if saved else None

    def fix_setting(self, name: str, value: str) -> str:
        """Set a setting unless it is set. Returns the value that stands."""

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
        """A chunk as it stands in the first document whose metadata is accepted, if there is one."""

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

    def changes(self, tenant: str, seen: Position) -> Changes | None:
        """What has happened after `seen`, a page at a time. None means: start again from nothing."""
        return self.database.read(lambda tables: since(TenantRows(tables, tenant), seen))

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

    def release(self, forget: Release) -> None:
        """Have the KV of removed chunks forgotten. They stay listed until it is, so a kill only delays it."""

        def clear(tables: Transaction) -> None:
            for key in released:
                tables.delete("released", key)

        if released := self.database.read(lambda tables: dict(tables.scan("released"))):
            for tenant in set(released.values()):
                forget([key.hex() for key in released if released[key] == tenant], tenant.decode() or None)
            self.database.write(clear)

    def owners(self) -> set[str]:
        """The KV owners of every tenant's chunks."""

        def work(tables: Transaction) -> set[str]:
            return {
                owner_of(Passage(**json.loads(chunk)), json.loads(totals)["tenant"])
                for key, totals in tables.scan("tenants")
                for _, chunk in tables.scan("chunks", key)
            }

        return self.database.read(work)
