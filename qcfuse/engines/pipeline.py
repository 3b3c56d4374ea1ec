"""The path of a fused request, on either engine: look up, probe, select, recompute.

An engine hands over the windows of one forward pass, each as an ordinary prefill would compute it. The
embedded engine has one window, with the whole prompt. SGLang has a batch, in which a long prompt may
take several passes. Tensor-parallel ranks all make the same calls here, and reach the same decisions.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor

from qcfuse.correction.files import Corrections
from qcfuse.engines.chunks import ChunkStore
from qcfuse.engines.lease import Lease
from qcfuse.engines.task import Task
from qcfuse.errors import RequestError
from qcfuse.fusion.adapter import read_adapter
from qcfuse.fusion.probe import SharedProbe, can_share_a_probe
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.recurrence import whole_bodies
from qcfuse.fusion.seam import CachedPrompt, Pool, as_ids
from qcfuse.fusion.select import Scored, Selection, make_plan, score, select
from qcfuse.fusion.selector import Selector, overrides
from qcfuse.kv.guard import Guard
from qcfuse.kv.planning.costs import Work
from qcfuse.kv.planning.planner import Planner
from qcfuse.kv.tensor_file import DamagedEntry
from qcfuse_kernels import uses_triton

T = TypeVar("T")
Fused = tuple[list[PrefillWindow], Tensor | None]
"""The windows as they were computed, and their rows' final hidden states."""

LOOK_ALIKES = "the passages look too much alike to be fused safely"
MOST_DISTRUSTED = 0.6
"""With more than this share of the tokens to compute in any case, fusing the rest would save nothing."""
_NEED_SCORES = ("correct_kv", "recompute_while_decoding")
"""A method with one of these hooks scores the tokens even at ratio 0."""
_MOST_LEAD_ON_A_CPU, _MOST_LEAD_ON_A_GPU = 32, 256
"""Running so many rows of a prefix through the probe's layers costs about as much as one more pass."""


def _probers(prompts: Mapping[Task, CachedPrompt]) -> dict[Task, SharedProbe]:
    """Requests share a probe if they will ask for the same layers, as far as can be told beforehand."""
    kinds: list[object] = []
    groups: dict[int, list[Task]] = defaultdict(list)
    for task, prompt in prompts.items():
        request, end = task.request, prompt.question_start + len(prompt.question)
        alike = request.selector, request.critical_layers, request.correction
        kinds.append(kind := alike if can_share_a_probe(prompt.model, end) else task)
        groups[kinds.index(kind)].append(task)
    probers: dict[Task, SharedProbe] = {}
    for group in groups.values():
        selector = cast(Selector, group[0].request.selector)
        probers |= dict.fromkeys(group, SharedProbe([prompts[task] for task in group], selector.anchor_rule))
    return probers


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
        prompts: dict[Task, CachedPrompt] = {}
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
        doubted = (len(request.distrusted) - bisect_left(request.distrusted, task.cached_prefix)) / len(
            prompt.context
        )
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

    def _begin(self, task: Task, window: PrefillWindow) -> tuple[PrefillWindow, CachedPrompt]:
        """Open the cached KV, and select nothing if that is the ratio. Returns what is left of the window.

        A probe attends to the prefix. A short one runs within the probe and then again with the other rows,
        which costs less than a pass of its own.
        """
        assert task.lease and task.loaded
        task.trace.skip()
        model, prompt, tokens = self.store.model, task.prompt, as_ids(task.prompt.tokens)
        source = task.source = task.lease.source(task.loaded, task.trace)
        needs_scores = any(overrides(task.request.selector, hook) for hook in _NEED_SCORES)
        if round(task.ratio * len(source.positions)) == 0 and not needs_scores:
            task.selection = Selection(source.positions[:0], task.ratio)
        lead = range(window.positions.start, prompt.extent.start)
        shares = can_share_a_probe(model, prompt.extent.stop + len(prompt.question))
        is_short = len(lead) <= (_MOST_LEAD_ON_A_GPU if uses_triton(model.device) else _MOST_LEAD_ON_A_CPU)
        if lead and (model.blank or not (task.selection or (shares and is_short))):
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

    def _select(self, task: Task, prompt: CachedPrompt, prober: SharedProbe) -> Selection:
        assert task.request.selector
        scored, trace = self._score(task, prompt, prober), task.trace
        if trace.observe and not self.guard.failure:
            trace.lap("select")
            trace.observe(scored)
            trace.skip()
        selection = select(task.request.selector, scored, task.ratio)
        trace.lap("select")
        return selection

    def _score(self, task: Task, prompt: CachedPrompt, prober: SharedProbe) -> Scored:
        assert task.request.selector
        task.trace.skip()
        return score(task.request.selector, prompt, task.request.critical_layers, task.features, prober)

    def _narrow(self, task: Task, window: PrefillWindow) -> PrefillWindow:
        """The window, less the rows whose KV the store supplies."""
        model, selection, selector = self.store.model, task.selection, task.request.selector
        assert task.source and selection and selector
        task.trace.skip()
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
            if task.request.refreshes:
                raise RequestError(
                    f"Method {selector.name!r} recomputes while decoding, which a hybrid cannot."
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
            task.ratio = 1.0  # With none to select, it would not prepare for a probe.
            _, prompt = self._begin(task, window)
            return self._score(task, prompt, _probers({task: prompt})[task])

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
