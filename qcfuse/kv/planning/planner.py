"""Deciding, for one request, which cached spans to load and which to compute, and whether to fuse at all."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from qcfuse.fusion.seam import Model
from qcfuse.kv.planning.costs import HOST_FLOOR, Costs, Host, Work
from qcfuse.kv.planning.experience import Belief, Experience
from qcfuse.kv.planning.rates import compile_kernels, measure_compute, measure_copy
from qcfuse.kv.planning.sizes import Sizes
from qcfuse.kv.readers import THREADS, Readers
from qcfuse.kv.source import Placed
from qcfuse.types import Plan
from qcfuse_kernels import uses_triton

_LEAST_GAIN = 0.05
"""A plan that loads only some of the chunks must save this share of the time, as it is the least sure."""
_FEWEST_TIMED_ROWS = 64


class Decision(NamedTuple):
    loaded: list[Placed]
    plan: Plan
    compute_s: float
    """What the cost model expects of the fused passes, before any correction."""
    rows: int
    """Those of an ordinary prefill."""


class Planner:
    """Compute is timed once, and then corrected by each request's real time. Reads are timed as they run."""

    def __init__(self, model: Model, sizes: Sizes, window: int, readers: Readers) -> None:
        self._model, self._sizes, self._window, self._readers = model, sizes, window, readers
        self.enabled = os.environ.get("QCFUSE_PLANNER") != "off"
        """Without it all that is cached is loaded, so that an answer does not depend on any rate."""
        self.experience = Experience()

    @cached_property
    def costs(self) -> Costs:
        host = Host() if self._model.device.type == "cpu" else HOST_FLOOR
        return Costs(self._sizes, measure_compute(self._model, self._sizes, self._window), host)

    @cached_property
    def _copy_rate(self) -> float:
        return math.inf if self._model.device.type == "cpu" else measure_copy(self._model.device)

    def warm_up(self) -> None:
        """Compile and measure now, and not within the first request."""
        if uses_triton(self._model.device):
            compile_kernels(self._model, self._sizes.kv_dtype)
        assert self.costs and self._copy_rate

    def decide(self, spans: Sequence[Placed], work: Work) -> Decision:
        """`work.loaded` is ignored. Every rank must call this, and reaches the same decision."""
        costs, ahead = self.costs, range(work.start, work.end)
        uses = Counter(span.entry for span in spans)  # An entry is read once for all its spans.
        own = [*self.experience.belief(False, len(ahead)), *self.experience.belief(True, len(ahead))]
        own += [self._read_s(span.within(ahead)) / uses[span.entry] for span in spans]
        shared = self._model.mean_over_ranks(torch.tensor(own, dtype=torch.float64)).tolist()
        of_full, of_fused, reads = Belief(*shared[:3]), Belief(*shared[3:6]), shared[6:]
        # Spare compute takes the spans that are slowest to read, and of those the earliest, which attend to
        # the fewest keys.
        sizes = [len(span.within(ahead).rows) for span in spans]
        order = sorted(range(len(spans)), key=lambda i: -float(f"{reads[i] / max(sizes[i], 1):.0e}"))
        ranked = [(sizes[index], reads[index]) for index in order]
        cautious_s, fused_s, computed, compute_s = self._best_split(ranked, work, of_fused.factor)
        full_s = of_full.factor * costs.full(work)
        times = f"{1000 * fused_s:,.0f} ms at best against {1000 * full_s:,.0f} ms"
        loading = f"loading all {len(spans)} cached passages would take {1000 * sum(reads):,.0f} ms"
        if cautious_s < full_s:
            reason = f"{loading}, which is no bottleneck"
            if self.experience.gets_trial(False, len(ahead), of_full, full_s / cautious_s):
                computed, reason = (
                    len(spans),
                    "the planner is timing an ordinary prefill, as it does now and then",
                )
            elif computed:
                reason = f"{loading}, so the compute that would wait for them takes {computed}"
        elif self._might_win(ranked, work, of_full.factor) and self.experience.gets_trial(
            True, len(ahead), of_fused, cautious_s / full_s
        ):
            reason = f"the planner is timing fusion again, which seemed to lose: {times}"
        else:
            computed, reason = len(spans), f"fusion would lose: {times}, and {loading}"
        loaded = [spans[index] for index in sorted(order[computed:])]
        plan = Plan(len(loaded), computed, 1000 * fused_s, 1000 * full_s, reason)
        return Decision(loaded, plan, compute_s, len(ahead))

    def observe(self, decision: Decision, compute_s: float) -> None:
        """Learn from the time that a fused request's passes took, without their waits for the disk."""
        self.experience.learn(True, decision.rows, max(compute_s, 1e-6) / decision.compute_s)

    def observe_ordinary(self, windows: Sequence[range], seconds: float) -> None:
        """Learn from one of the engine's own prefills, of these positions of each request."""
        if "costs" in vars(self) and (rows := sum(map(len, windows))) >= _FEWEST_TIMED_ROWS:
            self.experience.learn(False, rows, seconds / self.costs.ordinary(windows))

    def _might_win(self, spans: Sequence[tuple[int, float]], work: Work, full_factor: float) -> bool:
        """If fusion's passes proved quick. A trial cannot help a prompt that is too short, or a slow disk."""
        return self._best_split(spans, work, min(1, full_factor))[0] < full_factor * self.costs.full(work)

    def _best_split(
        self, spans: Sequence[tuple[int, float]], work: Work, factor: float
    ) -> tuple[float, float, int, float]:
        """How many of the first `spans`, each as its tokens and its time to read, are best computed.

        Returns the time with a margin, the time, that number, and the passes' time without the `factor`.
        """
        costs, options = self.costs, []
        tokens, read_s = sum(span[0] for span in spans), sum(span[1] for span in spans)
        for computed, (own_tokens, own_s) in enumerate(spans):
            part = work._replace(loaded=tokens)
            probe_s, recompute_s = costs.probe(part), costs.recompute(part)
            total_s = costs.fused(factor * probe_s, factor * recompute_s, read_s)
            options.append(
                (total_s * (1 + _LEAST_GAIN * bool(computed)), total_s, computed, probe_s + recompute_s)
            )
            if total_s <= factor * probe_s + factor * recompute_s:  # Nothing waits for a read.
                break
            tokens, read_s = tokens - own_tokens, read_s - own_s
        return min(options)

    def _read_s(self, span: Placed) -> float:
        """A local place from which nothing has been read yet counts as ample."""
        spec, place = span.entry.spec, span.entry.place
        if place == "device" or not span.rows:
            return 0.0
        rate = self._readers.rate(place) if place in THREADS else None
        size = spec.tokens * spec.geometry.token_bytes + spec.geometry.summary_bytes
        return size / min(rate or math.inf, self._copy_rate)
