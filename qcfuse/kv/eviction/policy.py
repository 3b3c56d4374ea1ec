"""The eviction interface, and the two plain policies."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Key = Hashable
Order = tuple[float, ...]

KINDS = ("system", "user", "assistant", "tool", "reasoning", "passage", "unknown")

_REMEMBERED_BLOCKS = 1 << 18


@dataclass(frozen=True)
class Visit:
    """One use of a chain of blocks, each of which is no use without those before it.

    A passage's KV serves in any place, so it is a chain of one.
    """

    time: float
    """In seconds. It never goes back."""
    keys: Sequence[Key]
    kinds: Sequence[str]
    """For each block, one of `KINDS`."""
    prefilled: int
    """How many blocks are whole blocks of the prompt. The rest are part-filled or generated."""
    hidden: "Tensor | None" = None
    """On the CPU: the model's last state for the prompt or, for LPC, an embedding of the user's messages."""


class History(OrderedDict[Key, T]):
    """What a policy knows of the blocks that were used last, cached or not."""

    def note(self, key: Key, record: T) -> None:
        self[key] = record
        self.move_to_end(key)
        if len(self) > _REMEMBERED_BLOCKS:
            self.popitem(last=False)


class Policy(ABC):
    """Serves one cache, which tells it of every visit and of what comes and goes."""

    @abstractmethod
    def see(self, visit: Visit) -> None:
        """Called for hits and misses alike, before any of the missed blocks is stored."""

    @abstractmethod
    def place(self, key: Key) -> tuple[Hashable, Order]:
        """A block's line, and its place there. The lowest goes first. Both hold until it is seen or moved."""

    def moved(self) -> Sequence[Key]:
        """The blocks whose place the last visit changed, though they were no part of it."""
        return ()

    def priority(self, key: Key) -> Order:
        """As of the last visit. Of the blocks at the heads of the lines, the lowest goes."""
        return self.place(key)[1]

    def stored(self, key: Key) -> None:  # noqa: B027
        """The cache now holds the block."""

    def dropped(self, key: Key) -> None:  # noqa: B027
        """It no longer does."""


class LFU(Policy):
    """The least often used goes, and of those the least recent. Counts outlast eviction."""

    def __init__(self) -> None:
        self._uses = History[tuple[int, int]]()
        self._tick = 0

    def see(self, visit: Visit) -> None:
        for key in reversed(visit.keys):
            self._tick += 1
            self._uses.note(key, (self._uses.get(key, (0, 0))[0] + 1, self._tick))

    def place(self, key: Key) -> tuple[Hashable, Order]:
        return None, self._uses.get(key, (0, 0))


class LRU(LFU):
    """The least recently used goes."""

    def place(self, key: Key) -> tuple[Hashable, Order]:
        return None, self._uses.get(key, (0, 0))[1:]
