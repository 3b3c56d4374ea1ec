"""Forecasting time to first token under load, from the tokens that each request of a log computes."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.cache.costs import GPU_HOST_OVERHEAD, CostModel, ModelSizes, PrefillSize
from qcfuse_eval.planning import DISK_BYTES_PER_S, GPUSpec
from qcfuse_eval.tables import table

_MIN_SIMULATED_REQUESTS = 20_000
"""A shorter log is repeated, so that a queue has time to build up."""
_BISECTION_STEPS = 12
_SIDES = {"prefix": "a prefix cache alone", "fused": "fusion"}

Seconds = NDArray[np.float64]


class RequestWork(NamedTuple):
    """One request's work, without fusion and with it."""

    alone: PrefillSize
    """With a prefix cache alone."""
    fused: PrefillSize


class Queue(NamedTuple):
    """A simulated queue at one server that, like SGLang, prefills all waiting requests in one batch."""

    seconds: Seconds
    """The prefill time of each request."""
    rows: NDArray[np.float64]
    """The tokens that each request computes."""
    batch_rows: int
    """The most tokens in a batch. A request that does not fit continues in the next batch."""

    @classmethod
    def of(
        cls,
        works: Sequence[PrefillSize],
        ordinary: CostModel,
        fusing: CostModel,
        read_bytes_per_s: float,
        batch_rows: int,
    ) -> "Queue":
        """Cost each request as the planner would: fused only where that is quicker than a full prefill."""

        def prefill(work: PrefillSize) -> tuple[float, float]:
            options = [(ordinary.full(work), work.end - work.start + 0.0)]
            if work.loaded:
                read_s = work.loaded * fusing.sizes.stored_token_bytes / read_bytes_per_s
                options.append((fusing.fused(fusing.probe(work), fusing.recompute(work), read_s), work.rows))
            return min(options)

        seconds, rows = np.array(list(map(prefill, works))).T
        return cls(seconds, rows, batch_rows)

    def ttft_s(self, arrivals: Seconds) -> Seconds:
        """Each request's TTFT, given the arrival times. A batch's first tokens all come when it ends."""
        waiting = deque(zip(arrivals.tolist(), self.seconds.tolist(), self.rows.tolist(), strict=True))
        ends, now = list[float](), -math.inf
        while waiting:
            began = now = max(now, waiting[0][0])
            room: float = self.batch_rows
            finished = 0
            while waiting and waiting[0][0] <= began and room > 0:
                arrival, seconds, rows = waiting.popleft()
                share = min(1, room / rows)
                now, room, finished = now + share * seconds, room - rows, finished + (share == 1)
                if share < 1:
                    waiting.appendleft((arrival, (1 - share) * seconds, -room))
            ends += [now] * finished
        return np.array(ends) - arrivals

    def max_rate(self, host_s: Seconds, bound_s: float) -> float:
        """The most requests a second, arriving at random, at which 99% have a TTFT within the bound."""
        count = max(_MIN_SIMULATED_REQUESTS, len(self.seconds))
        queue = Queue(np.resize(self.seconds, count), np.resize(self.rows, count), self.batch_rows)
        arrivals, host_s = np.random.default_rng(0).exponential(size=count).cumsum(), np.resize(host_s, count)
        low, high = 0.0, 1 / self.seconds.mean()
        for _ in range(_BISECTION_STEPS):
            rate = (low + high) / 2
            is_within = np.percentile(queue.ttft_s(arrivals / rate) + host_s, 99) <= bound_s
            low, high = (rate, high) if is_within else (low, rate)
        return float(low)


def forecast(
    served: Sequence[RequestWork], arrivals: Sequence[float], sizes: ModelSizes, card: GPUSpec, bound_s: float
) -> dict[str, Any]:
    """Forecast TTFT and the highest rate on one GPU, with a prefix cache alone and with fusion."""
    result: dict[str, Any] = {"ttft_bound_ms": 1000 * bound_s}
    costs, total_s = CostModel(sizes, card.compute(sizes), GPU_HOST_OVERHEAD), {}
    for side, works in zip(_SIDES, zip(*served, strict=True), strict=True):
        queue = Queue.of(works, costs, costs, DISK_BYTES_PER_S, card.batch_rows)
        host_s = np.array([work.end * costs.host.token_s for work in works])
        ttft_ms = 1000 * (queue.ttft_s(np.array(arrivals, float)) + host_s)
        total_s[side] = float((queue.seconds + host_s).sum())
        result[side] = {
            "median_ttft_ms": float(np.median(ttft_ms)),
            "p99_ttft_ms": float(np.percentile(ttft_ms, 99)),
            "most_requests_per_s": queue.max_rate(host_s, bound_s),
        }
    return result | {"time_gain": total_s["prefix"] / total_s["fused"]}


def describe(result: Mapping[str, Any]) -> str:
    columns = {"with": "{}", "median TTFT ms": "{:,.0f}", "99th percentile": "{:,.0f}"}
    rows = [(wording, *result[side].values()) for side, wording in _SIDES.items()]
    return (
        f"This is a forecast for one {result['gpu'].upper()} that does nothing but prefill. The last column "
        f"keeps 99% of first tokens within {result['ttft_bound_ms']:,.0f} ms.\n\n"
        f"{table(columns | {'most requests a second': '{:,.1f}'}, rows)}\n"
    )
