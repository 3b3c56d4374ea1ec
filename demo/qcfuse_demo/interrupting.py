"""Aborting a forward pass when the page cancels. A thread cannot be killed, so a module hook raises."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import ExitStack, aclosing
from functools import partial
from threading import get_ident
from typing import Any, TypeVar

import anyio
from fastapi import Request
from torch.nn.modules.module import register_module_forward_pre_hook

from qcfuse.generation import Generation
from qcfuse.query import Query
from qcfuse.server.chat import generate
from qcfuse.server.chat_reply import Event
from qcfuse.server.service import Service
from qcfuse.utils.trace import Trace

T = TypeVar("T")


class _Interrupted(Exception):
    pass


class PrefillTrace(Trace):
    """A trace that records which thread runs its request, from leaving the queue to the first token."""

    thread: int | None = None

    def end_phase(self, phase: str, parts_ms: Mapping[str, float] | None = None) -> None:
        self.thread = None if phase == "first_token" else get_ident()
        super().end_phase(phase, parts_ms)


async def _interruptibly(work: Callable[[], Awaitable[T]], thread: Callable[[], int | None]) -> T:
    """Run `work`. If cancelled, fail the next layer that `thread` runs. Until then no hook slows it."""

    def interrupt(*_: object) -> None:
        if get_ident() == thread():
            raise _Interrupted

    async def watch() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            hooks.enter_context(register_module_forward_pre_hook(interrupt))

    with ExitStack() as hooks:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            try:
                return await work()
            except Exception as error:  # The group would wrap it.
                failure = error
            finally:
                tasks.cancel_scope.cancel()
    await anyio.lowlevel.checkpoint()
    raise failure


async def call(service: Service, tenant: str, work: Callable[..., T], *args: Any) -> T:
    """Queue `work` for the model's thread, and abort it if the caller is cancelled."""
    running: int | None = None

    def tracked() -> T:
        nonlocal running
        running = get_ident()
        try:
            return work(*args)
        finally:
            running = None

    async with service.workers.running(tenant):
        return await _interruptibly(partial(service.workers.call, tenant, tracked), lambda: running)


async def answer(
    service: Service, query: Query, request: Request, trace: PrefillTrace
) -> AsyncGenerator[tuple[Generation, Event], None]:
    """Like the service's `generate`, but it can be cancelled during the prefill too."""
    async with aclosing(generate(service, query, request, trace)) as steps:
        yield await _interruptibly(steps.__anext__, lambda: trace.thread)
        async for step in steps:
            yield step
