"""What the routes share: the runtime, the threads that it runs on, the grammar validator and the defaults."""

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
from qcfuse.monitoring.audits import Auditor, Comparison, as_full_prefill, compare, require_fused
from qcfuse.monitoring.controller import RatioController, Target
from qcfuse.monitoring.metrics import Metrics
from qcfuse.monitoring.rollout import Rollout
from qcfuse.request import Request as EngineRequest
from qcfuse.runtime import Runtime
from qcfuse.server import compile_grammar
from qcfuse.utils.fair_queue import FairQueue, IdleQueue, make_audit_queue
from qcfuse.utils.hashing import digest

T = TypeVar("T")


_TIME_SLICE_S = 3.0
_COMPILE_TIMEOUT_S = 0.5
_LOCATION = re.compile(r"^at \d+\(\d+\): ")


class Workers:
    """Schedules the runtime's work on threads, fairly among tenants, with requests before background work.

    An in-process engine gets one thread, on which tenants take turns a prefill or a token at a time. More
    would not be faster, and each would start an OpenMP team that slows the others. For an engine in another
    process the threads only wait, so there is one for each running request and one for background work.
    """

    def __init__(self, running: int, tenants: int = 1, *, in_process: bool = True) -> None:
        self._in_process, threads = in_process, 1 if in_process else running + 1
        self.pool = ThreadPoolExecutor(threads, thread_name_prefix="qcfuse-serve")
        self._threads = FairQueue(threads)
        self._running = FairQueue(running, most=running - (tenants > 1))
        self._indexing = IdleQueue(self._running.idle_for, quiet_s=0.05, share=0.2)
        self._audits = make_audit_queue(self._running.idle_for)
        self._step_lock = anyio.Lock()

    def load(self, work: Callable[[], T]) -> T:
        """Load the engine. A separate process starts from the main thread, so that Ctrl-C can stop it."""
        return self.pool.submit(work).result() if self._in_process else work()

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)

    def running(self, tenant: str) -> AbstractAsyncContextManager[None]:
        """Wait for one of the slots for running requests. A request holds it while it makes its `call`s."""
        return self._running.place(tenant)

    def should_preempt(self, since: float) -> bool:
        """Whether a request has used up a time slice that began at `since`, while another is waiting."""
        return self._running.has_waiters and monotonic() - since >= _TIME_SLICE_S

    async def call(self, tenant: str, work: Callable[..., T], *args: Any) -> T:
        """Run `work` on a worker thread. Once begun it is not cancelled, since a thread cannot be stopped."""
        async with self._threads.place(tenant):
            with anyio.CancelScope(shield=True):
                result = await wrap_future(self.pool.submit(work, *args))
        return result

    async def index(self, tenant: str, work: Callable[..., T], *args: Any) -> T:
        """Run one short step of a change to the store, at a lower priority than requests."""
        async with self._indexing.step(tenant), self._step_lock:
            return await self.call(tenant, work, *args)

    async def audit(self, tenant: str, work: Callable[..., T], *args: Any) -> T:
        """Run one pass of an audit in idle time. The service makes no change to the store meanwhile."""
        async with self._audits.step(tenant), self._step_lock:
            return await self.call(tenant, work, *args)


class GrammarValidator:
    """Compiles a caller's grammar in a subprocess with a time limit, before an engine is given it.

    A few kilobytes of patterns can take minutes to compile, in a thread that nothing can stop, so a size
    limit is not enough. One grammar is compiled at a time, and tenants take turns.
    """

    def __init__(self) -> None:
        self._queue = FairQueue(1)
        self._results: LRUCache[str, tuple[bool, list[str]]] = LRUCache(1024)

    async def validate_grammar(self, tenant: str, grammar: str) -> list[str]:
        """Raise if the grammar is unusable. Otherwise return warnings about what will not be enforced."""
        if (key := digest(tenant, grammar)) not in self._results:
            async with self._queue.place(tenant):
                self._results[key] = self._results.get(key) or await _compile(grammar)
        failed, messages = self._results[key]
        if failed:
            raise RequestError(f"A JSON schema in the request cannot be followed: {messages[0]}.")
        return messages


async def _compile(grammar: str) -> tuple[bool, list[str]]:
    command = [sys.executable, "-P", compile_grammar.__file__, str(_COMPILE_TIMEOUT_S)]
    done = await anyio.run_process(command, input=grammar.encode(), check=False)
    if done.returncode == -signal.SIGPROF:
        return True, [f"it takes over {_COMPILE_TIMEOUT_S:g} seconds to compile. Make it smaller or simpler"]
    if done.returncode:
        raise QCFuseError(f"llguidance failed with status {done.returncode}. Check that it is installed.")
    failed, messages = json.loads(done.stdout)
    # It warns that it has no tokenizer to check token ids with, but those ids come from us.
    messages = [text for text in messages if not text.startswith("no tokenizer")]
    return failed, [_LOCATION.sub("", text).partition("\n")[0][:200].rstrip(".") for text in messages[:16]]


@dataclass(frozen=True)
class Defaults:
    """The settings that a request gets unless it gives its own."""

    context: str = "retrieve"
    method: str = DEFAULT_METHOD
    ratio: float | None = None
    template: str | None = None

    @property
    def audit_ceiling(self) -> float:
        """The highest floor for a ratio that the audits choose: the operator's ratio, or else 1."""
        return 1.0 if self.ratio is None else self.ratio


@dataclass(eq=False)
class Service:
    """The state of a running service, which the routes receive through `ServiceDep`."""

    runtime: Runtime
    workers: Workers
    metrics: Metrics
    auditor: Auditor
    rollout: Rollout
    defaults: Defaults
    names: list[str]
    _initial_ratio: float
    grammar_validator: GrammarValidator = field(default_factory=GrammarValidator)
    _served: tuple[float, float] | None = None
    """A default ratio and the ratio last served under it, for the metrics."""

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
        """Load and warm up the runtime.

        `audit_rate` is the share of fused answers to audit, and with a `target` the audits move the default
        ratio. If `shadow` is above 0, all answers are exact, and that share is fused and audited afterwards.
        """
        runtime, metrics, defaults = workers.load(load), Metrics(), defaults or Defaults()
        try:
            ratio = workers.pool.submit(_warm_up, runtime, defaults).result()
        except BaseException:
            workers.close()
            runtime.close()
            raise
        if target:  # A ratio below the model's floor would be served at the floor anyway.
            low = runtime.long_context_ratio(defaults.method, target.low, defaults.audit_ceiling)
            target = target._replace(low=low, high=max(low, target.high))
        auditor = Auditor(metrics, shadow or audit_rate, RatioController(ratio, target) if target else None)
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
        metrics.ratio.set_function(service._reported_ratio)
        return service

    def _reported_ratio(self) -> float:
        return self._served[1] if self._served and self._served[0] == self.ratio else self.ratio

    @property
    def ratio(self) -> float:
        """The current default ratio, as it applies to a long context."""
        return self.auditor.controller.ratio if self.auditor.controller else self._initial_ratio

    def record_served_ratio(self, ratio: float) -> None:
        """Record the ratio that was used for a request that gave none."""
        self._served = self.ratio, ratio

    async def compare(self, tenant: str, request: EngineRequest) -> Comparison | None:
        """Audit a request: score it fused and with full prefill. None if the cache epoch has changed."""

        def score(variant: EngineRequest) -> Tensor | None:
            if self.runtime.remover.epoch(tenant) != variant.epoch:
                return None
            prefill, logprobs = self.runtime.engine.score(variant)
            require_fused(variant, prefill)
            return logprobs

        fused = await self.workers.audit(tenant, score, request)
        full = await self.workers.audit(tenant, score, as_full_prefill(request))
        return (
            None if fused is None or full is None else await self.workers.call(tenant, compare, full, fused)
        )

    def model_name(self, asked: str | None) -> str:
        """The model name that a reply carries. An unknown name gets status 404."""
        loaded = self.runtime.spec.name
        if asked in self.names:
            return str(asked)
        if asked and asked not in (loaded, Path(loaded).name, "default", "qcfuse"):
            raise HTTPException(
                404,
                f"There is no model {asked[:80]!r} here. Ask for {self.names[0]!r}, or start the service "
                "with --served-name.",
            )
        return self.names[0]

    def close(self) -> None:
        self.workers.close()
        self.runtime.close()


def _warm_up(runtime: Runtime, defaults: Defaults) -> float:
    """Check the default method, warm up the engine, and return the initial default ratio."""
    check_depth(resolve_method(defaults.method), runtime.spec.layers)
    runtime.engine.warm_up()
    runtime.warn_at_start()
    return runtime.long_context_ratio(defaults.method, defaults.ratio)


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _tenant(request: Request) -> str:
    return request.state.tenant


ServiceDep = Annotated[Service, Depends(_service)]
TenantDep = Annotated[str, Depends(_tenant)]
