"""The path of a fused request, on either engine: look up, probe, select, recompute.

An engine calls `Pipeline.run` once for each forward pass, with a `FusionTask` and a `PrefillWindow` for each
request. The window holds the positions that a full prefill would compute in that pass. On the embedded engine
one window covers the prompt, while SGLang batches requests and may split a long prompt over several passes.
All tensor-parallel ranks make the same calls here, and reach the same decisions.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar, cast

import torch
from torch import Tensor

from qcfuse.cache.costs import PrefillSize
from qcfuse.cache.loader import PlacedEntry
from qcfuse.cache.planner import Decision, Planner
from qcfuse.cache.transfer import IODeadline
from qcfuse.engines.chunk_store import ChunkStore, PinnedEntries
from qcfuse.errors import RequestError
from qcfuse.fusion.correction import Correction, CorrectionLookup, PromptCorrection
from qcfuse.fusion.hybrid import select_whole_spans
from qcfuse.fusion.interface import CachedPrompt, KVPool, KVSource, as_ids
from qcfuse.fusion.lora import read_adapter
from qcfuse.fusion.method_api import Selector, overrides
from qcfuse.fusion.probe import BatchedProbe, can_batch_probe
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.refresh import DecodeRecomputer
from qcfuse.fusion.select import ScoredPrompt, Selection, make_plan, score, select
from qcfuse.outputs import PrefillInfo
from qcfuse.prompt.tokens import Prompt
from qcfuse.request import Request
from qcfuse.store.kv_files import CorruptEntry
from qcfuse.utils.trace import Trace
from qcfuse_kernels import uses_triton

T = TypeVar("T")
FusedPass = tuple[list[PrefillWindow], Tensor | None]
"""The result of a fused pass: the windows as they were computed, and their rows' final hidden states."""

LOOK_ALIKES_REASON = "the passages look too much alike to be fused safely"
MAX_FORCED_SHARE = 0.6
"""If more than this share of the context tokens is forced, fusing the rest would save nothing."""
_HOOKS_NEEDING_SCORES = ("correct_kv", "recompute_while_decoding")
"""A method with one of these hooks scores the tokens even at ratio 0."""
_SHORT_PREFIX_CPU, _SHORT_PREFIX_GPU = 32, 256
"""Running this many prefix tokens through the probe's layers costs about as much as a separate pass."""


@dataclass(eq=False)
class FusionTask:
    """The state of one request in the pipeline. On SGLang it may last for several forward passes."""

    request: Request
    trace: Trace
    cached_prefix: int
    """How many leading tokens the prefix cache supplied. With `resumed`, some of that KV is fused."""
    outputs_from: int
    """The first position whose final hidden state the engine needs, as in `PrefillWindow`."""
    resumed: bool = False

    # What the pipeline finds and decides, in that order.
    correction: Correction | None = None
    ratio: float = 0.0
    pinned_entries: PinnedEntries | None = None
    decision: Decision | None = None
    spans_to_load: list[PlacedEntry] | None = None
    """The spans whose KV will come from the store, or None while that is undecided."""
    source: KVSource | None = None
    prompt_correction: PromptCorrection | None = None
    selection: Selection | None = None

    # The outcome.
    fallback_reason: str | None = None
    fused: bool = False
    """Whether any of the request's KV in the pool came from the store."""
    repaired: bool = False
    """Whether a corrupt entry forced a retry, which makes the timing useless to the planner."""
    waited_s: float = 0.0
    skipped_rows: int = 0
    """How many of its rows SGLang's scheduler left out of the batch's token budget."""

    @cached_property
    def prompt(self) -> Prompt:
        """The request's prompt, with only the spans that lie beyond the cached prefix."""
        return self.request.prompt.after_prefix(self.cached_prefix)

    @cached_property
    def _reused(self) -> Tensor:
        return torch.zeros(len(self.prompt.tokens), dtype=torch.bool)

    @property
    def adapted(self) -> range:
        """The positions to which the method's row adapter applies. At ratio 1 it is off, to stay exact."""
        selector, prompt = self.request.selector, self.prompt
        is_on = selector and selector.row_adapter and prompt.spans and self.request.ratio.share < 1
        return range(prompt.extent.start, len(prompt.tokens)) if is_on else range(0)

    def fall_back(self, reason: str) -> None:
        """Give up fusion for a full prefill. Only the first reason is kept."""
        self.fallback_reason = self.fallback_reason or reason

    def needs_fusion(self, positions: range) -> bool:
        """Whether fusion might give any of these positions other KV than a full prefill would."""
        extent = self.adapted or self.prompt.extent
        return not self.fallback_reason and positions.start < extent.stop and positions.stop > extent.start

    def min_skipped_rows(self, positions: range) -> int:
        """A lower bound on how many of these positions will not run through the model."""
        spans = self.spans_to_load or ()
        forced = len(self.request.forced_positions)
        recomputed = round(self.ratio * sum(len(span.rows) for span in spans)) + forced
        return max(0, sum(len(span.within(positions).rows) for span in spans) - recomputed)

    def record(self, window: PrefillWindow, waited_s: float) -> None:
        """Record a fused pass that succeeded, and how long it waited for the disk."""
        self.waited_s += waited_s
        rows = window.rows
        self._reused[window.positions.start : window.positions.stop] = True
        self._reused[rows[rows < len(self._reused)]] = False
        self.fused = True
        self.trace.end_phase("recompute")

    def decode_recomputer(self) -> DecodeRecomputer | None:
        """After the prefill, return a `DecodeRecomputer` if the method also recomputes while decoding."""
        if not (self.fused and self.request.recomputes_while_decoding):
            return None
        assert self.request.selector and self.source and self.selection and self.selection.scores is not None
        stale, tokens = self._reused[self.source.positions], as_ids(self.prompt.tokens)
        return DecodeRecomputer(
            self.request.selector, tokens, self.source.positions[stale], self.selection.scores[stale]
        )

    def outcome(self) -> PrefillInfo:
        """Summarise the finished prefill for the request's stats."""
        if not self.fused and not self.resumed:
            self.fall_back("the prefix cache held the passages' exact KV")
        context = as_ids(self.prompt.context)
        return PrefillInfo(
            recomputed=context[~self._reused[context]].tolist(),
            fused=self.fused or self.resumed,
            ratio=self.selection.ratio if self.fused and self.selection else None,
            resumed=self.resumed,
            selection_rows=self.selection.cost_in_rows if self.selection else 0.0,
            cached_prefix=self.cached_prefix,
            found=self.pinned_entries.found if self.pinned_entries else (),
            fallback_reason=self.fallback_reason,
            plan=self.decision.plan if self.decision else None,
        )


def _share_probes(prompts: Mapping[FusionTask, CachedPrompt]) -> dict[FusionTask, BatchedProbe]:
    """Give each task a probe, shared between tasks that are expected to ask for the same layers."""
    keys: list[object] = []
    groups: dict[int, list[FusionTask]] = defaultdict(list)
    for task, prompt in prompts.items():
        request, end = task.request, prompt.question_start + len(prompt.question)
        settings = request.selector, request.critical_layers, request.correction
        keys.append(key := settings if can_batch_probe(prompt.model, end) else task)
        groups[keys.index(key)].append(task)
    probes: dict[FusionTask, BatchedProbe] = {}
    for group in groups.values():
        selector = cast(Selector, group[0].request.selector)
        probes |= dict.fromkeys(group, BatchedProbe([prompts[task] for task in group], selector.anchor_rule))
    return probes


@dataclass(frozen=True)
class Pipeline:
    """Runs fused prefills with one model and its chunk store, and writes their KV into `pool`."""

    store: ChunkStore
    corrections: CorrectionLookup
    pool: KVPool
    planner: Planner
    io_deadline: IODeadline

    def run(self, full_windows: Sequence[PrefillWindow], tasks: Sequence[FusionTask]) -> FusedPass | None:
        """Run one fused pass over `full_windows`, the windows that a full prefill would compute.

        Returns None if any task cannot be fused after all, and the engine must then run the pass itself. The
        device may still be working when this returns.
        """
        fused = self._retry_on_corruption(lambda: self._fuse(full_windows, tasks), tasks)
        for task, window in zip(tasks, fused[0] if fused else (), strict=False):
            if window.source:
                task.record(window, self.io_deadline.waited_s / len(tasks))
        return fused

    def _fuse(self, full_windows: Sequence[PrefillWindow], tasks: Sequence[FusionTask]) -> FusedPass | None:
        windows = list(full_windows)
        to_fuse = {
            index: task for index, task in enumerate(tasks) if task.needs_fusion(windows[index].positions)
        }
        for task in to_fuse.values():  # Look up.
            if task.spans_to_load is None:
                self._look_up(task, may_encode=True)
        if not to_fuse or not all(task.spans_to_load for task in to_fuse.values()):
            return None
        prompts: dict[FusionTask, CachedPrompt] = {}
        for index, task in to_fuse.items():
            if task.selection is None:
                windows[index], prompts[task] = self._prepare_probe(task, windows[index])
        probes = _share_probes({task: prompt for task, prompt in prompts.items() if task.selection is None})
        for task, probe in probes.items():  # Probe and select.
            task.selection = self._select(task, prompts[task], probe)
        for index, task in to_fuse.items():
            windows[index] = self._plan_window(task, windows[index])
        if self._any_rank_failed():
            return None
        for task in to_fuse.values():
            task.trace.restart_clock()
        return windows, recompute(  # Recompute.
            self.store.model, self.pool, windows, watch=tasks[min(to_fuse)].trace.mark_layer
        )

    def _look_up(self, task: FusionTask, *, may_encode: bool) -> None:
        """Pin the task's entries, and decide its ratio and which spans to load, or make it fall back."""
        request, prompt = task.request, task.prompt
        task.trace.restart_clock()
        if request.correction:
            task.correction = self.corrections(request.correction, request.encode_params.primer)
        task.ratio = request.ratio.effective(len(prompt.context), corrected=bool(task.correction))
        pinned = task.pinned_entries = task.pinned_entries or PinnedEntries.take(
            self.store, prompt, request.encode_params, self.io_deadline
        )
        task.trace.end_phase("lookup")
        if self._any_rank_failed():
            return
        if request.on_miss == "inline" and pinned.missing:
            if not may_encode:
                return
            pinned.encode_missing()
            task.trace.end_phase("encode")
        forced = request.forced_positions
        forced_share = (len(forced) - bisect_left(forced, task.cached_prefix)) / len(prompt.context)
        if forced_share > MAX_FORCED_SHARE:
            task.fall_back(LOOK_ALIKES_REASON)
        elif not pinned.placed:
            task.fall_back("no whole passage was cached" if any(pinned.found) else "no passage was cached")
        elif request.on_miss == "inline" or not self.planner.enabled:
            task.spans_to_load = pinned.placed
        else:
            ranker = task.correction and task.correction.ranker
            depth = max(ranker.layers.tolist() if ranker else request.critical_layers, default=0)
            share = min(task.ratio + forced_share, 1)
            work = PrefillSize(task.cached_prefix, len(prompt.tokens), len(prompt.question), 0, share, depth)
            task.decision = self.planner.decide(pinned.placed, work)
            task.spans_to_load = task.decision.loaded
            if not task.spans_to_load:
                task.fall_back(task.decision.plan.reason)
                pinned.sample_reads()
        task.trace.end_phase("lookup")

    def _prepare_probe(self, task: FusionTask, window: PrefillWindow) -> tuple[PrefillWindow, CachedPrompt]:
        """Open the task's cached KV for a probe, and return the rest of the window and the probe's input.

        If the ratio selects no token, the selection is set here and no probe runs. The probe attends to the
        prefix, so any uncached part of that is computed first. A short one instead runs inside the probe and
        again with the other rows, which costs less than a separate pass.
        """
        assert task.pinned_entries and task.spans_to_load
        task.trace.restart_clock()
        model, prompt, tokens = self.store.model, task.prompt, as_ids(task.prompt.tokens)
        source = task.source = task.pinned_entries.source(task.spans_to_load, task.trace)
        needs_scores = any(overrides(task.request.selector, hook) for hook in _HOOKS_NEEDING_SCORES)
        if round(task.ratio * len(source.positions)) == 0 and not needs_scores:
            task.selection = Selection(source.positions[:0], task.ratio)
        uncached = range(window.positions.start, prompt.extent.start)
        can_share = can_batch_probe(model, prompt.extent.stop + len(prompt.question))
        is_short = len(uncached) <= (_SHORT_PREFIX_GPU if uses_triton(model.device) else _SHORT_PREFIX_CPU)
        will_probe, fits_in_probe = task.selection is None, can_share and is_short
        if uncached and (model.is_hybrid or (will_probe and not fits_in_probe)):
            recompute(model, self.pool, [replace(window, positions=uncached)], kv_only=True)
            window = replace(window, positions=range(uncached.stop, window.positions.stop))
            task.trace.end_phase("prefix")
        if task.correction:
            task.prompt_correction = task.correction.for_prompt(tokens, source.positions, source.offsets)
        task.trace.end_phase("select")
        # The probe gets the whole prompt, since under chunked prefill the question is in a later window.
        return window, CachedPrompt(
            model,
            self.pool,
            prefix_slots=window.slots[: min(window.positions.start, uncached.stop)],
            prefix_length=uncached.stop,
            tokens=tokens,
            question=as_ids(prompt.question),
            question_start=prompt.extent.stop,
            source=source,
            trace=task.trace,
            state=(window.states or {}).get(window.positions.start, {}),
        )

    def _select(self, task: FusionTask, prompt: CachedPrompt, probe: BatchedProbe) -> Selection:
        assert task.request.selector
        scored, trace = self._score(task, prompt, probe), task.trace
        if trace.observe and not self.io_deadline.failure:
            trace.end_phase("select")
            trace.observe(scored)
            trace.restart_clock()
        selection = select(task.request.selector, scored, task.ratio)
        trace.end_phase("select")
        return selection

    def _score(self, task: FusionTask, prompt: CachedPrompt, probe: BatchedProbe) -> ScoredPrompt:
        assert task.request.selector
        task.trace.restart_clock()
        return score(
            task.request.selector, prompt, task.request.critical_layers, task.prompt_correction, probe
        )

    def _plan_window(self, task: FusionTask, window: PrefillWindow) -> PrefillWindow:
        """Return the window with a plan that leaves out the rows whose KV the store supplies."""
        model, selection, selector = self.store.model, task.selection, task.request.selector
        assert task.source and selection and selector
        task.trace.restart_clock()
        # If SGLang has retracted the request, the window also covers the answer so far.
        length = max(window.positions.stop, len(task.prompt.tokens))
        forced = as_ids(task.request.forced_positions)
        computed = torch.cat([selection.positions, forced])
        if model.is_hybrid:
            if selection.depths is not None:
                raise RequestError(
                    f"Method {selector.name!r} has a layer budget, which a hybrid cannot follow."
                )
            if task.request.recomputes_while_decoding:
                raise RequestError(
                    f"Method {selector.name!r} recomputes while decoding, which a hybrid cannot."
                )
            computed = select_whole_spans(
                [span.positions for span in task.source.cached_spans()], selection.positions, forced
            )
        plan = make_plan(length, task.source.positions, computed)
        if selection.depths is not None:
            depths = torch.full((length,), model.kv_spec.layers)
            depths[selection.positions], depths[forced] = selection.depths, model.kv_spec.layers
            window = replace(window, depths=depths)
        if selector.row_adapter and task.adapted:
            adapter = read_adapter(selector.row_adapter, selector.name, model)
            window = replace(window, adapter=adapter, adapted=task.adapted)
        task.trace.end_phase("select")
        return replace(
            window,
            plan=plan,
            source=task.source,
            outputs_from=task.outputs_from,
            override_kv=selection.override_kv,
            correction=task.prompt_correction,
        )

    def prepare(self, task: FusionTask) -> None:
        """Do the look-up before the task is batched. It stays undecided if misses must be encoded first."""
        self._retry_on_corruption(lambda: self._look_up(task, may_encode=False), [task])

    def inspect(self, window: PrefillWindow, task: FusionTask) -> ScoredPrompt:
        """Run the task only until its method has scored the cached tokens."""

        def work() -> ScoredPrompt:
            self._look_up(task, may_encode=True)
            if not task.spans_to_load:
                raise RequestError(f"The request has no scores, since {task.fallback_reason}.")
            task.ratio = 1.0  # At ratio 0, `_prepare_probe` would not prepare for a probe.
            _, prompt = self._prepare_probe(task, window)
            return self._score(task, prompt, _share_probes({task: prompt})[task])

        return self._retry_on_corruption(work, [task])

    def learn(self, task: FusionTask, passes_s: float) -> None:
        """Tell the planner how long a fused prefill took, less its waits for the disk."""
        if task.decision and task.fused and not task.repaired:
            self.planner.observe(task.decision, passes_s - task.waited_s)

    @torch.inference_mode()
    def _retry_on_corruption(self, work: Callable[[], T], tasks: Sequence[FusionTask]) -> T:
        """Run `work`, and run it again for as long as it meets corrupt entries, which become misses."""
        while True:
            self.io_deadline.reset()
            try:
                with self.store.model.sync_errors():
                    result = work()
            except Exception as error:  # A failed read gives zeros, so it may be the real cause.
                self.io_deadline.failure = self.io_deadline.failure or error
            if not self._any_rank_failed():
                return result
            self._repair(tasks)

    def _any_rank_failed(self) -> bool:
        return self.store.on_any_rank([self.io_deadline.failure is not None])[0]

    def _repair(self, tasks: Sequence[FusionTask]) -> None:
        """Turn corrupt entries into misses and reset the tasks for a retry. Raise any other failure."""
        if not self.store.on_any_rank([isinstance(self.io_deadline.failure, CorruptEntry)])[0]:
            self.store.check(self.io_deadline)
        for task in tasks:
            if task.pinned_entries:
                task.pinned_entries.drop_corrupt(self.io_deadline.failure)
            task.spans_to_load, task.selection, task.repaired = None, None, True
            task.trace.end_phase("repair")
