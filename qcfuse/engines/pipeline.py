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

from qcfuse.correction.files import Corrections
from qcfuse.engines.chunks import ChunkStore
from qcfuse.engines.lease import Lease
from qcfuse.engines.task import Task
from qcfuse.errors import RequestError
from qcfuse.fusion.adapter import read_adapter
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.recurrence import whole_bodies
from qcfuse.fusion.seam import CachedPrompt, Pool, as_ids
from qcfuse.fusion.select import Scored, Selection, make_plan, score, select
from qcfuse.kv.entry import DamagedEntry
from qcfuse.kv.guard import Guard
from qcfuse.kv.planning.costs import Work
from qcfuse.kv.planning.planner import Planner

T = TypeVar("T")
Fused = tuple[list[PrefillWindow], Tensor | None]
"""The windows as they were computed, and their rows' final hidden states."""

LOOK_ALIKES = "the passages look too much alike to be fused safely"
MOST_DISTRUSTED = 0.6
"""With more than this share of the tokens to compute in any case, fusing the rest would save nothing."""


@dataclass(frozen=True)
class Pipeline:
    store: ChunkStore
    corrections: Corrections
    pool: Pool
    planner: Planner
    guard: Guard

    def run(self, ordinary: Sequence[PrefillWindow], tasks: Sequence[Task]) -> Fused | None:
        """None if any task is not to be fused after all, which leaves the pass to the engine.

        The device may still be at work when it returns.
        """
        fused = self._until_sound(lambda: self._fuse(ordinary, tasks), tasks)
        for task, window in zip(tasks, fused[0] if fused else (), strict=False):
            if window.source:
                task.record(window, self.guard.waited_s / len(tasks))
        return fused

    def _fuse(self, ordinary: Sequence[PrefillWindow], tasks: Sequence[Task]) -> Fused | None:
        windows = list(ordinary)
        due = {at: task for at, task in enumerate(tasks) if task.wants(windows[at].positions)}
        for task in due.values():
            if task.loaded is None:
                self._look_up(task, may_encode=True)
        if not due or not all(task.loaded for task in due.values()):
            return None
        for at, task in due.items():
            task.trace.skip()
            if task.selection is None:
                windows[at] = self._begin(task, windows[at])
                task.selection = self._select(task, windows[at])
            windows[at] = self._narrow(task, windows[at])
        if self._failed():
            return None
        for task in due.values():
            task.trace.skip()
        return windows, recompute(
            self.store.model, self.pool, windows, watch=tasks[min(due)].trace.mark_layer
        )

    def _look_up(self, task: Task, *, may_encode: bool) -> None:
        """Set the task's ratio and what it loads, or make it fall back."""
        request, prompt = task.request, task.prompt
        task.trace.skip()
        if request.correction:
            task.correction = self.corrections(request.correction, request.recipe.primer)
        task.ratio = request.ratio.served(len(prompt.context), corrected=bool(task.correction))
        lease = task.lease = task.lease or Lease.take(self.store, prompt, request.recipe, self.guard)
        task.trace.lap("lookup")
        if self._failed():
            return
        if request.on_miss == "inline" and lease.missing:
            if not may_encode:
                return
            lease.encode_missing()
            task.trace.lap("encode")
        doubted = len({*request.distrusted}.intersection(prompt.context)) / len(prompt.context)
        if doubted > MOST_DISTRUSTED:
            task.fall_back(LOOK_ALIKES)
        elif not lease.placed:
            task.fall_back("no whole passage was cached" if any(lease.found) else "no passage was cached")
        elif request.on_miss == "inline" or not self.planner.enabled:
            task.loaded = lease.placed
        else:
            ranker = task.correction and task.correction.ranker
            depth = max(ranker.layers.tolist() if ranker else request.critical_layers, default=0)
            share = min(task.ratio + doubted, 1)
            work = Work(task.cached_prefix, len(prompt.tokens), len(prompt.question), 0, share, depth)
            task.decision = self.planner.decide(lease.placed, work)
            task.loaded = task.decision.loaded
            if not task.loaded:
                task.fall_back(task.decision.plan.reason)
                lease.sample_reads()
        task.trace.lap("lookup")

    def _begin(self, task: Task, window: PrefillWindow) -> PrefillWindow:
        """Open the cached KV, and compute the prefix, which the probe attends to. Returns the rest."""
        assert task.lease and task.loaded
        source = task.source = task.lease.source(task.loaded, task.trace)
        start, end = window.positions.start, task.prompt.extent.start
        if start < end:
            recompute(
                self.store.model, self.pool, [replace(window, positions=range(start, end))], kv_only=True
            )
        task.trace.lap("prefix")
        if task.correction:
            tokens = as_ids(task.prompt.tokens)
            task.features = task.correction.of_prompt(tokens, source.positions, source.offsets)
        return replace(window, positions=range(max(start, end), window.positions.stop))

    def _select(self, task: Task, window: PrefillWindow) -> Selection:
        assert task.source and task.request.selector
        if round(task.ratio * len(task.source.positions)) == 0:
            return Selection(task.source.positions[:0], task.ratio)
        scored, trace = self._score(task, window), task.trace
        if trace.observe and not self.guard.failure:
            trace.lap("select")
            trace.observe(scored)
            trace.skip()
        return select(task.request.selector, scored, task.ratio)

    def _score(self, task: Task, window: PrefillWindow) -> Scored:
        """Over the whole prompt: under chunked prefill, the question is in a later window."""
        assert task.source and task.request.selector
        prompt = CachedPrompt(
            self.store.model,
            self.pool,
            prefix_slots=window.slots[: task.prompt.extent.start],
            tokens=as_ids(task.prompt.tokens),
            question=torch.tensor(task.prompt.question),
            question_start=task.prompt.extent.stop,
            source=task.source,
            trace=task.trace,
            state=(window.states or {}).get(window.positions.start, {}),
        )
        return score(task.request.selector, prompt, task.request.critical_layers, task.features)

    def _narrow(self, task: Task, window: PrefillWindow) -> PrefillWindow:
        """The window, less the rows whose KV the store supplies."""
        model, selection, selector = self.store.model, task.selection, task.request.selector
        assert task.source and selection and selector
        # After a retraction the window runs on past the prompt, into the answer so far.
        length, distrusted = (
            max(window.positions.stop, len(task.prompt.tokens)),
            as_ids(task.request.distrusted),
        )
        computed = torch.cat([selection.positions, distrusted])
        if model.blank:
            if selection.depths is not None:
                raise RequestError(
                    f"Method {selector.name!r} has a layer budget, which a hybrid cannot follow."
                )
            computed = whole_bodies(
                [own.positions for own in task.source.bodies()], selection.positions, distrusted
            )
        plan = make_plan(length, task.source.positions, computed)
        if selection.depths is not None:
            depths = torch.full((length,), model.geometry.layers)
            depths[selection.positions], depths[distrusted] = selection.depths, model.geometry.layers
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

    def prepare(self, task: Task) -> None:
        """Decide ahead of its pass what it will load, unless there are passages to encode first."""
        self._until_sound(lambda: self._look_up(task, may_encode=False), [task])

    def inspect(self, window: PrefillWindow, task: Task) -> Scored:
        def work() -> Scored:
            self._look_up(task, may_encode=True)
            if not task.loaded:
                raise RequestError(f"The request has no scores, since {task.fallback_reason}.")
            return self._score(task, self._begin(task, window))

        return self._until_sound(work, [task])

    def learn(self, task: Task, passes_s: float) -> None:
        """Tell the planner what a fused prefill took."""
        if task.decision and task.fused and not task.repaired:
            self.planner.observe(task.decision, passes_s - task.waited_s)

    # Starting again after damaged KV.

    @torch.inference_mode()
    def _until_sound(self, work: Callable[[], T], tasks: Sequence[Task]) -> T:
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
