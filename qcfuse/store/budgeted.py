"""A mapping that keeps to a budget of bytes."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

V = TypeVar("V")


class Budgeted(Generic[V]):
    """The least recently used goes first, unless it is `in_use`. Its owner must lock around it."""

    def __init__(self, budget: int, in_use: Callable[[V], bool] = lambda _: False) -> None:
        self.budget, self.bytes = budget, 0
        self._in_use = in_use
        self._items: OrderedDict[str, tuple[V, int]] = OrderedDict()

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def peek(self, key: str) -> V | None:
        return self._items[key][0] if key in self._items else None

    def touch(self, key: str) -> None:
        self._items.move_to_end(key)

    def pop(self, key: str) -> V | None:
        value, size = self._items.pop(key, (None, 0))
        self.bytes -= size
        return value

    def make_room(self, size: int) -> list[V] | None:
        """Evict until `size` more bytes fit, and return what went. If they cannot fit, evict nothing."""
        victims, over = [], self.bytes + size - self.budget
        for key, (value, held) in self._items.items() if size <= self.budget else ():
            if over <= 0:
                break
            if not self._in_use(value):
                victims.append(key)
                over -= held
        if over > 0:
            return None
        self.bytes -= sum(self._items[key][1] for key in victims)
        return [self._items.pop(key)[0] for key in victims]

    def put(self, key: str, value: V, size: int) -> None:
        """For a new key, once there is room."""
        self._items[key] = (value, size)
        self.bytes += size
