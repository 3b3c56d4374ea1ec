"""The index's side of sharing: what has changed here since the last exchange, and taking in the others'."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from qcfuse.store.passages import removals
from qcfuse.store.passages.rows import FORGETTINGS, Known, Rows

_SHARED = b"shared "
"""Before the name of a counter, it names how far that has been shared."""
_NUMBER, _REMOVALS, _POSITION, _SEAL = b"passages", b"removals", b"position", b"seal"


class Place(NamedTuple):
    """The last entry of the shared log that an index has taken in."""

    position: int = 0
    seal: int = 0
    """Tells it from another entry that took its position after the log was lost."""


@dataclass
class Changes:
    known: dict[str, Known] = field(default_factory=dict)
    """By their owners: learned passages that are new, or have been used."""
    removed: set[str] = field(default_factory=set)
    forgettings: set[bytes] = field(default_factory=set)
    """The counters of the tenants that have removed text."""

    def __bool__(self) -> bool:
        return bool(self.known or self.removed or self.forgettings)


class Unshared(NamedTuple):
    changes: Changes
    new: set[str]
    """Those of its passages that no other replica has seen, and so none could remove."""
    counters: dict[bytes, int]
    """As they stood."""


def _counters(rows: Rows) -> dict[bytes, int]:
    names = [_NUMBER, *(name for name, _ in rows.tables.scan("counters", FORGETTINGS))]
    return {name: rows.counter(name) for name in names} | {_REMOVALS: removals.since(rows, None).end}


def join(rows: Rows) -> None:
    """What a store removed before it first shared anything is its own affair."""
    if rows.tables.get("counters", _SHARED + _NUMBER) is None:
        for name, value in (_counters(rows) | {_NUMBER: 0}).items():
            rows.set_counter(_SHARED + name, value)


def place_of(rows: Rows) -> Place:
    return Place(rows.counter(_SHARED + _POSITION), rows.counter(_SHARED + _SEAL))


def is_all_shared(rows: Rows) -> bool:
    return all(rows.counter(_SHARED + name) == value for name, value in _counters(rows).items())


def unshared(rows: Rows, used: Collection[str], *, everything: bool) -> Unshared:
    """With `everything`, also what has been shared before."""
    counters, first = _counters(rows), (rows.counter(_SHARED + _NUMBER) + 1).to_bytes(8, "big")
    new = [rows.get(number) for number, _ in rows.tables.scan("learned", start=first)]
    old = rows.uses() if everything else [number for owner in used for number in rows.owned_by(owner)]
    changes = Changes(
        {known.owner: known for known in (*map(rows.get, old), *new) if known.learned},
        set(removals.since(rows, 0 if everything else rows.counter(_SHARED + _REMOVALS)).owners),
        {
            name
            for name, count in counters.items()
            if name.startswith(FORGETTINGS) and count != rows.counter(_SHARED + name)
        },
    )
    return Unshared(changes, {known.owner for known in new}, counters)


def take_in(rows: Rows, theirs: Changes, sent: Unshared, place: Place) -> None:
    """What another thread or process has changed since `sent` is left for the next exchange."""
    changed = {name for name, value in _counters(rows).items() if value != sent.counters.get(name)}
    unchecked = set[str]()
    if any(name.startswith(FORGETTINGS) for name in changed):  # That removal could not look into them.
        unchecked = {owner for owner in theirs.known if not rows.owned_by(owner)}
    if theirs.forgettings:
        unchecked |= unshared(rows, (), everything=False).new - sent.new
    rows.remove_owners(theirs.removed)
    removals.record(rows, theirs.removed)
    for known in theirs.known.values():
        rows.add(known)
        rows.touch([n for n in rows.owned_by(known.owner) if rows.get(n).used < known.used], known.used)
    for name in theirs.forgettings:
        rows.counter(name, 1)
    for name, value in _counters(rows).items():
        rows.set_counter(_SHARED + name, sent.counters.get(name, 0) if name in changed else value)
    rows.remove_owners(unchecked)
    removals.record(rows, unchecked)
    rows.set_counter(_SHARED + _POSITION, place.position)
    rows.set_counter(_SHARED + _SEAL, place.seal)
