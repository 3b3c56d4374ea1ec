"""The path of a fused request, on either engine: look up, probe, select, recompute.

An engine hands over the windows of one forward pass, each as an ordinary prefill would compute it. The
embedded engine has one window, with the whole prompt. SGLang has a batch, in which a long prompt may
take several passes. Tensor-parallel ranks all make the same calls here, and reach the same decisions.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar, cast

import torch
from torch import Tensor

from qcfuse.cache.costs import Work
from qcfuse.cache.loader import PlacedEntry
from qcfuse.cache.planner import Decision, Planner
from qcfuse.cache.transfer import IODeadline
from qcfuse.engines.chunk_store import ChunkStore, PinnedEntries
from qcfuse.errors import RequestError
from qcfuse.fusion.correction import Correction, Corrections, PromptCorrection
from qcfuse.fusion.hybrid import whole_spans
from qcfuse.fusion.interface import CachedPrompt, KVPool, KVSource, as_ids
from qcfuse.fusion.lora import read_adapter
from qcfuse.fusion.method_api import Selector, overrides
from qcfuse.fusion.probe import SharedProbe, can_share_a_probe
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.refresh import Refresher
from qcfuse.fusion.select import Scored, Selection, make_plan, score, select
from qcfuse.outputs import PrefillInfo
from qcfuse.prompt.tokens import Prompt
from qcfuse.request import Request
from qcfuse.store.kv_files import DamagedEntry
from qcfuse.utils.trace import Trace
from qcfuse_kernels import uses_triton

T = TypeVar("T")


# A request's way through the pipeline. On SGLang its prefill may take several windows.


@dataclass(eq=False)
class FusionTask:
    request: Request
    trace: Trace
    cached_prefix: int
    """So many tokens have their KV already. It is fused if the request has `resumed` a chat."""
    wanted_from: int
    """As in `PrefillWindow`."""
    resumed: bool = False

    # What the pipeline finds and decides, in that order.
    correction: Correction | None = None
    ratio: float = 0.0
    pinned_entries: PinnedEntries | None = None
    decision: Decision | None = None
    loaded: list[PlacedEntry] | None = None
    """The spans whose KV comes from the store."""
    source: KVSource | None = None
    features: PromptCorrection | None = None
    selection: Selection | None = None

    # How it went.
    fallback_reason: str | None = None
    fused: bool = False
    """Whether any of its KV in the pool came from the store."""
    repaired: bool = False
    """If so, its time does not say what such a request costs."""
    waited_s: float = 0.0
    spared: int = 0
    """The rows that the engine's scheduler was told it would not compute."""

    @cached_property
    def prompt(self) -> Prompt:
        """With only the spans that the cached prefix leaves."""
        return self.request.prompt.beyond(self.cached_prefix)

    @cached_property
    def _reused(self) -> Tensor:
        return torch.zeros(len(self.prompt.tokens), dtype=torch.bool)

    @property
    def adapted(self) -> range:
        """The positions that the method's row adapter is on for. Ratio 1 stays exact."""
        selector, prompt = self.request.selector, self.prompt
        is_on = selector and selector.row_adapter and prompt.spans and self.request.ratio.share < 1
        return range(prompt.extent.start, len(prompt.tokens)) if is_on else range(0)

    def fall_back(self, reason: str) -> None:
        self.fallback_reason = self.fallback_reason or reason

    def wants(self, positions: range) -> bool:
        """Whether the KV of any of these positions might differ from an ordinary prefill's."""
        extent = self.adapted or self.prompt.extent
        return not self.fallback_reason and positions.start < extent.stop and positions.stop > extent.start

    def rows_spared(self, positions: range) -> int:
        """At least so many of these positions will not run through the model."""
        spans = self.loaded or ()
        chosen = round(self.ratio * sum(len(span.rows) for span in spans)) + len(
            self.request.forced_positions
        )
        return max(0, sum(len(span.within(positions).rows) for span in spans) - chosen)

    def record(self, window: PrefillWindow, waited_s: float) -> None:
        """Note a fused pass that stood, and how long it waited for the disk."""
        self.waited_s += waited_s
        rows = window.rows
        self._reused[window.positions.start : window.positions.stop] = True
        self._reused[rows[rows < len(self._reused)]] = False
        self.fused = True
        self.trace.lap("recompute")

    def refresher(self) -> Refresher | None:
        """For a prefill that is done, if its method recomputes while decoding."""
        if not (self.fused and self.request.refreshes):
            return None
        assert self.request.selector and self.source and self.selection and self.selection.scores is not None
        stale, tokens = self._reused[self.source.positions], as_ids(self.prompt.tokens)
        return Refresher(
            self.request.selector, tokens, self.source.positions[stale], self.selection.scores[stale]
        )

    def outcome(self) -> PrefillInfo:
        if not self.fused and not self.resumed:
            self.fall_back("the prefix cache held the passages' exact KV")
        context = as_ids(self.prompt.context)
        return PrefillInfo(
            recomputed=context[~self._reused[context]].tolist(),
            fused=self.fused or self.resumed,
            ratio=self.selection.ratio if self.fused and self.selection else None,
            resumed=self.resumed,
            selection_rows=self.selection.rows if self.selection else 0.0,
            cached_prefix=self.cached_prefix,
            found=self.pinned_entries.found if self.pinned_entries else (),
            fallback_reason=self.fallback_reason,
            plan=self.decision.plan if self.decision else None,
        )


# The path of a fused request, on either engine: look up, probe, select, recompute.
#
# An engine hands over the windows of one forward pass, each as an ordinary prefill would compute it. The
# embedded engine has one window, with the whole prompt. SGLang has a batch, in which a long prompt may
# take several passes. Tensor-parallel ranks all make the same calls here, and reach the same decisions.

Fused = tuple[list[PrefillWindow], Tensor | None]
"""The windows as they were computed, and their rows' final hidden states."""

LOOK_ALIKES = "the passages look too much alike to be fused safely"
MAX_FORCED_SHARE = 0.6
"""With more than this share of the tokens to compute in any case, fusing the rest would save nothing."""
_NEED_SCORES = ("correct_kv", "recompute_while_decoding")
"""A method with one of these hooks scores the tokens even at ratio 0."""
_MAX_LEAD_ON_A_CPU, _MAX_LEAD_ON_A_GPU = 32, 256
"""Running so many rows of a prefix through the probe's layers costs about as much as one more pass."""


def _probers(prompts: Mapping[FusionTask, CachedPrompt]) -> dict[FusionTask, SharedProbe]:
    """Requests share a probe if they will ask for the same layers, as far as can be told beforehand."""
    kinds: list[object] = []
    groups: dict[int, list[FusionTask]] = defaultdict(list)
    for task, prompt in prompts.items():
        request, end = task.request, prompt.question_start + len(prompt.question)
        alike = request.selector, request.critical_layers, request.correction
        kinds.append(kind := alike if can_share_a_probe(prompt.model, end) else task)
        groups[kinds.index(kind)].append(task)
    probers: dict[FusionTask, SharedProbe] = {}
    for group in groups.values():
        selector = cast(Selector, group[0].request.selector)
        probers |= dict.fromkeys(group, SharedProbe([prompts[task] for task in group], selector.anchor_rule))
    return probers


@dataclass(frozen=True)
class Pipeline:
    store: ChunkStore
    corrections: Corrections
    pool: KVPool
    planner: Planner
    io_deadline: IODeadline

    def run(self, ordinary: Sequence[PrefillWindow], tasks: Sequence[FusionTask]) -> Fused | None:
        """None if any task is not to be fused after all, which leaves the pass to the engine.

        The device may still be at work when it returns.
        """
        fused = self._retry_on_corruption(lambda: self._fuse(ordinary, tasks), tasks)
        for task, window in zip(tasks, fused[0] if fused else (), strict=False):
            if window.source:
                task.record(window, self.io_deadline.waited_s / len(tasks))
        return fused

    def _fuse(self, ordinary: Sequence[PrefillWindow], tasks: Sequence[FusionTask]) -> Fused | None:
        windows = list(ordinary)
        due = {at: task for at, task in enumerate(tasks) if task.wants(windows[at].positions)}
        for task in due.values():
            if task.loaded is None:
                self._look_up(task, may_encode=True)
        if not due or not all(task.loaded for task in due.values()):
            return None
        prompts: dict[FusionTask, CachedPrompt] = {}
        for at, task in due.items():
            if task.selection is None:
                windows[at], prompts[task] = self._begin(task, windows[at])
        probers = _probers({task: prompt for task, prompt in prompts.items() if task.selection is None})
        for task, prober in probers.items():
            task.selection = self._select(task, prompts[task], prober)
        for at, task in due.items():
            windows[at] = self._narrow(task, windows[at])
        if self._failed():
            return None
        for task in due.values():
            task.trace.skip()
        return windows, recompute(
            self.store.model, self.pool, windows, watch=tasks[min(due)].trace.mark_layer
        )

    def _look_up(self, task: FusionTask, *, may_encode: bool) -> None:
        """Set the task's ratio and what it loads, or make it fall back."""
        request, prompt = task.request, task.prompt
        task.trace.skip()
        if request.correction:
            task.correction = self.corrections(request.correction, request.encode_params.primer)
        task.ratio = request.ratio.served(len(prompt.context), corrected=bool(task.correction))
        pinned_entries = task.pinned_entries = task.pinned_entries or PinnedEntries.take(
            self.store, prompt, request.encode_params, self.io_deadline
        )
        task.trace.lap("lookup")
        if self._failed():
            return
        if request.on_miss == "inline" and pinned_entries.missing:
            if not may_encode:
                return
            pinned_entries.encode_missing()
            task.trace.lap("encode")
        doubted = (
            len(request.forced_positions) - bisect_left(request.forced_positions, task.cached_prefix)
        ) / len(prompt.context)
        if doubted > MAX_FORCED_SHARE:
            task.fall_back(LOOK_ALIKES)
        elif not pinned_entries.placed:
            task.fall_back(
                "no whole passage was cached" if any(pinned_entries.found) else "no passage was cached"
            )
        elif request.on_miss == "inline" or not self.planner.enabled:
            task.loaded = pinned_entries.placed
        else:
            ranker = task.correction and task.correction.ranker
            depth = max(ranker.layers.tolist() if ranker else request.critical_layers, default=0)
            share = min(task.ratio + doubted, 1)
            work = Work(task.cached_prefix, len(prompt.tokens), len(prompt.question), 0, share, depth)
            task.decision = self.planner.decide(pinned_entries.placed, work)
            task.loaded = task.decision.loaded
            if not task.loaded:
                task.fall_back(task.decision.plan.reason)
                pinned_entries.sample_reads()
        task.trace.lap("lookup")

    def _begin(self, task: FusionTask, window: PrefillWindow) -> tuple[PrefillWindow, CachedPrompt]:
        """Open the cached KV, and select nothing if that is the ratio. Returns what is left of the window.

        A probe attends to the prefix. A short one runs within the probe and then again with the other rows,
        which costs less than a pass of its own.
        """
        assert task.pinned_entries and task.loaded
        task.trace.skip()
        model, prompt, tokens = self.store.model, task.prompt, as_ids(task.prompt.tokens)
        source = task.source = task.pinned_entries.source(task.loaded, task.trace)
        needs_scores = any(overrides(task.request.selector, hook) for hook in _NEED_SCORES)
        if round(task.ratio * len(source.positions)) == 0 and not needs_scores:
            task.selection = Selection(source.positions[:0], task.ratio)
        lead = range(window.positions.start, prompt.extent.start)
        shares = can_share_a_probe(model, prompt.extent.stop + len(prompt.question))
        is_short = len(lead) <= (_MAX_LEAD_ON_A_GPU if uses_triton(model.device) else _MAX_LEAD_ON_A_CPU)
        if lead and (model.is_hybrid or not (task.selection or (shares and is_short))):
            recompute(model, self.pool, [replace(window, positions=lead)], kv_only=True)
            window = replace(window, positions=range(lead.stop, window.positions.stop))
            task.trace.lap("prefix")
        if task.correction:
            task.features = task.correction.of_prompt(tokens, source.positions, source.offsets)
        task.trace.lap("select")
        # It is the whole prompt: under chunked prefill, the question is in a later window.
        return window, CachedPrompt(
            model,
            self.pool,
            prefix_slots=window.slots[: min(window.positions.start, lead.stop)],
            prefix_length=lead.stop,
            tokens=tokens,
            question=as_ids(prompt.question),
            question_start=prompt.extent.stop,
            source=source,
            trace=task.trace,
            state=(window.states or {}).get(window.positions.start, {}),
        )

    def _select(self, task: FusionTask, prompt: CachedPrompt, prober: SharedProbe) -> Selection:
        assert task.request.selector
        scored, trace = self._score(task, prompt, prober), task.trace
        if trace.observe and not self.io_deadline.failure:
            trace.lap("select")
            trace.observe(scored)
            trace.skip()
        selection = select(task.request.selector, scored, task.ratio)
        trace.lap("select")
        return selection

    def _score(self, task: FusionTask, prompt: CachedPrompt, prober: SharedProbe) -> Scored:
        assert task.request.selector
        task.trace.skip()
        return score(task.request.selector, prompt, task.request.critical_layers, task.features, prober)

    def _narrow(self, task: FusionTask, window: PrefillWindow) -> PrefillWindow:
        """The window, less the rows whose KV the store supplies."""
        model, selection, selector = self.store.model, task.selection, task.request.selector
        assert task.source and selection and selector
        task.trace.skip()
        # After a retraction the window runs on past the prompt, into the answer so far.
        length, forced_positions = (
            max(window.positions.stop, len(task.prompt.tokens)),
            as_ids(task.request.forced_positions),
        )
        computed = torch.cat([selection.positions, forced_positions])
        if model.is_hybrid:
            if selection.depths is not None:
                raise RequestError(
                    f"Method {selector.name!r} has a layer budget, which a hybrid cannot follow."
                )
            if task.request.refreshes:
                raise RequestError(
                    f"Method {selector.name!r} recomputes while decoding, which a hybrid cannot."
                )
            computed = whole_spans(
                [own.positions for own in task.source.cached_spans()], selection.positions, forced_positions
            )
        plan = make_plan(length, task.source.positions, computed)
        if selection.depths is not None:
            depths = torch.full((length,), model.kv_spec.layers)
            depths[selection.positions], depths[forced_positions] = selection.depths, model.kv_spec.layers
            window = replace(window, depths=depths)
        if selector.row_adapter and task.adapted:
            adapter = read_adapter(selector.row_adapter, selector.name, model)
            window = replace(window, adapter=adapter, adapted=task.adapted)
        task.trace.lap("select")
        return replace(
            window,
            plan=plan,
            source=task.source,
            wanted_from=task.wanted_from,
            exact=selection.exact,
            correction=task.features,
        )

    # Parts of that path, for those who need no more of it.

    def prepare(self, task: FusionTask) -> None:
        """Decide ahead of its pass what it will load, unless there are passages to encode first."""
        self._retry_on_corruption(lambda: self._look_up(task, may_encode=False), [task])

    def inspect(self, window: PrefillWindow, task: FusionTask) -> Scored:
        def work() -> Scored:
            self._look_up(task, may_encode=True)
            if not task.loaded:
                raise RequestError(f"The request has no scores, since {task.fallback_reason}.")
            task.ratio = 1.0  # With none to select, it would not prepare for a probe.
            _, prompt = self._begin(task, window)
            return self._score(task, prompt, _probers({task: prompt})[task])

        return self._retry_on_corruption(work, [task])

    def learn(self, task: FusionTask, passes_s: float) -> None:
        """Tell the planner what a fused prefill took."""
        if task.decision and task.fused and not task.repaired:
            self.planner.observe(task.decision, passes_s - task.waited_s)

    # Starting again after damaged KV.

    @torch.inference_mode()
    def _retry_on_corruption(self, work: Callable[[], T], tasks: Sequence[FusionTask]) -> T:
        while True:
            self.io_deadline.reset()
            try:
                with self.store.model.in_step():
                    result = work()
            except Exception as error:  # Zeros in place of a failed read may have caused it.
                self.io_deadline.failure = self.io_deadline.failure or error
            if not self._failed():
                return result
            self._repair(tasks)

    def _failed(self) -> bool:
        return self.store.on_any_rank([self.io_deadline.failure is not None])[0]

    def _repair(self, tasks: Sequence[FusionTask]) -> None:
        """Turn damaged entries into misses, for another try. Any other failure is raised."""
        if not self.store.on_any_rank([isinstance(self.io_deadline.failure, DamagedEntry)])[0]:
            self.store.check(self.io_deadline)
        for task in tasks:
            if task.pinned_entries:
                task.pinned_entries.drop_damaged(self.io_deadline.failure)
            task.loaded, task.selection, task.repaired = None, None, True
            task.trace.lap("repair")
