"""Decides, for one request, which cached spans to load, which to compute, and whether to fuse at all.

`Planner` times the machine once to set up the cost model, and `CostHistory` corrects that by real requests.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.cache.costs import (
    GPU_HOST_OVERHEAD,
    ComputeRates,
    CostModel,
    HostOverhead,
    ModelSizes,
    PrefillSize,
)
from qcfuse.cache.loader import PlacedEntry
from qcfuse.cache.transfer import READER_THREADS, ReaderPool, allocate_host_buffer
from qcfuse.fusion.attention import Repositioner, attention, quant_scales_of
from qcfuse.fusion.correction import token_features
from qcfuse.fusion.interface import KV, Model, synchronize_stream
from qcfuse.types import Plan
from qcfuse_kernels import RowLayout, Shift, place, uses_triton

_WEIGHT_BYTES = 2 * 10**8
_MIN_LAYERS = {"cpu": 1, "cuda": 4}
_FEW_ROWS = 24
_MANY_ROWS = {"cpu": 384, "cuda": 2048}
_COPY_BYTES = 64 << 20
_REPEATS = 3

_LEARNING_RATE = 0.5
_MAX_ERROR = 4
"""A measured error is clamped to this ratio, so that one stall cannot move an estimate far."""
_STALE_AFTER = 3
"""Once a kind of prefill has lost this often without being timed, its next timing replaces its estimate."""
_TRIAL_SHARE = 0.02
"""The share of the time that may be wasted on trials of the kind of prefill that seems slower."""
_EAGER_SHARE, _EAGER_LOSSES = 0.25, 12
"""Fusion has more to win, so its trials get this larger share for its first losses, and then ever less."""
_FIRST_TRIAL = 12
"""If no full prefill has been timed by the request of this number, that request runs as one."""

_MIN_GAIN = 0.05
"""A plan that loads only some chunks is the least certain, so it must save this share of the time."""
_MIN_TIMED_ROWS = 64


def layers_to_time(sizes: ModelSizes, device: torch.device) -> int:
    """How many layers to time: enough that their weights do not fit in the processor's cache."""
    enough = -(-_WEIGHT_BYTES // (sizes.layer_weights * sizes.kv_spec.dtype.itemsize))
    return min(sizes.kv_spec.layers, max(enough, _MIN_LAYERS[device.type]))


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(_REPEATS):
        started = perf_counter()
        work()
        synchronize_stream(device)
        times.append(perf_counter() - started)
    return min(times)


class _DummyPrefill:
    """Runs a request's kernels on made-up KV, in the memory of one layer."""

    def __init__(self, model: Model, kv_dtype: torch.dtype, tokens: int) -> None:
        self._model, one_layer, device = model, replace(model.kv_spec, layers=1), model.device
        self._pool, self._slots = one_layer.pool(tokens, device).layer(0), torch.arange(tokens, device=device)
        self._stored = KV(*(half.zero_() for half in one_layer.stored_as(kv_dtype).empty(tokens, device)))
        self._placements = Repositioner(model, self._slots).to(self._slots)[:1]

    def run(self, rows: int, layers: int) -> None:
        model, slots = self._model, self._slots[:rows]
        layout = RowLayout([torch.arange(rows)], [slots])

        def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
            if layer == layers:
                return None
            self._pool.write(slots, fresh)
            return attention(model, layer, queries, self._pool, layout)

        model.run(slots % 2, layout.positions, attend)

    def place(self, shift: Shift | None = None) -> None:
        place([self._stored], [self._pool], self._placements, shift, quant_scales_of(self._model, slice(1)))


@torch.inference_mode()
def compile_kernels(model: Model, kv_dtype: torch.dtype) -> None:
    """Compile all that a request may need: each kind of attention, and placing with or without a shift."""
    dummy, kv_spec = _DummyPrefill(model, kv_dtype, _FEW_ROWS), model.kv_spec
    dummy.run(_FEW_ROWS, kv_spec.layers)
    features = token_features(*[torch.arange(_FEW_ROWS, device=model.device)] * 3).to(kv_spec.dtype)
    dummy.place(Shift(features, *replace(kv_spec, layers=1).empty(features.shape[1], model.device)))
    dummy.place()


@torch.inference_mode()
def measure_compute(model: Model, sizes: ModelSizes, most_rows: int) -> ComputeRates:
    """Time the first layers on few rows and on many. Every rank must call it, and gets the same result."""
    device, layers = model.device, layers_to_time(sizes, model.device)
    many = max(2 * _FEW_ROWS, min(_MANY_ROWS[device.type], most_rows))
    dummy = _DummyPrefill(model, sizes.kv_dtype, many)
    works = partial(dummy.run, _FEW_ROWS, layers), partial(dummy.run, many, layers), dummy.place
    seconds = torch.tensor([_best_seconds(work, device) for work in works], dtype=torch.float64)
    few_s, many_s, place_s = model.mean_over_ranks(seconds).tolist()
    compute = ComputeRates.between(sizes, layers, (range(_FEW_ROWS), few_s), (range(many), many_s))
    return compute._replace(place_s=place_s / many)


def measure_copy(device: torch.device) -> float:
    """Measure the bytes a second that can be copied from CPU memory to `device`."""
    source = torch.from_numpy(allocate_host_buffer(_COPY_BYTES, device)).fill_(1)
    target = torch.empty_like(source, device=device)
    return _COPY_BYTES / _best_seconds(lambda: target.copy_(source), device)


class CostEstimate(NamedTuple):
    """One rank's correction of the cost model. The planner uses the mean over the ranks."""

    factor: float
    """The real time divided by the predicted time."""
    just_timed: float
    ever_timed: float


@dataclass
class _TimingRecord:
    factor: float | None = None
    just_timed: bool = False
    untimed: int = 0
    """How often this kind has seemed the slower since it was last timed."""
    losses: int = 0
    """How often in a row it has seemed the slower."""
    credit: float = 0.0
    """Progress towards its next trial, which runs at 1."""


def _size_class(rows: int) -> int:
    """Group prompts by powers of four, since an engine may run short ones in another way."""
    return (rows.bit_length() + 1) // 2


class CostHistory:
    """Tracks what full and fused prefills really cost, and schedules trials of the slower kind."""

    def __init__(self) -> None:
        self._records: dict[bool, dict[int, _TimingRecord]] = {
            kind: defaultdict(_TimingRecord) for kind in (False, True)
        }
        self._choices = 0

    def cost_estimate(self, fused: bool, rows: int) -> CostEstimate:
        """The correction for this size of prompt, or else for the nearest size that has been timed."""
        records, size = self._records[fused], _size_class(rows)
        known = [(abs(other - size), timed.factor) for other, timed in list(records.items()) if timed.factor]
        return CostEstimate(min(known)[1] if known else 1.0, records[size].just_timed, bool(known))

    def learn(self, fused: bool, rows: int, factor: float) -> None:
        record, before = self._records[fused][_size_class(rows)], self.cost_estimate(fused, rows).factor
        error = min(max(factor / before, 1 / _MAX_ERROR), _MAX_ERROR)
        record.factor = factor if record.untimed >= _STALE_AFTER else before * error**_LEARNING_RATE
        record.just_timed, record.untimed = True, 0

    def gets_trial(self, fused: bool, rows: int, belief: CostEstimate, slowdown: float) -> bool:
        """Whether to run this kind as a trial, although it seems `slowdown` times as slow.

        The answer depends only on what all ranks share, so they all give the same one.
        """
        winner, loser = (self._records[kind][_size_class(rows)] for kind in (not fused, fused))
        winner.losses, winner.credit = 0, 0.0
        winner.just_timed = loser.just_timed = False
        self._choices += 1
        loser.losses += 1
        loser.untimed += 1
        eager = _EAGER_SHARE * min(1, _EAGER_LOSSES / loser.losses) if fused else 0
        earned = max(eager, _TRIAL_SHARE) / max(slowdown - 1, 1)
        loser.credit = earned + (0 if belief.just_timed else loser.credit)
        if due := loser.credit >= 1 or not (fused or belief.ever_timed or self._choices % _FIRST_TRIAL):
            loser.credit = 0.0
        return due


class Decision(NamedTuple):
    loaded: list[PlacedEntry]
    plan: Plan
    compute_s: float
    """The predicted time of the fused passes, before any correction."""
    rows: int
    """How many tokens a full prefill would compute."""


class Planner:
    """Chooses the fastest plan for each request, from timings of the compute and of recent reads."""

    def __init__(self, model: Model, sizes: ModelSizes, window: int, readers: ReaderPool) -> None:
        self._model, self._sizes, self._window, self._readers = model, sizes, window, readers
        self.enabled = os.environ.get("QCFUSE_PLANNER") != "off"
        """If False, all cached KV is loaded, so that an answer does not depend on any timing."""
        self.cost_history = CostHistory()

    @cached_property
    def costs(self) -> CostModel:
        host = HostOverhead() if self._model.device.type == "cpu" else GPU_HOST_OVERHEAD
        return CostModel(self._sizes, measure_compute(self._model, self._sizes, self._window), host)

    @cached_property
    def _copy_rate(self) -> float:
        return math.inf if self._model.device.type == "cpu" else measure_copy(self._model.device)

    def warm_up(self) -> None:
        """Compile and measure now, so that the first request does not have to."""
        if uses_triton(self._model.device):
            compile_kernels(self._model, self._sizes.kv_dtype)
        assert self.costs and self._copy_rate

    def decide(self, spans: Sequence[PlacedEntry], work: PrefillSize) -> Decision:
        """Choose the spans to load, ignoring `work.loaded`. Every rank must call it, and all agree."""
        costs, window = self.costs, range(work.start, work.end)
        uses = Counter(span.entry for span in spans)  # An entry is read once for all its spans.
        local = [
            *self.cost_history.cost_estimate(False, len(window)),
            *self.cost_history.cost_estimate(True, len(window)),
        ]
        local += [self._read_s(span.within(window)) / uses[span.entry] for span in spans]
        means = self._model.mean_over_ranks(torch.tensor(local, dtype=torch.float64)).tolist()
        full, fused, reads = CostEstimate(*means[:3]), CostEstimate(*means[3:6]), means[6:]
        # Compute the spans that are slowest to read first, and of those the earliest: they see fewest keys.
        sizes = [len(span.within(window).rows) for span in spans]
        order = sorted(range(len(spans)), key=lambda i: -float(f"{reads[i] / max(sizes[i], 1):.0e}"))
        ranked = [(sizes[index], reads[index]) for index in order]
        cautious_s, fused_s, computed, compute_s = self._best_split(ranked, work, fused.factor)
        full_s = full.factor * costs.full(work)
        times = f"{1000 * fused_s:,.0f} ms at best against {1000 * full_s:,.0f} ms"
        loading = f"loading all {len(spans)} cached passages would take {1000 * sum(reads):,.0f} ms"
        if cautious_s < full_s:
            reason = f"{loading}, which is no bottleneck"
            if self.cost_history.gets_trial(False, len(window), full, full_s / cautious_s):
                computed = len(spans)
                reason = "the planner is timing an ordinary prefill, as it does now and then"
            elif computed:
                reason = f"{loading}, so the compute that would wait for them takes {computed}"
        elif self._might_win(ranked, work, full.factor) and self.cost_history.gets_trial(
            True, len(window), fused, cautious_s / full_s
        ):
            reason = f"the planner is timing fusion again, which seemed to lose: {times}"
        else:
            computed, reason = len(spans), f"fusion would lose: {times}, and {loading}"
        loaded = [spans[index] for index in sorted(order[computed:])]
        plan = Plan(len(loaded), computed, 1000 * fused_s, 1000 * full_s, reason)
        return Decision(loaded, plan, compute_s, len(window))

    def observe(self, decision: Decision, compute_s: float) -> None:
        """Learn from the time that a fused request's passes took, not counting waits for the disk."""
        self.cost_history.learn(True, decision.rows, max(compute_s, 1e-6) / decision.compute_s)

    def observe_full_prefill(self, windows: Sequence[range], seconds: float) -> None:
        """Learn from a full prefill by the engine, which computed one window for each request."""
        if "costs" in vars(self) and (rows := sum(map(len, windows))) >= _MIN_TIMED_ROWS:
            self.cost_history.learn(False, rows, seconds / self.costs.ordinary(windows))

    def _might_win(self, spans: Sequence[tuple[int, float]], work: PrefillSize, full_factor: float) -> bool:
        """Whether fusion could win if its passes proved fast. A short prompt or slow disk rules it out."""
        return self._best_split(spans, work, min(1, full_factor))[0] < full_factor * self.costs.full(work)

    def _best_split(
        self, spans: Sequence[tuple[int, float]], work: PrefillSize, factor: float
    ) -> tuple[float, float, int, float]:
        """Find how many of the first `spans`, each given as (tokens, read seconds), are best computed.

        Returns the time with a safety margin, the time, that count, and the passes' time without `factor`.
        """
        costs, options = self.costs, []
        tokens, read_s = sum(span[0] for span in spans), sum(span[1] for span in spans)
        for computed, (span_tokens, span_s) in enumerate(spans):
            part = work._replace(loaded=tokens)
            probe_s, recompute_s = costs.probe(part), costs.recompute(part)
            total_s = costs.fused(factor * probe_s, factor * recompute_s, read_s)
            options.append(
                (total_s * (1 + _MIN_GAIN * bool(computed)), total_s, computed, probe_s + recompute_s)
            )
            if total_s <= factor * probe_s + factor * recompute_s:  # Nothing waits for a read.
                break
            tokens, read_s = tokens - span_tokens, read_s - span_s
        return min(options)

    def _read_s(self, span: PlacedEntry) -> float:
        """The predicted time to read a span. Local storage that has not been timed counts as fast."""
        spec, place = span.entry.spec, span.entry.place
        if place == "device" or not span.rows:
            return 0.0
        rate = self._readers.rate(place) if place in READER_THREADS else None
        size = spec.tokens * spec.kv_spec.token_bytes + spec.kv_spec.summary_bytes
        return size / min(rate or math.inf, self._copy_rate)
