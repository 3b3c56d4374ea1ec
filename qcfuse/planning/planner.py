"""Deciding, for one request, which cached spans to load and which to compute, and whether to fuse at all."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from qcfuse.fusion.seam import Model
from qcfuse.planning.costs import Costs, Work
from qcfuse.planning.rates import measure_compute, measure_copy
from qcfuse.planning.sizes import Sizes
from qcfuse.store.kv.readers import THREADS, Readers
from qcfuse.store.kv.source import Placed
from qcfuse.types import Plan

_LEAST_GAIN = 0.05
"""A plan that loads only some of the chunks must save this share of the time, as it is the least sure."""
_LEARNING_RATE = 0.3
_FORGETTING_RATE = 0.03


class Decision(NamedTuple):
    loaded: list[Placed]
    plan: Plan
    compute_s: float
    """What the cost model expects of the model's passes, before any correction."""


class Planner:
    """Compute is timed once, and then corrected by each request's real time. Reads are timed as they run."""

    def __init__(self, model: Model, sizes: Sizes, window: int, readers: Readers) -> None:
        self._model, self._sizes, self._window, self._readers = model, sizes, window, readers
        self.enabled = os.environ.get("QCFUSE_PLANNER") != "off"
        """Without it all that is cached is loaded, so that an answer does not depend on any rate."""
        self._corrections = {False: 1.0, True: 1.0}
        """Real over expected time, for an ordinary prefill and for a fused one."""

    @cached_property
    def costs(self) -> Costs:
        return Costs(self._sizes, measure_compute(self._model, self._sizes, self._window))

    @cached_property
    def _copy_rate(self) -> float:
        return math.inf if self._model.device.type == "cpu" else measure_copy(self._model.device)

    def warm_up(self) -> None:
        """Measure now, and not within the first request."""
        assert self.costs and self._copy_rate

    def decide(self, spans: Sequence[Placed], work: Work) -> Decision:
        """`work.loaded` is ignored. Every rank must call this, and reaches the same decision."""
        costs, ahead = self.costs, range(work.start, work.end)
        uses = Counter(span.entry for span in spans)  # An entry is read once for all its spans.
        own = [*self._corrections.values(), *(self._read_s(s.within(ahead)) / uses[s.entry] for s in spans)]
        shared = self._model.mean_over_ranks(torch.tensor(own, dtype=torch.float64)).tolist()
        for_full, for_fused, *reads = shared
        # Spare compute takes the spans that are slowest to read, and of those the earliest, which attend to
        # the fewest keys.
        sizes = [len(span.within(ahead).rows) for span in spans]
        order = sorted(range(len(spans)), key=lambda i: -float(f"{reads[i] / max(sizes[i], 1):.0e}"))
        options = []
        tokens, read_s = sum(sizes), sum(reads)
        for computed, index in enumerate(order):
            part = work._replace(loaded=tokens)
            probe_s, recompute_s = costs.probe(part), costs.recompute(part)
            total_s = costs.fused(for_fused * probe_s, for_fused * recompute_s, read_s)
            options.append(
                (total_s * (1 + _LEAST_GAIN * bool(computed)), total_s, computed, probe_s + recompute_s)
            )
            if total_s <= for_fused * probe_s + for_fused * recompute_s:  # Nothing waits for a read.
                break
            tokens, read_s = tokens - sizes[index], read_s - reads[index]
        cautious_s, fused_s, computed, compute_s = min(options)
        full_s = for_full * costs.full(work)
        loading = f"loading all {len(spans)} cached passages would take {1000 * sum(reads):,.0f} ms"
        if cautious_s >= full_s:
            computed, compute_s = len(spans), costs.full(work)
            times = f"{1000 * fused_s:,.0f} ms at best against {1000 * full_s:,.0f} ms"
            reason = f"fusion would lose: {times}, and {loading}"
        elif computed:
            reason = f"{loading}, so the compute that would wait for them takes {computed}"
        else:
            reason = f"{loading}, which is no bottleneck"
        loaded = [spans[index] for index in sorted(order[computed:])]
        plan = Plan(len(loaded), computed, 1000 * fused_s, 1000 * full_s, reason)
        return Decision(loaded, plan, compute_s)

    def observe(self, decision: Decision, compute_s: float) -> None:
        """Learn from the time that a decision's passes took, without their waits for the disk."""
        fused, corrections = bool(decision.loaded), self._corrections
        # One stall must not swing it far. The kind that did not run drifts along, so that a bad estimate of
        # it fades, and it gets another try.
        error = min(max(compute_s / decision.compute_s / corrections[fused], 0.5), 2)
        corrections[fused] *= error**_LEARNING_RATE
        corrections[not fused] *= error ** (_LEARNING_RATE / 2)
        corrections[not fused] *= (corrections[fused] / corrections[not fused]) ** _FORGETTING_RATE

    def _read_s(self, span: Placed) -> float:
        """A place from which nothing has been read yet counts as ample."""
        spec, place = span.entry.spec, span.entry.place
        if place == "device" or not span.rows:
            return 0.0
        rate = self._readers.rate(place) if place in THREADS else None
        return spec.tokens * spec.geometry.token_bytes / min(rate or math.inf, self._copy_rate)
