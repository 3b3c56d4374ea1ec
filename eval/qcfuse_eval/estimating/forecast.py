"""From the tokens that each request of a log computes, to its time to first token under load."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.kv.planning.costs import Costs, Work
from qcfuse_eval.report import table

_SIMULATED = 20_000
"""A shorter log is repeated, so that a queue has time to build up."""
_HALVINGS = 20
_SIDES = {"prefix": "a prefix cache alone", "fused": "fusion"}

Seconds = NDArray[np.float64]


class Served(NamedTuple):
    """One request's work."""

    alone: Work
    """With a prefix cache alone."""
    fused: Work


def _prefill_s(costs: Costs, work: Work, read_bytes_per_s: float) -> float:
    """The planner loads KV only where that is quicker."""
    ordinary_s = costs.full(work)
    if not work.loaded:
        return ordinary_s
    read_s = work.loaded * costs.sizes.stored_token_bytes / read_bytes_per_s
    return min(ordinary_s, costs.fused(costs.probe(work), costs.recompute(work), read_s))


def queued_s(arrivals: Seconds, prefills: Seconds) -> Seconds:
    """Each request's wait and prefill, where they are prefilled one at a time in order of arrival."""
    before = prefills.cumsum() - prefills
    return np.asarray(np.maximum.accumulate(arrivals - before) + before + prefills - arrivals)


def most_rate(prefills: Seconds, host_s: Seconds, bound_s: float) -> float:
    """In requests a second, arriving at random, of which 99% get their first token within the bound."""
    count = max(_SIMULATED, len(prefills))
    prefills, host_s = np.resize(prefills, count), np.resize(host_s, count)
    arrivals, low, high = np.random.default_rng(0).exponential(size=count).cumsum(), 0.0, 1 / prefills.mean()
    for _ in range(_HALVINGS):
        rate = (low + high) / 2
        is_within = np.percentile(queued_s(arrivals / rate, prefills) + host_s, 99) <= bound_s
        low, high = (rate, high) if is_within else (low, rate)
    return float(low)


def forecast(
    served: Sequence[Served], arrivals: Sequence[float], costs: Costs, read_bytes_per_s: float, bound_s: float
) -> dict[str, Any]:
    result: dict[str, Any] = {"ttft_bound_ms": 1000 * bound_s}
    for side, works in zip(_SIDES, zip(*served, strict=True), strict=True):
        prefills = np.array([_prefill_s(costs, work, read_bytes_per_s) for work in works])
        host_s = np.array([work.end * costs.host.token_s for work in works])
        ttft_ms = 1000 * (queued_s(np.array(arrivals, float), prefills) + host_s)
        result[side] = {
            "median_ttft_ms": float(np.median(ttft_ms)),
            "p99_ttft_ms": float(np.percentile(ttft_ms, 99)),
            "most_requests_per_s": most_rate(prefills, host_s, bound_s),
        }
    return result


def describe(result: Mapping[str, Any]) -> str:
    columns = {"with": "{}", "median TTFT ms": "{:,.0f}", "99th percentile": "{:,.0f}"}
    rows = [(wording, *result[side].values()) for side, wording in _SIDES.items()]
    return (
        f"This is a forecast for one {result['gpu'].upper()} that does nothing but prefill. The last column "
        f"keeps 99% of first tokens within {result['ttft_bound_ms']:,.0f} ms.\n\n"
        f"{table(columns | {'most requests a second': '{:,.1f}'}, rows)}\n"
    )
