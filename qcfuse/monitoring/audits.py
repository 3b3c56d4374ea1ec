"""Running a share of the answers both fused and with full prefill, when the engine has time."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from qcfuse.errors import EngineError
from qcfuse.monitoring.controller import Controller
from qcfuse.monitoring.metrics import Metrics, method_label
from qcfuse.outputs import PrefillInfo
from qcfuse.prompt.tokens import Span
from qcfuse.request import EVERYTHING, Ratio, Request, SamplingParams
from qcfuse.utils.hashing import digest

log = logging.getLogger(__name__)


# How far a fused answer was from full prefill's: what to run again, and how to compare the results.

AUDITED_TOKENS = 32
_MIN_REST = 1e-6
"""A smaller probability than this, got by subtraction, is mostly rounding."""


class Comparison(NamedTuple):
    divergence: float
    """KL(full prefill || fused) in nats: the mean over the answer's places."""
    tokens: int
    same: int
    """At how many places both have the same likeliest token."""


def _reused_runs(request: Request, prefill: PrefillInfo) -> Iterator[Span]:
    computed = {*prefill.recomputed, *range(prefill.cached_prefix)}
    for span in request.prompt.spans:
        for exact, run in groupby(range(span.start, span.end), computed.__contains__):
            if not exact:
                start, *rest = run
                yield Span(span.chunk, start, span.first + start - span.start, 1 + len(rest))


def fused_again(request: Request, prefill: PrefillInfo, answer: Sequence[int]) -> Request:
    """A request that scores the start of the answer under fusion, whatever has been cached since."""
    scored = tuple(answer[:AUDITED_TOKENS])
    again = replace(request, scored=scored, sampling=SamplingParams(max_tokens=1), on_miss="inline")
    missed = request.on_miss == "background" and not all(prefill.found)
    if prefill.fused and (missed or (prefill.plan and prefill.plan.computed)):
        # Some passages were computed in place, so name the very tokens whose KV was reused.
        if not (spans := tuple(_reused_runs(request, prefill))):
            selector = request.selector if prefill.resumed else None
            return replace(again, selector=selector, ratio=EVERYTHING)
        return replace(again, prompt=replace(request.prompt, spans=spans), ratio=Ratio(0.0))
    return again


def unfused(request: Request) -> Request:
    """In a namespace of its own, so that the exact KV that it leaves changes no later answer."""
    encode_params = replace(request.encode_params, namespace=digest(request.encode_params.namespace, "audit"))
    return replace(request, selector=None, fused_namespace="", encode_params=encode_params)


def require_fused(request: Request, prefill: PrefillInfo | None) -> None:
    if request.selector and prefill and not prefill.fused:
        raise EngineError(f"it could not be fused again: {prefill.fallback_reason}")


def compare(full: Tensor, fused: Tensor) -> Comparison:
    """Tokens that either side does not list count together as one."""
    listed = full.isfinite() & fused.isfinite()
    ours, theirs = (side.double().exp().where(listed, 0) for side in (full, fused))
    rest, their_rest = ((1 - side.sum(1)).clamp(min=_MIN_REST) for side in (ours, theirs))
    divergence = (ours * (full - fused)).where(listed, 0).sum(1)
    divergence += (rest * (rest / their_rest).log()).where(~listed.all(1), 0)
    same = full.argmax(1) == fused.argmax(1)
    return Comparison(max(float(divergence.mean()), 0.0), len(full), int(same.sum()))


# Running a share of the answers both fused and with full prefill, when the engine has time.


MAX_WAITING = 16

Compare = Callable[[Request], Awaitable[Comparison | None]]
"""Scores a request both ways. It gives None if text was removed meanwhile, whose KV must not come back."""


class ShadowPrefill(NamedTuple):
    """A request's prefill, for which nobody waited."""

    prefill: PrefillInfo
    seconds: float


Rehearse = Callable[[Request], Awaitable[ShadowPrefill | None]]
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
        self,
        request: Request,
        prefill: PrefillInfo,
        answer: Sequence[int],
        compare: Compare,
        *,
        steered: bool,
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
            apart = replace(
                request, sampling=SamplingParams(max_tokens=1), is_shadow=True, resumes_before=None
            )
            self._queue(
                partial(self._run_shadow, replace(apart, fused_namespace=""), answer, rehearse, compare)
            )

    def _queue(self, work: Callable[[], Awaitable[None]]) -> None:
        if len(self._waiting) >= MAX_WAITING:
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
