"""The threads that the runtime runs on, and the three ways to get time on them."""

from asyncio import wrap_future
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from time import monotonic
from typing import Any, TypeVar

import anyio

from qcfuse.turns import Background, Turns, for_audits

T = TypeVar("T")

_TIME_SLICE_S = 3.0


class Workers:
    """An engine in this process gets one thread, on which tenants take turns a prefill or a token at a time.

    More would not be faster, and each would start an OpenMP team that slows the others. For one in
    another process we only wait, so it gets a thread for each running request, and one for background work.
    """

    def __init__(self, running: int, tenants: int = 1, *, in_process: bool = True) -> None:
        self._in_process, threads = in_process, 1 if in_process else running + 1
        self.pool = ThreadPoolExecutor(threads, thread_name_prefix="qcfuse-serve")
        self._threads = Turns(threads)
        self._running = Turns(running, most=running - (tenants > 1))
        self._indexing = Background(self._running.idle_for, quiet_s=0.05, share=0.2)
        self._audits = for_audits(self._running.idle_for)
        self._one_step = anyio.Lock()

    def load(self, work: Callable[[], T]) -> T:
        """Starting another process takes minutes, and only the main thread hears Ctrl-C."""
        return self.pool.submit(work).result() if self._in_process else work()

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)

    def running(self, tenant: str) -> AbstractAsyncContextManager[None]:
        """A place for a request that somebody is waiting for. It makes its `call`s within."""
        return self._running.place(tenant)

    def is_overdue(self, since: float) -> bool:
        """Whether a request that has run since that time should let one that waits have its place."""
        return self._running.is_wanted and monotonic() - since >= _TIME_SLICE_S

    async def call(self, tenant: str, work: Callable[..., T], *args: Any) -> T:
        """Once begun, it runs to its end even if the client leaves, since a thread cannot be stopped."""
        async with self._threads.place(tenant):
            with anyio.CancelScope(shield=True):
                result = await wrap_future(self.pool.submit(work, *args))
        return result

    async def index(self, tenant: str, work: Callable[..., T], *args: Any) -> T:
        """One short step of a change to the store."""
        async with self._indexing.step(tenant), self._one_step:
            return await self.call(tenant, work, *args)

    async def audit(self, tenant: str, work: Callable[..., T], *args: Any) -> T:
        """One pass of an audit. The service makes no change to the store meanwhile."""
        async with self._audits.step(tenant), self._one_step:
            return await self.call(tenant, work, *args)
