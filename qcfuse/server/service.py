"""What the routes share: the runtime, the threads that it runs on, the defaults and the auditor."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, HTTPException, Request

from qcfuse.config import DEFAULT_TENANT
from qcfuse.engines.sglang.client import SGLangEngine
from qcfuse.errors import QCFuseError
from qcfuse.methods.registry import check_depth, resolve_method
from qcfuse.query import DEFAULT_METHOD
from qcfuse.runtime import Runtime
from qcfuse.server.audit import Auditor
from qcfuse.server.controller import Controller, Target
from qcfuse.server.metrics import Metrics
from qcfuse.server.workers import Workers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Defaults:
    """What a request gets unless it gives a value of its own."""

    context: str = "retrieve"
    method: str = DEFAULT_METHOD
    ratio: float | None = None
    template: str | None = None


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
        controller = Controller(self._first_ratio, target) if target else None
        self.auditor = Auditor(self.runtime, self.workers, self.metrics, audit_rate, controller)
        self.metrics.ratio.set_function(lambda: self.ratio)
        try:
            self.workers.pool.submit(self._get_ready).result()
        except BaseException:
            self.close()
            raise

    @property
    def ratio(self) -> float:
        """For a request that gives none."""
        return self.auditor.controller.ratio if self.auditor.controller else self._first_ratio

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

    @property
    def _first_ratio(self) -> float:
        given = self.defaults.ratio
        return (
            self.runtime.profile.ratio_for(resolve_method(self.defaults.method)) if given is None else given
        )

    def _get_ready(self) -> None:
        check_depth(resolve_method(self.defaults.method), self.runtime.spec.config.num_hidden_layers)
        self.runtime.engine.warm_up()
        try:
            self.runtime.corpus.remove(DEFAULT_TENANT, [])  # Finishes any removal that was cut short.
        except QCFuseError as error:
            log.warning("The KV of removed documents is still there: %s", error)


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _tenant(request: Request) -> str:
    return request.state.tenant


Shared = Annotated[Service, Depends(_service)]
Tenant = Annotated[str, Depends(_tenant)]
