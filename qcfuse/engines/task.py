"""A request's way through the pipeline. On SGLang its prefill may take several windows."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from qcfuse.correction.shift import Correction, PromptCorrection
from qcfuse.engines.base import Prefill
from qcfuse.engines.lease import Lease
from qcfuse.fusion.recompute import PrefillWindow
from qcfuse.fusion.refresh import Refresher
from qcfuse.fusion.seam import KVSource, as_ids
from qcfuse.fusion.select import Selection
from qcfuse.kv.planning.planner import Decision
from qcfuse.kv.source import Placed
from qcfuse.prompt.tokens import Prompt
from qcfuse.request import Request
from qcfuse.trace import Trace


@dataclass(eq=False)
class Task:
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
    lease: Lease | None = None
    decision: Decision | None = None
    loaded: list[Placed] | None = None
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

    def refresher(self) -> Refresher | None:
        """For a prefill that is done, if its method recomputes while decoding."""
        if not (self.fused and self.request.refreshes):
            return None
        assert self.request.selector and self.source and self.selection and self.selection.scores is not None
        stale, tokens = self._reused[self.source.positions], as_ids(self.prompt.tokens)
        return Refresher(
            self.request.selector, tokens, self.source.positions[stale], self.selection.scores[stale]
        )

    def outcome(self) -> Prefill:
        if not self.fused and not self.resumed:
            self.fall_back("the prefix cache held the passages' exact KV")
        context = as_ids(self.prompt.context)
        return Prefill(
            recomputed=context[~self._reused[context]].tolist(),
            fused=self.fused or self.resumed,
            ratio=self.selection.ratio if self.fused and self.selection else None,
            resumed=self.resumed,
            selection_rows=self.selection.rows if self.selection else 0.0,
            cached_prefix=self.cached_prefix,
            found=self.lease.found if self.lease else (),
            fallback_reason=self.fallback_reason,
            plan=self.decision.plan if self.decision else None,
        )
