"""The path of a fused request, on either engine: look up, probe, select, recompute.

An engine hands over the windows of one forward pass, each as an ordinary prefill would compute it. The
embedded engine has one window, with the whole prompt. SGLang has a batch, in which a long prompt may
take several passes. Tensor-parallel ranks all make the same calls here, and reach the same decisions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from qcfuse.engines.chunks import ChunkStore
from qcfuse.engines.corrections import Corrections
from qcfuse.engines.lease import Lease
from qcfuse.engines.ratio import served_ratio
from qcfuse.engines.task import Task
from qcfuse.fusion.context import Context
from qcfuse.fusion.correction import PromptCorrection
from qcfuse.fusion.drift import Drift
from qcfuse.fusion.probe import Probe, probe
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.seam import CachedPrompt, KVSource, Pool, as_ids
from qcfuse.fusion.select import Scored, Selection, checked_layers, checked_scores, make_plan, select
from qcfuse.planning.costs import Work
from qcfuse.planning.planner import Planner
from qcfuse.store.kv.entry import DamagedEntry
from qcfuse.store.kv.guard import Guard

T = TypeVar("T")

LOOK_ALIKES = "the passages look too much alike to be fused safely"
_MOST_DISTRUSTED = 0.6
"""With more than this share of the tokens to compute in any case, fusing the rest would save nothing."""


@dataclass(frozen=True)
class Pipeline:
    store: ChunkStore
    corrections: Corrections
    pool: Pool
    planner: Planner
    guard: Guard

    def prepare(self, task: Task) -> None:
        """Decide ahead of its pass what it will load, unless there are passages to encode first."""
        self._until_sound(lambda: self._decide(task, may_encode=False), [task])

    def run(
        self, ordinary: Sequence[PrefillWindow], tasks: Sequence[Task]
    ) -> tuple[list[PrefillWindow], Tensor | None] | None:
        """The windows as they were computed, and their rows' final hidden states. The device may be at work.

        Returns None if any task is not to be fused after all, which leaves the pass to the engine.
        """
        fused = self._until_sound(lambda: self._attempt(ordinary, tasks), tasks)
        for task, window in zip(tasks, fused[0] if fused else (), strict=False):
            if window.source:
                task.record(window, self.guard.waited_s / len(tasks))
        return fused

    def learn(self, task: Task, passes_s: float) -> None:
        """Tell the planner what a fused prefill took."""
        if task.decision and task.fused and not task.repaired:
            self.planner.observe(task.decision, passes_s - task.waited_s)

    @torch.inference_mode()
    def _until_sound(self, work: Callable[[], T], tasks: Sequence[Task]) -> T:
        """`work` runs again after it has met a damaged entry."""
        while True:
            self.guard.reset()
            try:
                with self.store.model.in_step():
                    result = work()
            except Exception as error:  # Zeros in place of a failed read may have caused it.
                self.guard.failure = self.guard.failure or error
            if not self._failed():
                return result
            self._repair(tasks)

    def _attempt(
        self, ordinary: Sequence[PrefillWindow], tasks: Sequence[Task]
    ) -> tuple[list[PrefillWindow], Tensor | None] | None:
        due = [task for task, window in zip(tasks, ordinary, strict=True) if task.wants(window.positions)]
        for task in due:
            if task.loaded is None:
                self._decide(task, may_encode=True)
        if not due or not all(task.loaded for task in due):
            return None
        windows = [self._fuse(task, window) for task, window in zip(tasks, ordinary, strict=True)]
        if self._failed():
            return None
        for task in due:
            task.trace.skip()
        return windows, recompute(self.store.model, self.pool, windows, watch=due[0].trace.mark_layer)

    def _fuse(self, task: Task, window: PrefillWindow) -> PrefillWindow:
        """The window, less the rows whose KV the store can supply."""
        if not (task.wants(window.positions) and task.lease and task.loaded):
            return window
        task.trace.skip()
        if task.selection is None:
            source: KVSource = task.lease.source(task.loaded, task.trace)
            fitted = task.correction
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

    def _decide(self, task: Task, *, may_encode: bool) -> None:
        """Set the task's ratio and what it loads, or make it fall back."""
        request, prompt = task.request, task.request.prompt
        task.trace.skip()
        if request.correction:
            task.correction = self.corrections.get(request.correction, request.recipe.primer)
        context = prompt.context
        task.ratio = served_ratio(
            request.ratio, request.floors, len(context), corrected=bool(task.correction)
        )
        lease = task.lease = task.lease or Lease(self.store, prompt, request.recipe, self.guard)
        task.trace.lap("lookup")
        if self._failed():
            return
        if request.on_miss == "inline" and lease.missing:
            if not may_encode:
                return
            lease.encode_missing()
            task.trace.lap("encode")
        doubted = len({*request.distrusted}.intersection(context)) / len(context)
        if doubted > _MOST_DISTRUSTED:
            task.fall_back(LOOK_ALIKES)
        elif not lease.placed:
            task.fall_back("no passage was cached")
        elif request.on_miss == "inline" or not self.planner.enabled:
            task.loaded = lease.placed
        else:
            depth, share = max(request.critical_layers, default=0), min(task.ratio + doubted, 1)
            work = Work(task.cached_prefix, len(prompt.tokens), len(prompt.question), 0, share, depth)
            task.decision = self.planner.decide(lease.placed, work)
            task.loaded = task.decision.loaded
            if not task.loaded:
                task.fall_back(task.decision.plan.reason)
                lease.sample_reads()
        task.trace.lap("lookup")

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
        if layers := checked_layers(selector, context):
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
            task.loaded, task.selection, task.repaired = None, None, True
            task.trace.lap("repair")
