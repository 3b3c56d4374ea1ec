"""How far the cached KV is from the exact KV at an early layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse.fusion.attention import attention
from qcfuse.fusion.probe import check_layers
from qcfuse.fusion.recurrence import carrying
from qcfuse.fusion.rotary import fetch
from qcfuse.fusion.seam import KV, CachedPrompt, Tailoring, sent
from qcfuse_kernels import RowLayout


@dataclass(frozen=True)
class Drift:
    distances: Tensor
    """[tokens]: the squared distance between each token's exact and cached values."""
    exact: KV
    """Stacked, up to that layer, with a row for each position of the prompt."""
    rows: float
    """The cost, in rows run through the whole model."""


def measure_drift(prompt: CachedPrompt, layer: int) -> Drift:
    """Run all that follows the prefix up to `layer`."""
    model, start = prompt.model, len(prompt.prefix_slots)
    check_layers(model, [layer])
    reading, everything = prompt.source.layer(layer), torch.arange(len(prompt.tokens))
    layout = RowLayout([everything[start:]], [sent(model, everything)])
    found: list[KV] = []

    def attend(at: int, queries: Tensor, fresh: KV) -> Tensor | None:
        prompt.trace.mark_layer(at)
        found.append(KV.join([prompt.prefix(at), fresh]))
        return attention(model, at, queries, found[-1], layout) if at < layer else None

    recur = carrying({start: dict(prompt.state)}, start, everything[start:]) if model.blank else None
    model.run(sent(model, prompt.tokens[start:]), layout.positions, attend, Tailoring(recur=recur))
    exact = KV(*map(torch.stack, zip(*found, strict=True)))
    values = exact.values[layer, sent(model, prompt.source.positions)]
    difference = values.float() - fetch(model, layer, KV.join(reading.result())).values
    distances = model.mean_over_ranks(difference.square().sum((1, 2))).cpu()
    prompt.trace.lap("drift")
    return Drift(distances, exact, len(layout.positions) * layer / model.geometry.layers)
