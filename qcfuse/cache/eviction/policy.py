"""The interface of eviction policies, LRU and LFU, and a mapping that a policy keeps within a budget."""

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
K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
Key = Hashable
Order = tuple[float, ...]

BLOCK_KINDS = ("system", "user", "assistant", "tool", "reasoning", "passage", "unknown")

_REMEMBERED_BLOCKS = 1 << 18


@dataclass(frozen=True)
class Visit:
    """One access to a chain of blocks, each of which is useless without those before it.

    A passage's KV can be used at any position, so it is a chain of one block.
    """

    time: float
    """In seconds, on a monotonic clock."""
    keys: Sequence[Key]
    kinds: Sequence[str]
    """For each block, one of `BLOCK_KINDS`."""
    prefilled: int
    """How many blocks are whole blocks of the prompt. The rest are part-filled or generated."""
    hidden: "Tensor | None" = None
    """A CPU tensor: the prompt's last hidden state or, for LPC, an embedding of the user's messages."""


class BlockHistory(OrderedDict[Key, T]):
    """A policy's records of the most recently used blocks, whether or not they are still cached."""

    def note(self, key: Key, record: T) -> None:
        self[key] = record
        self.move_to_end(key)
        if len(self) > _REMEMBERED_BLOCKS:
            self.popitem(last=False)


class EvictionPolicy(ABC):
    """Ranks the blocks of one cache, which reports every visit, insertion and eviction to it."""

    @abstractmethod
    def see(self, visit: Visit) -> None:
        """Record a visit, hit or miss. It is called before any of the missed blocks is stored."""

    @abstractmethod
    def place(self, key: Key) -> tuple[Hashable, Order]:
        """A block's queue and its order there, lowest first. Both hold until it is seen or `moved`."""

    def moved(self) -> Sequence[Key]:
        """The blocks outside the last visit whose `place` that visit changed."""
        return ()

    def priority(self, key: Key) -> Order:
        """A block's priority as of the last visit. Of the queues' heads, the lowest is evicted."""
        return self.place(key)[1]

    def stored(self, key: Key) -> None:  # noqa: B027
        """Called when the cache has stored the block."""

    def dropped(self, key: Key) -> None:  # noqa: B027
        """Called when the cache has dropped the block."""


class LFU(EvictionPolicy):
    """Evicts the least frequently used block, and of those the least recent. Counts outlast eviction."""

    def __init__(self) -> None:
        self._uses = BlockHistory[tuple[int, int]]()
        self._tick = 0

    def see(self, visit: Visit) -> None:
        for key in reversed(visit.keys):
            self._tick += 1
            self._uses.note(key, (self._uses.get(key, (0, 0))[0] + 1, self._tick))

    def place(self, key: Key) -> tuple[Hashable, Order]:
        return None, self._uses.get(key, (0, 0))


class LRU(LFU):
    """Evicts the least recently used block."""

    def place(self, key: Key) -> tuple[Hashable, Order]:
        return None, self._uses.get(key, (0, 0))[1:]


@dataclass(slots=True)
class _Item(Generic[K, V]):
    value: V
    size: int
    parent: K | None
    queue: Hashable = None
    ticket: int = -1
    """Identifies the item's one current heap entry. Entries with another ticket are stale."""


class BudgetedCache(Generic[K, V]):
    """A mapping with a size budget that never evicts a parent or a value `in_use`. Not thread-safe."""

    def __init__(
        self, budget: int, policy: EvictionPolicy, in_use: Callable[[V], bool] = lambda _: False
    ) -> None:
        self.budget, self.used = budget, 0
        self._policy, self._in_use = policy, in_use
        self._items: dict[K, _Item[K, V]] = {}
        self._children: Counter[K | None] = Counter()
        self._lines: dict[Hashable, list[tuple[Order, int, K]]] = defaultdict(list)  # A heap per queue.
        self._tickets = count()

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def peek(self, key: K) -> V | None:
        return self._items[key].value if key in self._items else None

    def see(self, visit: Visit) -> None:
        self._policy.see(visit)
        for key in (*visit.keys, *self._policy.moved()):
            if key in self._items:
                self._enqueue(key)

    def put(self, key: K, value: V, size: int, parent: K | None = None) -> None:
        """Insert a new key. Call `make_room` before, or afterwards to let the policy reject it."""
        self._items[key] = _Item(value, size, parent)
        self.used += size
        self._children[parent] += 1
        self._policy.stored(key)
        self._enqueue(key)

    def pop(self, key: K) -> V | None:
        if (item := self._items.pop(key, None)) is None:
            return None
        self.used -= item.size
        self._policy.dropped(key)
        self._children[item.parent] -= 1
        if not self._children[item.parent]:
            del self._children[item.parent]
            if item.parent in self._items:
                self._enqueue(item.parent)
        return item.value

    def make_room(self, size: int = 0) -> list[V] | None:
        """Evict until `size` more fits, and return the evicted values.

        If it cannot fit, this evicts nothing and returns None.
        """
        if not self._can_free(self.used + size - self.budget):
            return None
        evicted: list[V] = []
        spared: list[K] = []
        heads: list[tuple[Order, int, K]] = []
        changed = set(self._lines)
        while self.used + size > self.budget:
            for heap in (self._lines[name] for name in changed):
                while heap and not self._is_current(heap[0]):
                    heapq.heappop(heap)
                if heap:
                    heapq.heappush(heads, (self._policy.priority(heap[0][2]), *heap[0][1:]))
            changed.clear()
            if not self._is_current(head := heapq.heappop(heads)):
                continue
            item = self._items[key := head[2]]
            if self._in_use(item.value):
                item.ticket = -1
                spared.append(key)
            else:
                self.pop(key)
                evicted.append(item.value)
            changed = {item.queue, self._items.get(item.parent, item).queue}  # type: ignore[arg-type]
        for key in spared:
            self._enqueue(key)
        return evicted

    def _can_free(self, amount: int) -> bool:
        for item in self._items.values():
            if amount <= 0:
                break
            amount -= 0 if self._in_use(item.value) else item.size
        return amount <= 0

    def _enqueue(self, key: K) -> None:
        if key in self._children:
            return
        item = self._items[key]
        (item.queue, order), item.ticket = self._policy.place(key), next(self._tickets)
        heapq.heappush(heap := self._lines[item.queue], (order, item.ticket, key))
        if len(heap) > 2 * len(self._items):
            heap[:] = sorted(filter(self._is_current, heap))

    def _is_current(self, entry: tuple[Order, int, K]) -> bool:
        _, ticket, key = entry
        return key in self._items and self._items[key].ticket == ticket and key not in self._children
