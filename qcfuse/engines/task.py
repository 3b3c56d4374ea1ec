"""What the pipeline remembers of one request. On SGLang its prefill may take several windows."""

from dataclasses import replace

import torch

from qcfuse.engines.base import Prefill, Request
from qcfuse.engines.lease import Lease
from qcfuse.fusion.correction import Correction
from qcfuse.fusion.recompute import PrefillWindow
from qcfuse.fusion.select import Selection
from qcfuse.planning.planner import Decision
from qcfuse.store.kv.source import Placed
from qcfuse.trace import Trace


class Task:
    def __init__(
        self, request: Request, trace: Trace, cached_prefix: int, wanted_from: int, *, resumed: bool = False
    ) -> None:
        """The first `cached_prefix` tokens have their KV, which is fused if the request has `resumed` a chat.

        `wanted_from` is as in `PrefillWindow`.
        """
        self.asked = request
        self.request = replace(request, prompt=request.prompt.beyond(cached_prefix))
        """What is left to do."""
        self.trace, self.wanted_from, self.resumed = trace, wanted_from, resumed
        self.ratio = request.ratio
        self.correction: Correction | None = None
        self.lease: Lease | None = None
        self.decision: Decision | None = None
        self.loaded: list[Placed] | None = None
        """The spans whose KV comes from the store, once that is decided."""
        self.spared = 0
        """The rows that the engine's scheduler was told it would not compute."""
        self.repaired = False
        """If so, its time does not say what such a request costs."""
        self.waited_s = 0.0
        self.selection: Selection | None = None
        self.fallback_reason: str | None = None
        self.fused = False
        """Whether any of its KV in the pool came from the store."""
        self.cached_prefix = cached_prefix
        self._reused = torch.zeros(len(request.prompt.tokens), dtype=torch.bool)

    def fall_back(self, reason: str) -> None:
        self.fallback_reason = self.fallback_reason or reason

    def wants(self, positions: range) -> bool:
        """Whether the KV of any of these positions might come from the store."""
        extent = self.request.prompt.extent
        return not self.fallback_reason and positions.start < extent.stop and positions.stop > extent.start

    def rows_spared(self, positions: range) -> int:
        """At least so many of these positions will not run through the model."""
        spans = self.loaded or ()
        chosen = round(self.ratio * sum(len(span.rows) for span in spans)) + len(self.request.distrusted)
        return max(0, sum(len(span.within(positions).rows) for span in spans) - chosen)

    def record(self, window: PrefillWindow, waited_s: float) -> None:
        """Note a fused pass that stood, and how long it waited for the disk."""
        self.waited_s += waited_s
        rows = window.rows
        self._reused[window.positions.start : window.positions.stop] = True
        self._reused[rows[rows < len(self._reused)]] = False
        self.fused = True
        self.trace.lap("recompute")

    def outcome(self) -> Prefill:
        if not self.fused and not self.resumed:
            self.fall_back("the prefix cache held the passages' exact KV")
        reused = self._reused.tolist()
        return Prefill(
            recomputed=[at for at in self.request.prompt.context if not reused[at]],
            fused=self.fused or self.resumed,
            ratio=self.selection.ratio if self.fused and self.selection else None,
            resumed=self.resumed,
            selection_rows=self.selection.rows if self.selection else 0.0,
            cached_prefix=self.cached_prefix,
            found=self.lease.found if self.lease else (),
            fallback_reason=self.fallback_reason,
            plan=self.decision.plan if self.decision else None,
        )
