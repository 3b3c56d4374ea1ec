"""Running a share of the fused answers again with full prefill, when the engine has time."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from qcfuse.engines.base import Prefill
from qcfuse.monitoring.controller import Controller
from qcfuse.monitoring.divergence import Comparison, fused_again
from qcfuse.monitoring.metrics import Metrics, method_label
from qcfuse.request import Request

log = logging.getLogger(__name__)

MOST_WAITING = 16

Compare = Callable[[Request], Awaitable[Comparison | None]]
"""Scores a request both ways. It gives None if text was removed meanwhile, whose KV must not come back."""


class _Audit(NamedTuple):
    request: Request
    compare: Compare
    method: str | None
    """None if the answer was not fused, so that only the controller is told."""
    steered_ratio: float | None


class Auditor:
    """It holds token ids while an audit waits, and afterwards only numbers."""

    def __init__(self, metrics: Metrics, rate: float, controller: Controller | None) -> None:
        self.rate, self.controller, self._metrics = rate, controller, metrics
        self._waiting: deque[_Audit] = deque()
        self._task: asyncio.Task[None] | None = None
        self._owed = 0.0

    def offer(
        self, request: Request, prefill: Prefill, answer: Sequence[int], compare: Compare, *, steered: bool
    ) -> None:
        """It is `steered` if the controller chose its ratio."""
        # At a high ratio the planner may fuse nothing, and the controller must still learn to come down.
        declined = steered and prefill.plan and not prefill.plan.loaded and all(prefill.found)
        if not (prefill.fused or declined) or not self._is_drawn():
            return
        if len(self._waiting) >= MOST_WAITING:
            self._metrics.audits_skipped.labels("queue_full").inc()
            return
        method = method_label(request.selector.name) if request.selector and prefill.fused else None
        ratio = request.ratio.share if steered else None
        self._waiting.append(_Audit(fused_again(request, prefill, answer), compare, method, ratio))
        self._metrics.audits_waiting.inc()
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
            self._metrics.audits_waiting.dec()

    async def _run(self, audit: _Audit) -> None:
        if (found := await audit.compare(audit.request)) is None:
            self._metrics.audits_skipped.labels("passages_removed").inc()
            return
        if audit.method:
            self._metrics.record_audit(audit.method, *found)
        if self.controller and audit.steered_ratio is not None:
            self.controller.observe(audit.steered_ratio, found.divergence)
