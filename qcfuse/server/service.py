"""What the routes share: the runtime, the threads that it runs on, the defaults and the auditor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from torch import Tensor

from qcfuse.config import DEFAULT_METHOD
from qcfuse.methods.registry import check_depth, resolve_method
from qcfuse.monitoring.auditor import Auditor
from qcfuse.monitoring.controller import Controller, Target
from qcfuse.monitoring.divergence import Comparison, compare, require_fused, unfused
from qcfuse.monitoring.metrics import Metrics
from qcfuse.monitoring.rollout import Rollout
from qcfuse.request import Request as EngineRequest
from qcfuse.runtime import Runtime
from qcfuse.server.vetting import Vetter
from qcfuse.server.workers import Workers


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
    vetter: Vetter = field(default_factory=Vetter)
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
            if self.runtime.forgetter.era(tenant) != own.era:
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
