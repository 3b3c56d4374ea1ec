"""The path of a fused request, on either engine: look up, probe, select, recompute.

An engine hands over the windows of one forward pass, each as an ordinary prefill would compute it. The
embedded engine has one window, with the whole prompt. SGLang has a batch, in which a long prompt may
take several passes. Tensor-parallel ranks all make the same calls here, and reach the same decisions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qcfuse.engines.chunks import ChunkStore
from qcfuse.engines.corrections import Corrections
from qcfuse.engines.lease import Lease
from qcfuse.engines.ratio import served_ratio
from qcfuse.engines.task import Task
from qcfuse.fusion.context import Context
from qcfuse.fusion.correction import Correction, PromptCorrection
from qcfuse.fusion.drift import Drift
from qcfuse.fusion.probe import Probe, probe
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.seam import CachedPrompt, KVSource, Pool, as_ids, wait_for
from qcfuse.fusion.select import Scored, Selection, checked_scores, make_plan, select
from qcfuse.planning.costs import Work
from qcfuse.planning.planner import Planner
from qcfuse.store.kv.entry import DamagedEntry
from qcfuse.store.kv.guard import Guard

LOOK_ALIKES = "the passages look too much alike to be fused safely"
_MOST_DISTRUSTED = 0.6
"""With more than this share of the tokens to compute in any case, fusing the rest would save nothing."""
_MODEL_PHASES = ("prefix", "probe", "drift", "select", "recompute", "prefill")


@dataclass(frozen=True)
class Pipeline:
    store: ChunkStore
    corrections: Corrections
    pool: Pool
    planner: Planner
    guard: Guard

    @torch.inference_mode()
    def run(
        self, ordinary: Sequence[PrefillWindow], tasks: Sequence[Task | None]
    ) -> tuple[list[PrefillWindow], Tensor | None] | None:
        """The windows as they were computed, and their rows' final hidden states.

        Returns None if no task is to be fused after all, which leaves the pass to the engine.
        """
        while True:
            self.guard.reset()
            try:
                with self.store.model.in_step():
                    fused = self._attempt(ordinary, tasks)
            except Exception as error:  # Zeros in place of a failed read may have caused it.
                self.guard.failure = self.guard.failure or error
            if not self._failed():
                break
            self._repair([task for task in tasks if task])
        for task, window in zip(tasks, fused[0] if fused else (), strict=False):
            if task and window.source:
                task.record(window, self.guard.waited_s)
        return fused

    def learn(self, task: Task) -> None:
        """Tell the planner what a finished prefill took."""
        if task.decision and task.alone and task.fused == bool(task.decision.loaded):
            passes_ms = sum(task.trace.phases_ms.get(phase, 0.0) for phase in _MODEL_PHASES)
            self.planner.observe(task.decision, passes_ms / 1000 - task.waited_s)

    def _attempt(
        self, ordinary: Sequence[PrefillWindow], tasks: Sequence[Task | None]
    ) -> tuple[list[PrefillWindow], Tensor | None] | None:
        windows = [self._fuse(task, window) for task, window in zip(tasks, ordinary, strict=True)]
        traces = [task.trace for task, window in zip(tasks, windows, strict=True) if task and window.source]
        if not traces or self._failed():
            return None
        for trace in traces:
            trace.skip()
        hidden = recompute(self.store.model, self.pool, windows, watch=traces[0].mark_layer)
        wait_for(self.store.model.device)  # Else the phase would end when its kernels had only been queued.
        return windows, hidden

    def _fuse(self, task: Task | None, window: PrefillWindow) -> PrefillWindow:
        """The window, less the rows whose KV the store can supply."""
        if task is None or not task.wants(window.positions):
            return window
        task.trace.skip()
        if task.selection is None:
            fitted = self._correction(task)
            if (source := self._look_up(task, window)) is None:
                return window
            window = self._compute_prefix(task, window)
            tokens, offsets = as_ids(task.request.prompt.tokens), source.offsets
            correction = fitted.of_prompt(tokens, source.positions, offsets) if fitted else None
            selection = self._probe_and_select(task, window, source, correction)
            distrusted = as_ids(task.request.distrusted)
            selected = torch.cat([selection.positions, distrusted]).unique()
            task.selection = selection._replace(positions=selected, correction=correction)
        selected, source, exact, _, correction, _ = task.selection
        # After a retraction the window runs on past the prompt, into the answer so far.
        length = max(window.positions.stop, len(task.request.prompt.tokens))
        plan = make_plan(length, source.positions, selected)
        task.trace.lap("select")
        return replace(
            window, plan=plan, source=source, wanted_from=task.wanted_from, exact=exact, correction=correction
        )

    def _correction(self, task: Task) -> Correction | None:
        """Once it is known whether there is one, the ratio is decided."""
        request = task.request
        fitted = (
            self.corrections.get(request.correction, request.recipe.primer) if request.correction else None
        )
        task.ratio = served_ratio(
            request.ratio, request.floors, len(request.prompt.context), corrected=bool(fitted)
        )
        return fitted

    def _look_up(self, task: Task, window: PrefillWindow) -> KVSource | None:
        """The cached KV to fuse, or None for an ordinary prefill."""
        request = task.request
        lease = task.lease = task.lease or Lease(self.store, request.prompt, request.recipe, self.guard)
        task.trace.lap("lookup")
        if self._failed():
            return None
        if request.on_miss == "inline" and lease.missing:
            lease.encode_missing()
            task.trace.lap("encode")
        context = request.prompt.context
        doubted = len({*request.distrusted}.intersection(context)) / len(context)
        if doubted > _MOST_DISTRUSTED:
            task.fall_back(LOOK_ALIKES)
            return None
        if not lease.placed:
            task.fall_back("no passage was cached")
            return None
        if request.on_miss == "inline" or not self.planner.enabled:
            return lease.source(lease.placed, task.trace)
        prompt, depth = request.prompt, max(request.critical_layers, default=0)
        share = min(task.ratio + doubted, 1)
        work = Work(window.positions.start, len(prompt.tokens), len(prompt.question), 0, share, depth)
        task.decision = self.planner.decide(lease.placed, work)
        if not task.decision.loaded:
            task.fall_back(task.decision.plan.reason)
            lease.sample_reads()
        task.trace.lap("lookup")
        return lease.source(task.decision.loaded, task.trace) if task.decision.loaded else None

    def _compute_prefix(self, task: Task, window: PrefillWindow) -> PrefillWindow:
        """The probe attends to the prefix, so that comes first. Returns the rest of the window."""
        start, end = window.positions.start, task.request.prompt.extent.start
        if start < end:
            recompute(
                self.store.model, self.pool, [replace(window, positions=range(start, end))], kv_only=True
            )
        task.trace.lap("prefix")
        return replace(window, positions=range(max(start, end), window.positions.stop))

    def _probe_and_select(
        self, task: Task, window: PrefillWindow, source: KVSource, correction: PromptCorrection | None
    ) -> Selection:
        """Over the whole prompt: under chunked prefill, the question is in a later window."""
        request, selector, trace = task.request, task.request.selector, task.trace
        if selector is None or round(task.ratio * len(source.positions)) == 0:
            return Selection(source.positions[:0], source, ratio=task.ratio)
        prompt = CachedPrompt(
            self.store.model,
            self.pool,
            prefix_slots=window.slots[: request.prompt.extent.start],
            tokens=as_ids(request.prompt.tokens),
            question=torch.tensor(request.prompt.question),
            question_start=request.prompt.extent.stop,
            source=source,
            trace=trace,
        )
        passes: list[Probe | Drift] = []
        context = Context(prompt, request.critical_layers, selector.anchor_rule, passes, correction)
        if layers := selector.layers_to_probe(context):
            passes.append(probe(prompt, layers, selector.anchor_rule))
        scores = checked_scores(selector, selector.score(context), len(context.tokens))
        scored = Scored(prompt, context, scores, passes)
        if trace.observe and not self.guard.failure:
            trace.lap("select")
            trace.observe(scored)
            trace.skip()
        return select(selector, scored, task.ratio)

    def _failed(self) -> bool:
        return self.store.on_any_rank([self.guard.failure is not None])[0]

    def _repair(self, tasks: Sequence[Task]) -> None:
        """Turn damaged entries into misses, for another try. Any other failure is raised."""
        if not self.store.on_any_rank([isinstance(self.guard.failure, DamagedEntry)])[0]:
            self.store.check(self.guard)
        for task in tasks:
            if task.lease:
                task.lease.drop_damaged(self.guard.failure)
            task.selection, task.alone = None, False
            task.trace.lap("repair")
