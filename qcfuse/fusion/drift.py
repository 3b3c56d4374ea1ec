"""How far the cached KV is from the exact KV at an early layer. The exact KV is then kept."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse.fusion.rotary import Repositioner, fetch
from qcfuse.fusion.seam import KV, CachedPrompt, KVSource, Model, Pending
from qcfuse_kernels import RowLayout, sparse_attention


@dataclass(frozen=True)
class Drift:
    distances: Tensor
    """[tokens]: the squared distance between each token's exact and cached values."""
    source: KVSource
    """Has the exact KV at this layer and below, and the cached KV above."""
    rows: float
    """The cost, in rows run through the whole model."""


def measure_drift(prompt: CachedPrompt, layer: int) -> Drift:
    model, stored, start = prompt.model, prompt.source, len(prompt.prefix_slots)
    reading = stored.layer(layer)
    exact = _exact_layers(model, prompt.tokens[start:], start, prompt.prefix, layer + 1)
    exact = exact.rows((stored.positions - start).to(model.device))
    difference = exact.values[layer].float() - fetch(model, KV.join(reading.result()).values)
    return Drift(
        model.mean_over_ranks(difference.square().sum((1, 2))).cpu(),
        _Refreshed(stored, Repositioner(model, -stored.shifts).kv(exact)),
        (len(prompt.tokens) - start) * layer / model.geometry.layers,
    )


def _exact_layers(model: Model, tokens: Tensor, start: int, prefix: Callable[[int], KV], depth: int) -> KV:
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
class _Refreshed:
    """A `KVSource` whose first layers are `exact`, and whose others are those of `stored`."""

    stored: KVSource
    exact: KV
    """Stacked. The keys are turned back to where their chunks were encoded, as stored ones are."""

    @property
    def positions(self) -> Tensor:
        return self.stored.positions

    @property
    def shifts(self) -> Tensor:
        return self.stored.shifts

    def anchors(self, depth: int) -> tuple[Tensor, Sequence[KV]]:
        return self.stored.anchors(depth)

    def keys(self, layer: int) -> Pending[Sequence[Tensor]]:
        return self.stored.keys(layer)

    def layer(self, layer: int) -> Pending[Sequence[KV]]:
        if layer >= len(self.exact.keys):
            return self.stored.layer(layer)
        ready: Future[Sequence[KV]] = Future()
        ready.set_result([self.exact.layer(layer)])
        return ready

    def read_ahead(self) -> None:
        """Not the stored layers that `exact` replaces. Reading on starts with the first that is asked for."""

    def touching(self, window: range) -> "_Refreshed":
        part = self.stored.touching(window)
        rows = torch.searchsorted(self.positions, part.positions).to(self.exact.keys.device)
        return _Refreshed(part, self.exact.rows(rows))
