"""Auditing fusion: scoring a sample of answers both fused and with a full prefill, in idle time."""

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
from qcfuse.monitoring.controller import RatioController
from qcfuse.monitoring.metrics import Metrics, method_label
from qcfuse.outputs import PrefillInfo
from qcfuse.prompt.tokens import Span
from qcfuse.request import RECOMPUTE_ALL, Ratio, Request, SamplingParams
from qcfuse.utils.hashing import digest

log = logging.getLogger(__name__)


MAX_WAITING = 16
AUDITED_TOKENS = 32
_MIN_REST = 1e-6  # A leftover probability below this is mostly rounding error.


class Comparison(NamedTuple):
    """How far a fused answer's distributions were from a full prefill's."""

    divergence: float  # KL(full prefill || fused) in nats, averaged over the answer's positions.
    tokens: int
    same: int  # The number of positions at which both have the same top token.


def _reused_runs(request: Request, prefill: PrefillInfo) -> Iterator[Span]:
    computed = {*prefill.recomputed, *range(prefill.cached_prefix)}
    for span in request.prompt.spans:
        for exact, run in groupby(range(span.start, span.end), computed.__contains__):
            if not exact:
                start, *rest = run
                yield Span(span.chunk, start, span.first + start - span.start, 1 + len(rest))


def audit_request(request: Request, prefill: PrefillInfo, answer: Sequence[int]) -> Request:
    """A request that repeats the same fusion to score the answer's start, whatever has been cached since."""
    scored = tuple(answer[:AUDITED_TOKENS])
    again = replace(request, scored=scored, sampling=SamplingParams(max_tokens=1), on_miss="inline")
    missed = request.on_miss == "background" and not all(prefill.found)
    if prefill.fused and (missed or (prefill.plan and prefill.plan.computed)):
        # Some passages were computed in place, so list exactly the tokens whose KV was reused.
        if not (spans := tuple(_reused_runs(request, prefill))):
            selector = request.selector if prefill.resumed else None
            return replace(again, selector=selector, ratio=RECOMPUTE_ALL)
        return replace(again, prompt=replace(request.prompt, spans=spans), ratio=Ratio(0.0))
    return again


def as_full_prefill(request: Request) -> Request:
    """The request as a full prefill, in a separate namespace so that its KV changes no later answer."""
    encode_params = replace(request.encode_params, namespace=digest(request.encode_params.namespace, "audit"))
    return replace(request, selector=None, fused_namespace="", encode_params=encode_params)


def require_fused(request: Request, prefill: PrefillInfo | None) -> None:
    if request.selector and prefill and not prefill.fused:
        raise EngineError(f"it could not be fused again: {prefill.fallback_reason}")


def compare(full: Tensor, fused: Tensor) -> Comparison:
    """Compare two [positions, vocabulary] log-probabilities. Tokens that either lacks are pooled as one."""
    listed = full.isfinite() & fused.isfinite()
    full_p, fused_p = (side.double().exp().where(listed, 0) for side in (full, fused))
    full_rest, fused_rest = ((1 - side.sum(1)).clamp(min=_MIN_REST) for side in (full_p, fused_p))
    divergence = (full_p * (full - fused)).where(listed, 0).sum(1)
    divergence += (full_rest * (full_rest / fused_rest).log()).where(~listed.all(1), 0)
    same = full.argmax(1) == fused.argmax(1)
    return Comparison(max(float(divergence.mean()), 0.0), len(full), int(same.sum()))


Compare = Callable[[Request], Awaitable[Comparison | None]]
"""Scores a request both ways. Returns None if text was removed meanwhile, as its KV must not come back."""


class ShadowPrefill(NamedTuple):
    """The result of a prefill that was run only to be measured."""

    prefill: PrefillInfo
    seconds: float


RunShadowPrefill = Callable[[Request], Awaitable[ShadowPrefill | None]]
"""Runs a shadow prefill, up to the first token. Returns None if text was removed meanwhile."""


class _Audit(NamedTuple):
    request: Request
    compare: Compare
    method: str | None  # None if the answer was not fused. Then only the controller gets the result.
    steered_ratio: float | None


class Auditor:
    """Samples requests and runs their audits one at a time. Token ids are kept only while an audit waits."""

    def __init__(self, metrics: Metrics, rate: float, controller: RatioController | None) -> None:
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
        """Sample a served request for an audit. `steered` says that the controller chose its ratio."""
        # At a high ratio the planner may fuse nothing, and the controller still needs audits to lower it.
        declined = steered and prefill.plan and not prefill.plan.loaded and all(prefill.found)
        if not (prefill.fused or declined) or not self._is_sampled():
            return
        method = method_label(request.selector.name) if request.selector and prefill.fused else None
        ratio = request.ratio.share if steered else None
        self._queue(
            partial(self._run, _Audit(audit_request(request, prefill, answer), compare, method, ratio))
        )

    def shadow(
        self, request: Request, answer: Sequence[int], rehearse: RunShadowPrefill, compare: Compare
    ) -> None:
        """Sample a request that a full prefill answered, to measure what fusing it as `request` would do."""
        if self._is_sampled():
            shadowed = replace(
                request, sampling=SamplingParams(max_tokens=1), is_shadow=True, look_alikes_start=None
            )
            self._queue(
                partial(self._run_shadow, replace(shadowed, fused_namespace=""), answer, rehearse, compare)
            )

    def _queue(self, work: Callable[[], Awaitable[None]]) -> None:
        if len(self._waiting) >= MAX_WAITING:
            self._metrics.audits_skipped.labels("queue_full").inc()
            return
        self._waiting.append(work)
        self._metrics.audits_waiting.inc()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())

    def _is_sampled(self) -> bool:
        """Sample at exactly `rate` over time, but randomly, so as not to lock on to a traffic pattern."""
        self._owed += self.rate
        sampled = random.random() < self._owed
        self._owed -= sampled
        return sampled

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
        if (result := await audit.compare(audit.request)) is None:
            self._metrics.audits_skipped.labels("passages_removed").inc()
            return
        if audit.method:
            self._metrics.record_audit(audit.method, *result)
        if self.controller and audit.steered_ratio is not None:
            self.controller.observe(audit.steered_ratio, result.divergence)

    async def _run_shadow(
        self, request: Request, answer: Sequence[int], run_prefill: RunShadowPrefill, compare: Compare
    ) -> None:
        # A request that is not fused gets a full prefill either way, so one run times both sides.
        fused = exact = await run_prefill(request if request.prompt.spans else as_full_prefill(request))
        if fused and fused.prefill.fused:
            exact = await run_prefill(as_full_prefill(request))
        if not (fused and exact):
            self._metrics.audits_skipped.labels("passages_removed").inc()
            return
        prefill, prompt = fused.prefill, request.prompt
        self._metrics.record_shadow(len(prompt.tokens), prefill.loaded(prompt), fused.seconds, exact.seconds)
        if request.selector and prefill.fused:
            again = audit_request(request, prefill, answer)
            await self._run(_Audit(again, compare, method_label(request.selector.name), None))
