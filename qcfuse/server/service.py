"""What the routes share: the runtime, the threads that it runs on, the defaults and the auditor."""

import json
import re
import signal
import sys
from asyncio import wrap_future
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, TypeVar

import anyio
from cachetools import LRUCache
from fastapi import Depends, HTTPException, Request
from torch import Tensor

from qcfuse.config import DEFAULT_METHOD
from qcfuse.errors import QCFuseError, RequestError
from qcfuse.fusion.registry import check_depth, resolve_method
from qcfuse.monitoring.audits import Auditor, Comparison, compare, require_fused, unfused
from qcfuse.monitoring.controller import Controller, Target
from qcfuse.monitoring.metrics import Metrics
from qcfuse.monitoring.rollout import Rollout
from qcfuse.request import Request as EngineRequest
from qcfuse.runtime import Runtime
from qcfuse.server import compile_grammar
from qcfuse.utils.fair_queue import FairQueue, IdleQueue, for_audits
from qcfuse.utils.hashing import digest

T = TypeVar("T")


# The threads that the runtime runs on, and the three ways to get time on them.


_TIME_SLICE_S = 3.0


class Workers:
    """An engine in this process gets one thread, on which tenants take turns a prefill or a token at a time.

    More would not be faster, and each would start an OpenMP team that slows the others. For one in
    another process we only wait, so it gets a thread for each running request, and one for background work.
    """

    def __init__(self, running: int, tenants: int = 1, *, in_process: bool = True) -> None:
        self._in_process, threads = in_process, 1 if in_process else running + 1
        self.pool = ThreadPoolExecutor(threads, thread_name_prefix="qcfuse-serve")
        self._threads = FairQueue(threads)
        self._running = FairQueue(running, most=running - (tenants > 1))
        self._indexing = IdleQueue(self._running.idle_for, quiet_s=0.05, share=0.2)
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


# Trying a caller's grammar before an engine is given it.
#
# No limit on a schema's size bounds the work of compiling it: a few kilobytes of patterns can take minutes, in
# a thread that nothing can stop. So it is first compiled in a process of its own.

_COMPILE_S = 0.5
_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): ")


class GrammarValidator:
    """One grammar is tried at a time, and tenants take turns."""

    def __init__(self) -> None:
        self._turns = FairQueue(1)
        self._verdicts: LRUCache[str, tuple[bool, list[str]]] = LRUCache(1024)

    async def vet(self, tenant: str, grammar: str) -> list[str]:
        """Raises if it cannot be followed. Otherwise it says what of its schemas will not be enforced."""
        if (name := digest(tenant, grammar)) not in self._verdicts:
            async with self._turns.place(tenant):
                self._verdicts[name] = self._verdicts.get(name) or await _compile(grammar)
        failed, messages = self._verdicts[name]
        if failed:
            raise RequestError(f"A JSON schema in the request cannot be followed: {messages[0]}.")
        return messages


async def _compile(grammar: str) -> tuple[bool, list[str]]:
    command = [sys.executable, "-P", compile_grammar.__file__, str(_COMPILE_S)]
    done = await anyio.run_process(command, input=grammar.encode(), check=False)
    if done.returncode == -signal.SIGPROF:
        return True, [f"it takes over {_COMPILE_S:g} seconds to compile. Make it smaller or simpler"]
    if done.returncode:
        raise QCFuseError(f"llguidance failed with status {done.returncode}. Check that it is installed.")
    failed, messages = json.loads(done.stdout)
    messages = [own for own in messages if not own.startswith("no tokenizer")]  # The token ids are our own.
    return failed, [
        _PLACE_IN_GRAMMAR.sub("", own).partition("\n")[0][:200].rstrip(".") for own in messages[:16]
    ]


# What the routes share: the runtime, the threads that it runs on, the defaults and the auditor.


@dataclass(frozen=True)
class Defaults:
    """What a request gets unless it gives a value of its own."""

    context: str = "retrieve"
    method: str = DEFAULT_METHOD
    ratio: float | None = None
    template: str | None = None

    @property
    def steered_from(self) -> float:
        return 1.0 if self.ratio is None else self.ratio


@dataclass(eq=False)
class Service:
    runtime: Runtime
    workers: Workers
    metrics: Metrics
    auditor: Auditor
    rollout: Rollout
    defaults: Defaults
    names: list[str]
    _first_ratio: float
    grammar_validator: GrammarValidator = field(default_factory=GrammarValidator)
    _served: tuple[float, float] | None = None
    """A default ratio, and what was last served in its place."""

    @classmethod
    def start(
        cls,
        load: Callable[[], Runtime],
        workers: Workers,
        defaults: Defaults | None = None,
        names: Sequence[str] = (),
        audit_rate: float = 0.0,
        target: Target | None = None,
        shadow: float = 0.0,
    ) -> "Service":
        """`audit_rate` of the fused answers are audited. With a `target`, that moves the default ratio.

        With a `shadow` share, all answers are exact, and so many of them are fused and audited afterwards.
        """
        runtime, metrics, defaults = workers.load(load), Metrics(), defaults or Defaults()
        try:
            ratio = workers.pool.submit(_get_ready, runtime, defaults).result()
        except BaseException:
            workers.close()
            runtime.close()
            raise
        if target:  # Below its floor, a ratio would only seem to fall.
            low = runtime.usual_ratio(defaults.method, target.low, defaults.steered_from)
            target = target._replace(low=low, high=max(low, target.high))
        auditor = Auditor(metrics, shadow or audit_rate, Controller(ratio, target) if target else None)
        service = cls(
            runtime,
            workers,
            metrics,
            auditor,
            Rollout(runtime.folder, shadows=shadow > 0),
            defaults,
            [*dict.fromkeys(names)] or [runtime.spec.name],
            ratio,
        )
        metrics.ratio.set_function(service._last_served)
        return service

    def _last_served(self) -> float:
        return self._served[1] if self._served and self._served[0] == self.ratio else self.ratio

    @property
    def ratio(self) -> float:
        """For a request that gives none, if its context is long."""
        return self.auditor.controller.ratio if self.auditor.controller else self._first_ratio

    def note_served(self, ratio: float) -> None:
        """To a request that gave none."""
        self._served = self.ratio, ratio

    async def compare(self, tenant: str, request: EngineRequest) -> Comparison | None:
        """One audit."""

        def scored(own: EngineRequest) -> Tensor | None:
            if self.runtime.remover.epoch(tenant) != own.epoch:
                return None
            prefill, logprobs = self.runtime.engine.score(own)
            require_fused(own, prefill)
            return logprobs

        fused = await self.workers.audit(tenant, scored, request)
        full = await self.workers.audit(tenant, scored, unfused(request))
        return (
            None if fused is None or full is None else await self.workers.call(tenant, compare, full, fused)
        )

    def model_name(self, asked: str | None) -> str:
        """The name that a reply carries."""
        own = self.runtime.spec.name
        if asked in self.names:
            return str(asked)
        if asked and asked not in (own, Path(own).name, "default", "qcfuse"):
            raise HTTPException(
                404,
                f"There is no model {asked[:80]!r} here. Ask for {self.names[0]!r}, or start the service "
                "with --served-name.",
            )
        return self.names[0]

    def close(self) -> None:
        self.workers.close()
        self.runtime.close()


def _get_ready(runtime: Runtime, defaults: Defaults) -> float:
    """Returns the first default ratio."""
    check_depth(resolve_method(defaults.method), runtime.spec.layers)
    runtime.engine.warm_up()
    runtime.announce()
    return runtime.usual_ratio(defaults.method, defaults.ratio)


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _tenant(request: Request) -> str:
    return request.state.tenant


Shared = Annotated[Service, Depends(_service)]
Tenant = Annotated[str, Depends(_tenant)]
