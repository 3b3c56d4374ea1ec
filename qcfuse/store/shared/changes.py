"""The index's side of sharing: what has changed here since the last exchange, and taking in the others'."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from qcfuse.store.passages import forgettings, removals
from qcfuse.store.passages.forgettings import Tombstones, Vector, concerns, tenants_of
from qcfuse.store.passages.index import trim
from qcfuse.store.passages.rows import ANY_TENANT, Known, Rows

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

    known: dict[str, Known] = field(default_factory=dict)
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
    learned: dict[str, Known] | None
    """All of them, where a list of changes will not do. `unshared` then has the whole vector."""


def is_shared(rows: Rows) -> bool:
    return rows.tables.get("counters", _NUMBER) is not None


def join(rows: Rows) -> None:
    """What a store removed before it first shared anything is its own affair."""
    if rows.tables.get("counters", _CHECKSUM) is not None:
        return
    if is_shared(rows):  # It shared before stores had a vector, so it may have forgotten anything.
        forgettings.record(rows, ANY_TENANT, secrets.token_bytes(8), ())
        forgettings.add_tombstones(
            rows, dict.fromkeys(removals.since(rows, rows.counter(_REMOVALS)).owners, 1)
        )
    _set_shared(rows, Progress(0, 0, 0))


def place_of(rows: Rows) -> Place:
    return Place(rows.counter(_POSITION), rows.counter(_SEAL))


def is_all_shared(rows: Rows) -> bool:
    return _progress(rows) == _shared(rows)


def has_unshared_removals(rows: Rows) -> bool:
    return _progress(rows).checksum != _shared(rows).checksum


def snapshot(rows: Rows, used: Collection[str], their_checksum: int | None, *, is_lost: bool) -> Snapshot:
    """If its place in the log `is_lost`, so may be all that it has shared."""
    join(rows)
    progress, shared = _progress(rows), _shared(rows)
    numbers = [*rows.learned_after(shared.number), *(n for owner in used for n in rows.owned_by(owner))]
    unshared = Changes(
        {known.owner: known for known in map(rows.get, numbers) if known.learned},
        tombstones=forgettings.tombstones(rows, 0 if is_lost else shared.tombstones),
    )
    learned = None
    if is_lost or progress.checksum != their_checksum:
        learned = {known.owner: known for known in map(rows.get, rows.learned_after(0))}
        unshared.vector = forgettings.vector(rows)
    scopes = {known.scope for known in (learned or unshared.known).values()}
    unshared.tenants = {scope: rows.tenant_of(scope) for scope in scopes}
    return Snapshot(unshared, progress, learned)


def doomed(rows: Rows, theirs: Changes) -> set[str]:
    """The owners of which taking these in would leave nothing."""
    buried = {
        owner
        for owner, at in _new_tombstones(rows, theirs).items()
        if all(_is_buried(rows, number, at) for number in rows.owned_by(owner))
    }
    return theirs.dropped | (buried - theirs.known.keys())


def take_in(rows: Rows, theirs: Changes, sent: Progress, place: Place) -> bool:
    """False, and nothing is taken, if text has been forgotten here since `sent`: that could not look into it.

    What else another thread or process has changed since then is left for the next exchange.
    """
    if (before := _progress(rows)).checksum != sent.checksum:
        return False
    tenants, tombstones = tenants_of(theirs.vector), _new_tombstones(rows, theirs)
    late = map(rows.get, rows.learned_after(sent.number))
    dropped = theirs.dropped | {own.owner for own in late if concerns(tenants, rows.tenant_of(own.scope))}
    rows.remove_owners(dropped)
    for owner, at in tombstones.items():
        for number in rows.owned_by(owner):
            if _is_buried(rows, number, at):
                rows.remove(number)
    removals.record(rows, {*dropped, *tombstones})
    forgettings.add_tombstones(rows, tombstones)
    forgettings.advance(rows, theirs.vector)
    for tenant in tenants:
        forgettings.begin_era(rows, tenant)
    for scope, tenant in theirs.tenants.items():
        rows.set_tenant(scope, tenant)
    for known in theirs.known.values():
        rows.add(known)
        rows.touch([n for n in rows.owned_by(known.owner) if rows.get(n).used < known.used], known.used)
    trim(rows)
    after = _progress(rows)
    _set_shared(rows, Progress(*(a if b == s else s for a, b, s in zip(after, before, sent, strict=True))))
    rows.set_counter(_POSITION, place.position)
    rows.set_counter(_SEAL, place.seal)
    return True


def _new_tombstones(rows: Rows, theirs: Changes) -> Tombstones:
    return {owner: at for owner, at in theirs.tombstones.items() if at > forgettings.removed_at(rows, owner)}


def _is_buried(rows: Rows, number: bytes, at: int) -> bool:
    """The vector decides about a learned passage, and this store's catalogue about a document's."""
    return not rows.get(number).learned and not rows.is_document(number) and rows.precomputed_at(number) <= at


def _progress(rows: Rows) -> Progress:
    return Progress(rows.last_number(), forgettings.tombstones_end(rows), forgettings.checksum(rows))


def _shared(rows: Rows) -> Progress:
    return Progress(*map(rows.counter, (_NUMBER, _TOMBSTONES, _CHECKSUM)))


def _set_shared(rows: Rows, progress: Progress) -> None:
    for name, value in zip((_NUMBER, _TOMBSTONES, _CHECKSUM), progress, strict=True):
        rows.set_counter(name, value)
