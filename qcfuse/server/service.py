"""What the routes share: the runtime, the threads that it runs on, the defaults and the auditor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from torch import Tensor

from qcfuse.engines.base import Request as EngineRequest
from qcfuse.engines.sglang.client import SGLangEngine
from qcfuse.methods.registry import check_depth, resolve_method
from qcfuse.query import DEFAULT_METHOD
from qcfuse.runtime import Runtime
from qcfuse.server.audit import Auditor
from qcfuse.server.controller import Controller, Target
from qcfuse.server.divergence import Comparison, compare, score, unfused
from qcfuse.server.metrics import Metrics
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


class Service:
    """`audit_rate` of the fused answers are audited. With a `target`, the audits move the default ratio."""

    def __init__(
        self,
        load: Callable[[], Runtime],
        *,
        embedded: bool,
        running: int,
        tenants: int = 1,
        defaults: Defaults | None = None,
        names: Sequence[str] = (),
        audit_rate: float = 0.0,
        target: Target | None = None,
    ) -> None:
        self.workers = Workers(embedded=embedded, running=running, tenants=tenants)
        self.metrics, self.defaults = Metrics(), defaults or Defaults()
        # Starting SGLang takes minutes, and only the main thread hears Ctrl-C.
        self.runtime = self.workers.pool.submit(load).result() if embedded else load()
        self.names = list(dict.fromkeys(names)) or [self.runtime.spec.name]
        self._served: tuple[float, float] | None = None
        try:
            self._first_ratio = self.workers.pool.submit(self._get_ready).result()
        except BaseException:
            self.close()
            raise
        if target:  # Below its floor, a ratio would only seem to fall.
            low = self.runtime.usual_ratio(self.defaults.method, target.low, self.defaults.steered_from)
            target = target._replace(low=low, high=max(low, target.high))
        controller = Controller(self._first_ratio, target) if target else None
        self.auditor = Auditor(self.metrics, audit_rate, controller)
        self.metrics.ratio.set_function(
            lambda: self._served[1] if self._served and self._served[0] == self.ratio else self.ratio
        )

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
            intact = self.runtime.forgetter.era(tenant) == own.era
            return score(self.runtime.engine, own) if intact else None

        fused = await self.workers.audit(tenant, scored, request)
        full = await self.workers.audit(tenant, scored, unfused(request))
        return (
            None if fused is None or full is None else await self.workers.call(tenant, compare, full, fused)
        )

    def require_alive(self) -> None:
        """Raise `EngineError` if the engine is gone for good."""
        if isinstance(self.runtime.engine, SGLangEngine):
            self.runtime.engine.require_alive()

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
        self.workers.pool.shutdown(wait=False, cancel_futures=True)
        self.runtime.close()

    def _get_ready(self) -> float:
        """Returns the first default ratio."""
        check_depth(resolve_method(self.defaults.method), self.runtime.spec.config.num_hidden_layers)
        self.runtime.engine.warm_up()
        self.runtime.announce()
        return self.runtime.usual_ratio(self.defaults.method, self.defaults.ratio)


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _tenant(request: Request) -> str:
    return request.state.tenant


Shared = Annotated[Service, Depends(_service)]
Tenant = Annotated[str, Depends(_tenant)]
