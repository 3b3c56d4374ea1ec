"""One fused request's way through the scheduler, which may take several windows and a retraction."""

import torch
from torch import Tensor

from qcfuse.engines.base import Prefill
from qcfuse.engines.chunks import ChunkStore, Lease
from qcfuse.engines.sglang import wire
from qcfuse.engines.sglang.guard import Guard, GuardedSource
from qcfuse.engines.sglang.model import SGLangModel
from qcfuse.fusion.context import Scene
from qcfuse.fusion.recompute import Fill, recompute
from qcfuse.fusion.select import Selection, make_plan, select
from qcfuse.trace import Trace


class Task:
    def __init__(self, job: wire.Generate, cached_prefix: int) -> None:
        self.job, self.prefix_length = job, len(job.prompt.prefix)
        self.approximate = False
        """Whether any of its KV in the pool came from the store."""
        self.fallback_reason: str | None = None
        self.lease: Lease | None = None
        self.trace = Trace()
        self._cached_prefix = cached_prefix
        self._reused: set[int] = set()
        self._planned: Selection | None = None

    def fall_back(self, reason: str) -> None:
        self.fallback_reason = self.fallback_reason or reason

    def wants(self, window: range) -> bool:
        """Whether any of `window` might come from the store."""
        context = self.job.prompt.context
        return not self.fallback_reason and window.start < context.stop and window.stop > context.start

    def replan(self) -> None:
        self._planned = None

    def fuse(self, whole: Fill, model: SGLangModel, store: ChunkStore, guard: Guard) -> Fill:
        """`whole`, an ordinary prefill of the window, with all that the store can supply left out."""
        job, window, prefix = self.job, whole.window, self.prefix_length
        self.trace.skip()
        if self._planned is None:
            lease = self.lease = self.lease or Lease(store, job.prompt, job.recipe)
            self.trace.lap("lookup")
            if store.on_any_rank([guard.failure is not None])[0]:
                return whole
            if lease.missing and job.on_miss == "inline":
                lease.encode_missing()
                self.trace.lap("encode")
            if job.on_miss == "background" and (reason := lease.why_fusion_loses(job.ratio, window.start)):
                self.fall_back(reason)
                return whole
            if window.start < prefix:  # The probe attends to the prefix, so that comes first.
                recompute(
                    model,
                    model.pool,
                    [Fill(whole.tokens, whole.slots, range(window.start, prefix))],
                    kv_only=True,
                )
                window = range(prefix, window.stop)
                self.trace.lap("prefix")
            self._planned = self._select(
                GuardedSource(lease.source(self.trace), store.geometry, guard), whole.slots, model
            )
        selected, source, _ = self._planned
        # After a retraction the window runs on past the prompt, into the answer so far.
        plan = make_plan(max(window.stop, len(job.prompt.tokens)), source.positions, selected)
        return Fill(whole.tokens, whole.slots, window, plan, source, job.prompt.question_start)

    def record(self, fill: Fill) -> None:
        """Note a pass that stood."""
        self._reused.update(set(fill.window).difference(fill.rows.tolist()))
        self.approximate = True
        self.trace.lap("recompute")

    def report(self) -> wire.Report:
        prompt, lease = self.job.prompt, self.lease
        if not self.approximate:
            self.fall_back("the prefix cache held the passages' exact KV")
        positions = range(max(self._cached_prefix, prompt.context.start), prompt.context.stop)
        prefill = Prefill(
            recomputed=[position for position in positions if position not in self._reused],
            fused=self.approximate,
            selection_rows=self._planned.rows if self._planned else 0.0,
            cached_prefix=self._cached_prefix,
            found=lease.found if lease else (),
            fallback_reason=self.fallback_reason,
        )
        missing = [prompt.chunks.index(chunk) for chunk in lease.missing] if lease else []
        return wire.Report(prefill=prefill, phases_ms=self.trace.phases_ms, missing=missing)

    def _select(self, source: GuardedSource, slots: Tensor, model: SGLangModel) -> Selection:
        """From the whole prompt: under chunked prefill, the question is in a later window."""
        prompt, selector = self.job.prompt, self.job.make_selector()
        assert selector is not None
        tokens, prefix_slots = torch.tensor(prompt.tokens), slots[: self.prefix_length]
        scene = Scene(model, model.pool, prefix_slots, tokens, prompt.question_start, source)
        selection = select(selector, scene, self.job.ratio, self.trace)
        self.trace.lap("select")
        return selection
