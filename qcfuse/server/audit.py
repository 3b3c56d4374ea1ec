"""Running a share of the fused answers again with full prefill, when the engine has time."""

import asyncio
import logging
import random
from collections import deque
from typing import NamedTuple

from torch import Tensor

from qcfuse.engines.base import Request
from qcfuse.generation import Generation
from qcfuse.runtime import Runtime
from qcfuse.server.controller import Controller
from qcfuse.server.divergence import compare, fused_again, score, unfused
from qcfuse.server.metrics import Metrics, method_label
from qcfuse.server.workers import Workers

log = logging.getLogger(__name__)

MOST_WAITING = 16


class _Audit(NamedTuple):
    request: Request
    tenant: str
    method: str | None
    """None if the answer was not fused, so that only the controller is told."""
    steered_ratio: float | None


class Auditor:
    """It holds token ids while an audit waits, and afterwards only numbers."""

    def __init__(
        self, runtime: Runtime, workers: Workers, metrics: Metrics, rate: float, controller: Controller | None
    ) -> None:
        self.rate, self.controller = rate, controller
        self._runtime, self._workers, self._metrics = runtime, workers, metrics
        self._waiting: deque[_Audit] = deque()
        self._task: asyncio.Task[None] | None = None
        self._owed = 0.0
        metrics.audits_waiting.set_function(lambda: len(self._waiting))

    def offer(self, stream: Generation, tenant: str, *, steered: bool) -> None:
        """It is `steered` if the controller chose its ratio."""
        prefill = stream.prefill
        # At a high ratio the planner may fuse nothing, and the controller must still learn to come down.
        declined = steered and prefill.plan and not prefill.plan.loaded and all(prefill.found)
        if not (prefill.fused or declined) or not self._is_drawn():
            return
        if len(self._waiting) >= MOST_WAITING:
            self._metrics.audits_skipped.labels("queue_full").inc()
            return
        method = method_label(stream.stats()) if prefill.fused else None
        ratio = stream.request.ratio if steered else None
        self._waiting.append(_Audit(fused_again(stream), tenant, method, ratio))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())

    def _is_drawn(self) -> bool:
        """The share is exact over time, but falls into step with no pattern in the traffic."""
        self._owed += self.rate
        drawn = random.random() < self._owed
        self._owed -= drawn
        return drawn

    async def _work(self) -> None:
        while self._waiting:
            try:
                await self._run(self._waiting[0])
            except Exception as error:  # Nobody waits for an audit, and the next may work.
                log.warning("An audit failed: %s", error)
                self._metrics.audits_skipped.labels("failed").inc()
            self._waiting.popleft()

    async def _run(self, audit: _Audit) -> None:
        def scored(request: Request) -> Tensor | None:
            # The KV of a passage that has been removed must not be computed again.
            intact = self._runtime.forgetter.era(audit.tenant) == request.era
            return score(self._runtime.engine, request) if intact else None

        fused = await self._workers.audit(audit.tenant, scored, audit.request)
        full = await self._workers.audit(audit.tenant, scored, unfused(audit.request))
        if fused is None or full is None:
            self._metrics.audits_skipped.labels("passages_removed").inc()
            return
        found = await self._workers.call(audit.tenant, compare, full, fused)
        if audit.method:
            self._metrics.record_audit(audit.method, *found)
        if self.controller and audit.steered_ratio is not None:
            self.controller.observe(audit.steered_ratio, found.divergence)
