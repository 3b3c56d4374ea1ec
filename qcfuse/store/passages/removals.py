"""A log of the removed passages, for the processes and workers that hold their KV. It has no text."""

import secrets
from collections.abc import Collection
from typing import NamedTuple

from qcfuse.store.passages.rows import Rows

MOST_LOGGED = 100_000

_ENTRY, _END, _NAME = b"removed owner", b"removed owners", b"name of the log"


class Removed(NamedTuple):
    """What the log holds after some position."""

    log: str = ""
    """Tells it from the logs of other stores. Empty until something is removed."""
    end: int = 0
    owners: Collection[str] = ()
    """Without those that have been added again."""
    complete: bool = True
    """False if the log no longer reaches back that far."""


def _key(position: int) -> bytes:
    return _ENTRY + position.to_bytes(8, "big")


def record(rows: Rows, owners: Collection[str]) -> None:
    if owners and not rows.counter(_NAME):
        rows.set_counter(_NAME, secrets.randbits(64))
    for position, owner in enumerate(owners, rows.counter(_END, len(owners)) - len(owners)):
        rows.tables.put("counters", _key(position), bytes.fromhex(owner))
        if position >= MOST_LOGGED:
            rows.tables.delete("counters", _key(position - MOST_LOGGED))


def since(rows: Rows, position: int | None) -> Removed:
    """None asks only where the log ends."""
    name, end = rows.counter(_NAME), rows.counter(_END)
    start = end if position is None else position
    saved = (rows.tables.get("counters", _key(at)) for at in range(max(start, end - MOST_LOGGED), end))
    owners = {owner.hex() for owner in saved if owner and not rows.owned_by(owner.hex())}
    return Removed(f"{name:016x}" if name else "", end, owners, end - start <= MOST_LOGGED)
