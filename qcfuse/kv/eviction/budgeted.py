"""A mapping that keeps to a budget."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Generic, TypeVar

from qcfuse.kv.eviction.policy import Order, Policy, Visit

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


class Budgeted(Generic[K, V]):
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
