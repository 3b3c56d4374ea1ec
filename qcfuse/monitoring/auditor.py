"""Running a share of the answers both fused and with full prefill, when the engine has time."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from qcfuse.engines.base import Prefill
from qcfuse.monitoring.controller import Controller
from qcfuse.monitoring.divergence import Comparison, fused_again, unfused
from qcfuse.monitoring.metrics import Metrics, method_label
from qcfuse.request import Request, Sampling

log = logging.getLogger(__name__)

MOST_WAITING = 16

Compare = Callable[[Request], Awaitable[Comparison | None]]
"""Scores a request both ways. It gives None if text was removed meanwhile, whose KV must not come back."""


class Rehearsal(NamedTuple):
    """A request's prefill, for which nobody waited."""

    prefill: Prefill
    seconds: float


Rehearse = Callable[[Request], Awaitable[Rehearsal | None]]
"""Runs a request as far as its first token. None is as in `Compare`."""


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
        self._waiting: deque[Callable[[], Awaitable[None]]] = deque()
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
        method = method_label(request.selector.name) if request.selector and prefill.fused else None
        ratio = request.ratio.share if steered else None
        self._queue(partial(self._run, _Audit(fused_again(request, prefill, answer), compare, method, ratio)))

    def shadow(self, request: Request, answer: Sequence[int], rehearse: Rehearse, compare: Compare) -> None:
        """The request was given this `answer` by a full prefill, and is as it would have been fused."""
        if self._is_drawn():
            apart = replace(request, sampling=Sampling(max_tokens=1), is_shadow=True, resumes_before=None)
            self._queue(partial(self._run_shadow, replace(apart, lineage=""), answer, rehearse, compare))

    def _queue(self, work: Callable[[], Awaitable[None]]) -> None:
        if len(self._waiting) >= MOST_WAITING:
            self._metrics.audits_skipped.labels("queue_full").inc()
            return
        self._waiting.append(work)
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
                await self._waiting[0]()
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

    async def _run_shadow(
        self, request: Request, answer: Sequence[int], rehearse: Rehearse, compare: Compare
    ) -> None:
        # One that is not fused is an ordinary prefill, and would have taken as long either way.
        fused = exact = await rehearse(request if request.prompt.spans else unfused(request))
        if fused and fused.prefill.fused:
            exact = await rehearse(unfused(request))
        if not (fused and exact):
            self._metrics.audits_skipped.labels("passages_removed").inc()
            return
        prefill, prompt = fused.prefill, request.prompt
        self._metrics.record_shadow(len(prompt.tokens), prefill.loaded(prompt), fused.seconds, exact.seconds)
        if request.selector and prefill.fused:
            again = fused_again(request, prefill, answer)
            await self._run(_Audit(again, compare, method_label(request.selector.name), None))
