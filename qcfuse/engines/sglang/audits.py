"""In SGLang's HTTP server: auditing the fused answers of its own routes."""

import asyncio
import os
from collections.abc import Callable
from time import monotonic
from typing import Any

from torch import Tensor

from qcfuse.config import check_number
from qcfuse.engines.sglang import wire
from qcfuse.engines.sglang.endpoint import Endpoint
from qcfuse.errors import RequestError
from qcfuse.monitoring.auditor import Auditor, Rehearsal
from qcfuse.monitoring.controller import Controller, Target
from qcfuse.monitoring.divergence import Comparison, compare, require_fused, unfused
from qcfuse.request import Request
from qcfuse.turns import for_audits


def number(variable: str, default: float | None, low: float = 0, high: float = 1) -> Any:
    """From the environment."""
    if not (text := os.environ.get(variable)):
        return default
    try:
        value = float(text)
    except ValueError:
        raise RequestError(f"${variable} is {text!r}, which is not a number.") from None
    check_number(value, f"${variable}", low, high)
    return value


def controller_from_environment(ratio: float, least_ratio: float) -> Controller | None:
    """`ratio` is the default."""
    if not (tolerance := number("QCFUSE_AUDIT_TOLERANCE", None, 1e-6, 1e6)):
        return None
    if not number("QCFUSE_AUDIT_RATE", 0.0):
        raise RequestError("$QCFUSE_AUDIT_TOLERANCE needs audits. Set $QCFUSE_AUDIT_RATE too.")
    low = max(number("QCFUSE_MIN_RATIO", 0.05), least_ratio)
    return Controller(ratio, Target(tolerance, low, max(low, number("QCFUSE_MAX_RATIO", 0.8))))


class Audits:
    def __init__(self, endpoint: Endpoint, controller: Controller | None, era: Callable[[], str]) -> None:
        """`era` gives the store's present one."""
        self.shadow: float = number("QCFUSE_SHADOW", 0.0)
        self.auditor = Auditor(endpoint.metrics, self.shadow or number("QCFUSE_AUDIT_RATE", 0.0), controller)
        self._endpoint, self._era, self._busy_at = endpoint, era, 0.0
        self._turns = for_audits(self._idle_for)

    async def compare(self, keys: dict[str, Any], request: Request) -> Comparison | None:
        """`keys` lead to the prefix that the request itself was given."""
        self._busy_at = monotonic()
        fused, full = await self._score(request, keys), await self._score(unfused(request), {})
        return None if fused is None or full is None else await asyncio.to_thread(compare, full, fused)

    async def rehearse(self, request: Request) -> Rehearsal | None:
        self._busy_at = monotonic()
        async with self._turns.step(""):
            if self._era() != request.era:
                return None
            started = monotonic()
            first, *_ = [frame async for frame in self._endpoint.run(wire.Generate(request=request))]
        assert first.report and first.report.prefill
        return Rehearsal(first.report.prefill, monotonic() - started)

    async def _score(self, request: Request, keys: dict[str, Any]) -> Tensor | None:
        async with self._turns.step(""):
            if self._era() != request.era:
                return None
            job = wire.Generate(request=request, likeliest=wire.AUDITED_LIKELIEST)
            prefill, logprobs = [frame async for frame in self._endpoint.run(job, **keys)][-1].scores(request)
        require_fused(request, prefill)
        return logprobs

    def _idle_for(self, seconds: float) -> bool:
        if self._endpoint.is_busy():
            self._busy_at = monotonic()
        return monotonic() - self._busy_at >= seconds
