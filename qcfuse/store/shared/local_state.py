"""The replica's side of an exchange: finding local changes (`ours`), and applying the server's (`theirs`)."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from qcfuse.store import passage_tables
from qcfuse.store.passage_index import trim_learned
from qcfuse.store.passage_tables import (
    ANY_TENANT,
    PassageRecord,
    PassageTables,
    Tombstones,
    VersionVector,
    covers_tenant,
    tenants_of,
)

_NUMBER, _TOMBSTONES, _CHECKSUM = b"shared passages", b"shared tombstones", b"shared checksum"
_POSITION, _SEAL, _REMOVALS = b"shared position", b"shared seal", b"shared removals"


class SharedLogPosition(NamedTuple):
    """The last entry of the shared log that an index has taken in."""

    position: int = 0
    seal: int = 0
    """The entry's checksum, which tells it from one that took its position after the log was lost."""


class Progress(NamedTuple):
    """How far an index has got: its last passage's number, its tombstone count and its vector's checksum."""

    number: int
    tombstones: int
    checksum: int


@dataclass
class Changes:
    """What one side is to take from the other."""

    known: dict[str, PassageRecord] = field(default_factory=dict)
    """The learned passages that are new or have been used, by passage id."""
    tenants: dict[bytes, bytes] = field(default_factory=dict)
    """The tenant key for each of those passages' scopes."""
    dropped: set[str] = field(default_factory=set)
    """The learned passages that may hold the text of a removal in `vector`."""
    tombstones: Tombstones = field(default_factory=dict)
    vector: VersionVector = field(default_factory=dict)


class Snapshot(NamedTuple):
    unshared: Changes
    progress: Progress
    learned: dict[str, PassageRecord] | None
    """All learned passages, if a full comparison is needed. `unshared` then has the whole vector."""


def is_shared(rows: PassageTables) -> bool:
    return rows.tables.get("counters", _NUMBER) is not None


def join(rows: PassageTables) -> None:
    """Mark the index as shared. The removals from before it first shared anything are not passed on."""
    if rows.tables.get("counters", _CHECKSUM) is not None:
        return
    if is_shared(rows):  # It was shared by a release without vectors, so it may have removed anything.
        passage_tables.record_shared_removal(rows, ANY_TENANT, secrets.token_bytes(8), ())
        passage_tables.add_tombstones(
            rows, dict.fromkeys(passage_tables.read_removal_log(rows, rows.counter(_REMOVALS)).passage_ids, 1)
        )
    _set_shared(rows, Progress(0, 0, 0))


def shared_log_position(rows: PassageTables) -> SharedLogPosition:
    return SharedLogPosition(rows.counter(_POSITION), rows.counter(_SEAL))


def is_all_shared(rows: PassageTables) -> bool:
    return _progress(rows) == _shared(rows)


def has_unshared_removals(rows: PassageTables) -> bool:
    return _progress(rows).checksum != _shared(rows).checksum


def snapshot(
    rows: PassageTables, used: Collection[str], their_checksum: int | None, *, is_lost: bool
) -> Snapshot:
    """Gather the changes to send. If the place in the log `is_lost`, the server may need everything."""
    join(rows)
    progress, shared = _progress(rows), _shared(rows)
    numbers = [*rows.learned_after(shared.number), *(n for id_ in used for n in rows.numbers_of(id_))]
    unshared = Changes(
        {record.passage_id: record for record in map(rows.get, numbers) if record.learned},
        tombstones=passage_tables.tombstones(rows, 0 if is_lost else shared.tombstones),
    )
    learned = None
    if is_lost or progress.checksum != their_checksum:
        learned = {record.passage_id: record for record in map(rows.get, rows.learned_after(0))}
        unshared.vector = passage_tables.version_vector(rows)
    scopes = {record.scope for record in (learned or unshared.known).values()}
    unshared.tenants = {scope: rows.tenant_of(scope) for scope in scopes}
    return Snapshot(unshared, progress, learned)


def removed_by_changes(rows: PassageTables, theirs: Changes) -> set[str]:
    """The ids of the passages that `apply_changes` would remove entirely, so that their KV can go first."""
    removed = {
        passage_id
        for passage_id, when in _new_tombstones(rows, theirs).items()
        if all(_tombstone_applies(rows, number, when) for number in rows.numbers_of(passage_id))
    }
    return theirs.dropped | (removed - theirs.known.keys())


def apply_changes(rows: PassageTables, theirs: Changes, sent: Progress, place: SharedLogPosition) -> bool:
    """Apply the server's changes. Local changes since `sent` are left for the next exchange.

    If one of those is a removal, it has not searched `theirs`, so this applies nothing and returns False.
    """
    if (before := _progress(rows)).checksum != sent.checksum:
        return False
    tenants, tombstones = tenants_of(theirs.vector), _new_tombstones(rows, theirs)
    late = map(rows.get, rows.learned_after(sent.number))
    dropped = theirs.dropped | {
        record.passage_id for record in late if covers_tenant(tenants, rows.tenant_of(record.scope))
    }
    rows.remove_passages(dropped)
    for passage_id, when in tombstones.items():
        for number in rows.numbers_of(passage_id):
            if _tombstone_applies(rows, number, when):
                rows.remove(number)
    passage_tables.log_removed(rows, {*dropped, *tombstones})
    passage_tables.add_tombstones(rows, tombstones)
    passage_tables.advance_vector(rows, theirs.vector)
    for tenant in tenants:
        passage_tables.begin_epoch(rows, tenant)
    for scope, tenant in theirs.tenants.items():
        rows.set_tenant(scope, tenant)
    for incoming in theirs.known.values():
        rows.add(incoming)
        rows.touch(
            [n for n in rows.numbers_of(incoming.passage_id) if rows.get(n).used < incoming.used],
            incoming.used,
        )
    trim_learned(rows)
    after = _progress(rows)
    _set_shared(rows, Progress(*(a if b == s else s for a, b, s in zip(after, before, sent, strict=True))))
    rows.set_counter(_POSITION, place.position)
    rows.set_counter(_SEAL, place.seal)
    return True


def _new_tombstones(rows: PassageTables, theirs: Changes) -> Tombstones:
    return {
        id_: when for id_, when in theirs.tombstones.items() if when > passage_tables.removed_at(rows, id_)
    }


def _tombstone_applies(rows: PassageTables, number: bytes, when: int) -> bool:
    """Whether a tombstone of this time removes the passage, which it does only to a precomputed one.

    The version vector decides about a learned passage, and this store's catalogue about a document's.
    """
    return (
        not rows.get(number).learned and not rows.is_document(number) and rows.precomputed_at(number) <= when
    )


def _progress(rows: PassageTables) -> Progress:
    return Progress(
        rows.last_number(), passage_tables.tombstones_end(rows), passage_tables.vector_checksum(rows)
    )


def _shared(rows: PassageTables) -> Progress:
    return Progress(*map(rows.counter, (_NUMBER, _TOMBSTONES, _CHECKSUM)))


def _set_shared(rows: PassageTables, progress: Progress) -> None:
    for name, value in zip((_NUMBER, _TOMBSTONES, _CHECKSUM), progress, strict=True):
        rows.set_counter(name, value)
