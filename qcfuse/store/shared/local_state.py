"""The index's side of sharing: what has changed here since the last exchange, and taking in the others'."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from qcfuse.store import passage_tables
from qcfuse.store.passage_index import trim
from qcfuse.store.passage_tables import (
    ANY_TENANT,
    PassageRecord,
    PassageTables,
    Tombstones,
    Vector,
    concerns,
    tenants_of,
)

_NUMBER, _TOMBSTONES, _CHECKSUM = b"shared passages", b"shared tombstones", b"shared checksum"
_POSITION, _SEAL, _REMOVALS = b"shared position", b"shared seal", b"shared removals"


class Place(NamedTuple):
    """The last entry of the shared log that an index has taken in."""

    position: int = 0
    seal: int = 0
    """Tells it from another entry that took its position after the log was lost."""


class Progress(NamedTuple):
    number: int
    """Of the last passage."""
    tombstones: int
    checksum: int
    """Of the version vector."""


@dataclass
class Changes:
    """What one side is to take from the other."""

    known: dict[str, PassageRecord] = field(default_factory=dict)
    """By their owners: learned passages that are new, or have been used."""
    tenants: dict[bytes, bytes] = field(default_factory=dict)
    """By those passages' scopes."""
    dropped: set[str] = field(default_factory=set)
    """Learned passages that are not clear of the `vector`."""
    tombstones: Tombstones = field(default_factory=dict)
    vector: Vector = field(default_factory=dict)


class Snapshot(NamedTuple):
    unshared: Changes
    progress: Progress
    learned: dict[str, PassageRecord] | None
    """All of them, where a list of changes will not do. `unshared` then has the whole vector."""


def is_shared(rows: PassageTables) -> bool:
    return rows.tables.get("counters", _NUMBER) is not None


def join(rows: PassageTables) -> None:
    """What a store removed before it first shared anything is its own affair."""
    if rows.tables.get("counters", _CHECKSUM) is not None:
        return
    if is_shared(rows):  # It shared before stores had a vector, so it may have forgotten anything.
        passage_tables.record_shared_removal(rows, ANY_TENANT, secrets.token_bytes(8), ())
        passage_tables.add_tombstones(
            rows, dict.fromkeys(passage_tables.since(rows, rows.counter(_REMOVALS)).passage_ids, 1)
        )
    _set_shared(rows, Progress(0, 0, 0))


def place_of(rows: PassageTables) -> Place:
    return Place(rows.counter(_POSITION), rows.counter(_SEAL))


def is_all_shared(rows: PassageTables) -> bool:
    return _progress(rows) == _shared(rows)


def has_unshared_removals(rows: PassageTables) -> bool:
    return _progress(rows).checksum != _shared(rows).checksum


def snapshot(
    rows: PassageTables, used: Collection[str], their_checksum: int | None, *, is_lost: bool
) -> Snapshot:
    """If its place in the log `is_lost`, so may be all that it has shared."""
    join(rows)
    progress, shared = _progress(rows), _shared(rows)
    numbers = [
        *rows.learned_after(shared.number),
        *(n for passage_id in used for n in rows.numbers_of(passage_id)),
    ]
    unshared = Changes(
        {known.passage_id: known for known in map(rows.get, numbers) if known.learned},
        tombstones=passage_tables.tombstones(rows, 0 if is_lost else shared.tombstones),
    )
    learned = None
    if is_lost or progress.checksum != their_checksum:
        learned = {known.passage_id: known for known in map(rows.get, rows.learned_after(0))}
        unshared.vector = passage_tables.vector(rows)
    scopes = {known.scope for known in (learned or unshared.known).values()}
    unshared.tenants = {scope: rows.tenant_of(scope) for scope in scopes}
    return Snapshot(unshared, progress, learned)


def doomed(rows: PassageTables, theirs: Changes) -> set[str]:
    """The owners of which taking these in would leave nothing."""
    buried = {
        passage_id
        for passage_id, at in _new_tombstones(rows, theirs).items()
        if all(_is_buried(rows, number, at) for number in rows.numbers_of(passage_id))
    }
    return theirs.dropped | (buried - theirs.known.keys())


def take_in(rows: PassageTables, theirs: Changes, sent: Progress, place: Place) -> bool:
    """False, and nothing is taken, if text has been forgotten here since `sent`: that could not look into it.

    What else another thread or process has changed since then is left for the next exchange.
    """
    if (before := _progress(rows)).checksum != sent.checksum:
        return False
    tenants, tombstones = tenants_of(theirs.vector), _new_tombstones(rows, theirs)
    late = map(rows.get, rows.learned_after(sent.number))
    dropped = theirs.dropped | {
        own.passage_id for own in late if concerns(tenants, rows.tenant_of(own.scope))
    }
    rows.remove_passages(dropped)
    for passage_id, at in tombstones.items():
        for number in rows.numbers_of(passage_id):
            if _is_buried(rows, number, at):
                rows.remove(number)
    passage_tables.log_removed(rows, {*dropped, *tombstones})
    passage_tables.add_tombstones(rows, tombstones)
    passage_tables.advance(rows, theirs.vector)
    for tenant in tenants:
        passage_tables.begin_epoch(rows, tenant)
    for scope, tenant in theirs.tenants.items():
        rows.set_tenant(scope, tenant)
    for known in theirs.known.values():
        rows.add(known)
        rows.touch(
            [n for n in rows.numbers_of(known.passage_id) if rows.get(n).used < known.used], known.used
        )
    trim(rows)
    after = _progress(rows)
    _set_shared(rows, Progress(*(a if b == s else s for a, b, s in zip(after, before, sent, strict=True))))
    rows.set_counter(_POSITION, place.position)
    rows.set_counter(_SEAL, place.seal)
    return True


def _new_tombstones(rows: PassageTables, theirs: Changes) -> Tombstones:
    return {
        passage_id: at
        for passage_id, at in theirs.tombstones.items()
        if at > passage_tables.removed_at(rows, passage_id)
    }


def _is_buried(rows: PassageTables, number: bytes, at: int) -> bool:
    """The vector decides about a learned passage, and this store's catalogue about a document's."""
    return not rows.get(number).learned and not rows.is_document(number) and rows.precomputed_at(number) <= at


def _progress(rows: PassageTables) -> Progress:
    return Progress(rows.last_number(), passage_tables.tombstones_end(rows), passage_tables.checksum(rows))


def _shared(rows: PassageTables) -> Progress:
    return Progress(*map(rows.counter, (_NUMBER, _TOMBSTONES, _CHECKSUM)))


def _set_shared(rows: PassageTables, progress: Progress) -> None:
    for name, value in zip((_NUMBER, _TOMBSTONES, _CHECKSUM), progress, strict=True):
        rows.set_counter(name, value)
