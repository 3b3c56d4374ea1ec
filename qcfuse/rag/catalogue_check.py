"""Checking the catalogue's tables against one another, and repairing them from the valid rows."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

from qcfuse.rag.catalogue import LOG_PREFIX, Document, Totals, chunk_id, hash_key, to_json
from qcfuse.store.database import CorruptRow, Transaction
from qcfuse.types import Passage

_BY_TENANT = ("documents", "chunks", "numbers", "uses", "vectors")


@dataclass
class Audit:
    """What a check of the catalogue found."""

    fixes: list[tuple[str, bytes, bytes | None]] = field(default_factory=list)
    """Each fix is a table, a key and the correct value. None deletes the row."""
    missing_vectors: dict[str, list[int]] = field(default_factory=dict)
    """By tenant, the numbers of the chunks whose vectors are corrupt or missing."""
    incomplete: list[str] = field(default_factory=list)
    """The documents that have lost text, which only indexing their files again can restore."""


def audit(tables: Transaction) -> Audit:
    """Check the catalogue, and list the fixes for `repair_catalogue`. Raises if it cannot be repaired."""
    found = Audit()
    for key, value in tables.inspect("settings"):
        if value is None:
            if not key.startswith(LOG_PREFIX):  # A setting cannot be rebuilt from other rows.
                raise CorruptRow("a row of settings fails its checksum")
            found.fixes.append(("settings", key, None))
    tenants = {key: Totals(**json.loads(saved)) for key, saved in tables.scan("tenants")}
    for table in (*_BY_TENANT, "released"):
        for key, value in tables.inspect(table):
            known = key[:16] in tenants
            if value is None and not (table == "vectors" and known):  # Vectors are recomputed.
                found.fixes.append((table, key, None))
            elif table in _BY_TENANT and not known:
                raise CorruptRow("a tenant's record is missing")
    for key, totals in tenants.items():
        _audit_tenant(tables, key, totals, found)
    return found


def repair_catalogue(tables: Transaction) -> Audit:
    found = audit(tables)
    for table, key, value in found.fixes:
        if value is None:
            tables.delete(table, key)
        else:
            tables.put(table, key, value)
    return found


def _audit_tenant(tables: Transaction, tenant: bytes, totals: Totals, found: Audit) -> None:
    def valid_rows(table: str) -> Iterator[tuple[bytes, bytes]]:
        rows = tables.inspect(table, tenant)
        return ((key[len(tenant) :], value) for key, value in rows if value is not None)

    def fix(table: str, key: bytes, value: bytes | None = None) -> None:
        found.fixes.append((table, tenant + key, value))

    # A chunk is kept if its text is valid and a document uses it. The other tables are derived from that.
    ids = {key: bytes.fromhex(chunk_id(Passage(**json.loads(saved)))) for key, saved in valid_rows("chunks")}
    chunks_of: dict[str, list[int]] = defaultdict(list)
    paths, used = {}, set()
    for key, saved in valid_rows("uses"):
        if key[:8] in ids:
            use = json.loads(saved)
            chunks_of[use["document"]].append(int.from_bytes(key[:8], "big"))
            paths[use["document"]] = use["path"]
            used.add(key[:8])
        else:
            fix("uses", key)
    for key in ids.keys() - used:
        fix("chunks", key)

    documents = {d.id: d for d in (Document(**json.loads(saved)) for _, saved in valid_rows("documents"))}
    for name in documents.keys() | chunks_of.keys():
        if name not in documents or sorted(documents[name].chunks) != chunks_of[name]:
            path = documents[name].path if name in documents else paths[name]
            # An empty fingerprint makes the next `qcfuse index` read the file again.
            fix("documents", hash_key(name), to_json(asdict(Document(name, path, "", chunks_of[name]))))
            if name in documents:
                found.incomplete.append(name)

    numbers, saved_numbers = {ids[key]: key for key in used}, dict(valid_rows("numbers"))
    for key in numbers.keys() | saved_numbers.keys():
        if numbers.get(key) != saved_numbers.get(key):
            fix("numbers", key, numbers.get(key))

    for key, _ in tables.inspect("vectors", tenant):
        if key[len(tenant) :] not in used:
            fix("vectors", key[len(tenant) :])
    if missing := sorted(used - {key for key, _ in valid_rows("vectors")}):
        found.missing_vectors[totals.tenant] = [int.from_bytes(key, "big") for key in missing]

    counted = replace(totals, documents=len(documents.keys() | chunks_of.keys()), chunks=len(used))
    if counted != totals:
        fix("tenants", b"", to_json(asdict(counted)))
