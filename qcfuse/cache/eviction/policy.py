"""The eviction interface, and the two plain policies."""

import heapq
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


# The eviction interface, and the two plain policies.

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


# A mapping that keeps to a budget.

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


@dataclass(slots=True)
class _Item(Generic[K, V]):
    value: V
    size: int
    parent: K | None
    line: Hashable = None
    ticket: int = -1
    """Names its one valid entry in the lines, if it has one."""


class BudgetedCache(Generic[K, V]):
    """The policy says what goes, but never a parent or what is `in_use`. Its owner must lock around it."""

    def __init__(self, budget: int, policy: Policy, in_use: Callable[[V], bool] = lambda _: False) -> None:
        self.budget, self.used = budget, 0
        self._policy, self._in_use = policy, in_use
        self._items: dict[K, _Item[K, V]] = {}
        self._children: Counter[K | None] = Counter()
        self._lines: dict[Hashable, list[tuple[Order, int, K]]] = defaultdict(list)
        self._tickets = count()

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def peek(self, key: K) -> V | None:
        return self._items[key].value if key in self._items else None

    def see(self, visit: Visit) -> None:
        self._policy.see(visit)
        for key in (*visit.keys, *self._policy.moved()):
            if key in self._items:
                self._line_up(key)

    def put(self, key: K, value: V, size: int, parent: K | None = None) -> None:
        """For a new key. Make room before, or afterwards to let the policy turn it away."""
        self._items[key] = _Item(value, size, parent)
        self.used += size
        self._children[parent] += 1
        self._policy.stored(key)
        self._line_up(key)

    def pop(self, key: K) -> V | None:
        if (item := self._items.pop(key, None)) is None:
            return None
        self.used -= item.size
        self._policy.dropped(key)
        self._children[item.parent] -= 1
        if not self._children[item.parent]:
            del self._children[item.parent]
            if item.parent in self._items:
                self._line_up(item.parent)
        return item.value

    def make_room(self, size: int = 0) -> list[V] | None:
        """Evict until `size` more fits, and return what went. If it cannot fit, evict nothing."""
        if not self._can_free(self.used + size - self.budget):
            return None
        evicted: list[V] = []
        spared: list[K] = []
        heads: list[tuple[Order, int, K]] = []
        changed = set(self._lines)
        while self.used + size > self.budget:
            for line in (self._lines[name] for name in changed):
                while line and not self._stands(line[0]):
                    heapq.heappop(line)
                if line:
                    heapq.heappush(heads, (self._policy.priority(line[0][2]), *line[0][1:]))
            changed.clear()
            if not self._stands(head := heapq.heappop(heads)):
                continue
            item = self._items[key := head[2]]
            if self._in_use(item.value):
                item.ticket = -1
                spared.append(key)
            else:
                self.pop(key)
                evicted.append(item.value)
            changed = {item.line, self._items.get(item.parent, item).line}  # type: ignore[arg-type]
        for key in spared:
            self._line_up(key)
        return evicted

    def _can_free(self, amount: int) -> bool:
        for item in self._items.values():
            if amount <= 0:
                break
            amount -= 0 if self._in_use(item.value) else item.size
        return amount <= 0

    def _line_up(self, key: K) -> None:
        if key in self._children:
            return
        item = self._items[key]
        (item.line, place), item.ticket = self._policy.place(key), next(self._tickets)
        heapq.heappush(line := self._lines[item.line], (place, item.ticket, key))
        if len(line) > 2 * len(self._items):
            line[:] = sorted(filter(self._stands, line))

    def _stands(self, entry: tuple[Order, int, K]) -> bool:
        _, ticket, key = entry
        return key in self._items and self._items[key].ticket == ticket and key not in self._children
