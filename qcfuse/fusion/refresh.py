"""Exact KV for a prompt's first layers, in place of the cached KV."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse.fusion.rotary import Repositioner
from qcfuse.fusion.seam import KV, Anchors, KVSource, Model, Pending
from qcfuse_kernels import RowLayout, sparse_attention


def exact_layers(model: Model, tokens: Tensor, start: int, prefix: Callable[[int], KV], depth: int) -> KV:
    """The stacked KV of `tokens` [rows], which follow a prefix of length `start`, at the first layers."""
    everything = torch.arange(start + len(tokens))
    layout = RowLayout([everything[start:]], [everything.to(model.device)])
    found: list[KV] = []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
        joined = KV.join([prefix(layer), fresh])
        found.append(joined.rows(slice(start, None)))
        return sparse_attention(queries, *joined, layout, model.scale) if len(found) < depth else None

    model.run(tokens.to(model.device), layout.positions, attend)
    return KV(*map(torch.stack, zip(*found, strict=True)))


@dataclass(frozen=True)
class Refreshed:
    """A `KVSource` whose first layers are `exact`, and whose others are those of `stored`."""

    stored: KVSource
    exact: KV
    """Stacked. The keys are turned back to where their chunks were encoded, as stored ones are."""

    @classmethod
    def of(cls, model: Model, stored: KVSource, in_place: KV) -> "Refreshed":
        return cls(stored, Repositioner(model, -stored.shifts).kv(in_place))

    @property
    def positions(self) -> Tensor:
        return self.stored.positions

    @property
    def shifts(self) -> Tensor:
        return self.stored.shifts

    def anchors(self, depth: int) -> Anchors:
        return self.stored.anchors(depth)

    def keys(self, layer: int) -> Pending[Tensor]:
        return self.stored.keys(layer)

    def layer(self, layer: int) -> Pending[KV]:
        if layer >= len(self.exact.keys):
            return self.stored.layer(layer)
        ready: Future[KV] = Future()
        ready.set_result(self.exact.layer(layer))
        return ready

    def read_ahead(self) -> None:
        """Not the stored layers that `exact` replaces. Reading on starts with the first that is asked for."""

    def touching(self, window: range) -> "Refreshed":
        part = self.stored.touching(window)
        rows = torch.searchsorted(self.positions, part.positions).to(self.exact.keys.device)
        return Refreshed(part, self.exact.rows(rows))
