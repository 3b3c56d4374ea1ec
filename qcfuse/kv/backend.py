"""What the KV cache asks of the place where entries are kept. A backend sees only names and bytes.

An entry's name starts with its owner, which names the passage and its tenant. The bytes carry their own
checksums, so a backend may lose or damage them at the cost of time alone.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import Protocol

DISK, PAGE_CACHE, SHARED = "disk", "page-cache", "shared"


def owner_in(name: str) -> str:
    return name.partition("-")[0]


class Blob(Protocol):
    """One entry's bytes. They stay readable while this lives, even if the entry is removed."""

    size: int

    @property
    def place(self) -> str:
        """Where reads of it come from. Each place has its own threads, and its own rate for the planner."""

    def read(self, offset: int, into: Sequence[memoryview]) -> int:
        """Fill the buffers one after another, and count the bytes. Several threads may call it at once."""


class Backend(Protocol):
    """Any thread may `open`, and requests wait for that. The rest is called by one thread, in order."""

    def open(self, name: str) -> Blob | None: ...

    def write(self, contents: Mapping[str, Sequence[memoryview]], in_use: Container[str]) -> None:
        """Store each entry wholly or not at all. To make room, evict others sooner than those `in_use`."""

    def room(self) -> float:
        """The bytes that it can take without evicting."""

    def touch(self, names: Collection[str]) -> None:
        """Note that these entries have been used, in this order."""

    def names(self, owners: Collection[str] | None) -> list[str]:
        """Of the entries of these owners, or of all."""

    def remove(self, names: Collection[str]) -> None: ...

    def discard(self, name: str, place: str) -> None:
        """Remove the copy of an entry that came damaged from that place."""
