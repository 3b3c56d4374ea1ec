"""Fair scheduling: tenants take turns, and background work gives way to requests."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic

import anyio

_POLL_S = 0.02


class FairQueue:
    """A semaphore of `places` slots that is fair to tenants. One tenant may hold up to `most` of them.

    A free slot goes to the tenant that holds the fewest, and of those to the one served longest ago.
    """

    def __init__(self, places: int, most: int | None = None) -> None:
        self._places, self._max_per_tenant = places, most or places
        self._held: Counter[str] = Counter()
        self._waiting: dict[anyio.Event, str] = {}
        self._served_at: dict[str, float] = {}
        self._freed_at = 0.0

    @asynccontextmanager
    async def place(self, tenant: str) -> AsyncIterator[None]:
        self._waiting[ticket := anyio.Event()] = tenant
        try:
            self._grant_slots()
            await ticket.wait()
            yield
        finally:
            if ticket.is_set():
                self._held[tenant] -= 1
                self._freed_at = monotonic()
                self._grant_slots()
            else:
                del self._waiting[ticket]

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    def idle_for(self, seconds: float) -> bool:
        return not self._held.total() and monotonic() - self._freed_at >= seconds

    def _grant_slots(self) -> None:
        while self._held.total() < self._places:
            due = [pair for pair in self._waiting.items() if self._held[pair[1]] < self._max_per_tenant]
            if not due:
                return
            ticket, tenant = min(due, key=lambda pair: (self._held[pair[1]], self._served_at.get(pair[1], 0)))
            del self._waiting[ticket]
            self._held[tenant] += 1
            self._served_at[tenant] = monotonic()
            ticket.set()


class IdleQueue:
    """Runs background work one step at a time, once the engine has been idle for `quiet_s`.

    A service that is never idle still gives the work `share` of its time, so that it gets done.
    """

    def __init__(
        self, idle_for: Callable[[float], bool], quiet_s: float, share: float, patience_s: float = 0.0
    ) -> None:
        """Even when its share is due, a step waits up to `patience_s` for the engine to be idle."""
        self._idle_for, self._quiet_s, self._share = idle_for, quiet_s, share
        self._turns = FairQueue(1)
        self._patience_s, self._due = patience_s, 0.0

    @asynccontextmanager
    async def step(self, tenant: str) -> AsyncIterator[None]:
        async with self._turns.place(tenant):
            due = max(self._due, monotonic() + self._patience_s)
            while not self._idle_for(self._quiet_s) and monotonic() < due:
                await anyio.sleep(_POLL_S)
            started = monotonic()
            try:
                yield
            finally:
                self._due = started + (monotonic() - started) / self._share


def make_audit_queue(idle_for: Callable[[float], bool]) -> IdleQueue:
    return IdleQueue(idle_for, quiet_s=0.25, share=0.05, patience_s=5.0)
