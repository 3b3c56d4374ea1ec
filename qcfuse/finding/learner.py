"""The thread on which passages are learned and forgotten, and on which tenants take turns."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_WAITING = 32
"""For each tenant."""


class Learner(Generic[T]):
    """Each tenant has one prompt in the thread's queue at a time, so nobody waits for all of another's."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "qcfuse-learn")
        self._waiting: dict[str, deque[tuple[str, T, Callable[[T], object]]]] = defaultdict(deque)
        self._asleep: list[str] = []
        self._lock = threading.Lock()

    def add(self, tenant: str, salt: str, prompt: T, learn: Callable[[T], object]) -> None:
        """It waits for `wake`. If too many wait, the salt with the most of them loses its oldest."""
        with self._lock:
            if tenant not in self._waiting:
                self._asleep.append(tenant)
            (own := self._waiting[tenant]).append((salt, prompt, learn))
            if len(own) > _MOST_WAITING:
                ((busiest, _),) = Counter(salts := [salt for salt, *_ in own]).most_common(1)
                del own[salts.index(busiest)]

    def wake(self) -> None:
        with self._lock:
            while self._asleep:
                self._thread.submit(self._take_turn, self._asleep.pop(0))

    def run(self, work: Callable[[], R]) -> R:
        return self._thread.submit(work).result()

    def later(self, work: Callable[[], object]) -> None:
        self._thread.submit(work)

    def finish(self, tenant: str) -> None:
        """Returns once all that the tenant has sent has been learned."""
        while self.run(lambda: self._learn_next(tenant)):
            pass

    def drop(self, is_gone: Callable[[T], bool]) -> None:
        """For the thread itself to call."""
        with self._lock:
            waiting = [item for own in self._waiting.values() for item in own]
        gone = {id(item) for item in waiting if is_gone(item[1])}
        with self._lock:
            for tenant, own in self._waiting.items():
                self._waiting[tenant] = deque(item for item in own if id(item) not in gone)

    def close(self) -> None:
        with suppress(RuntimeError):  # It is closed already.
            self.wake()
            for tenant in list(self._waiting):
                self.finish(tenant)
        self._thread.shutdown()

    def _learn_next(self, tenant: str) -> bool:
        with self._lock:
            if not (own := self._waiting.get(tenant)):
                return False
            _, prompt, learn = own.popleft()
        learn(prompt)
        return True

    def _take_turn(self, tenant: str) -> None:
        self._learn_next(tenant)
        with self._lock:
            if self._waiting[tenant]:
                self._thread.submit(self._take_turn, tenant)
            else:
                del self._waiting[tenant]
