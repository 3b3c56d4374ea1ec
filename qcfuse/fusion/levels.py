"""Each channel's mean and unit for KV in 4 bits, from one pass over a sample of text.

Entries do not hold them. Every process finds them again, alike but for rounding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcfuse.fusion.encode import encode, prime
from qcfuse.fusion.rotary import Repositioner
from qcfuse.fusion.seam import Levels, Model
from qcfuse.hashing import digest

_LEAST_SHARE = 0.05
"""Of its head's mean unit. A channel that the sample left idle may yet be used."""


def _bounded(units: Tensor) -> Tensor:
    return units.maximum(_LEAST_SHARE * units.mean(-1, keepdim=True)).clamp(min=1e-6)


@torch.inference_mode()
def find_levels(model: Model, sample: Sequence[int]) -> Levels:
    """Every rank must call it. A key's channel gets finer steps the larger the queries that it meets."""
    queries, skipped = list[Tensor](), len(sample) // 6  # The first tokens are sinks, and unlike a chunk's.
    ((kv, _),) = encode(
        model,
        [sample],
        prime(model),
        lambda _, own: queries.append(own[skipped:].to(torch.float32, copy=True)),
    )
    behind_it = torch.full((len(sample) - skipped,), len(sample) - skipped)
    moved = Repositioner(model, behind_it).stacked(kv.rows(slice(skipped, None)))
    spreads, means = torch.std_mean(torch.stack(moved, 1).float(), 2, keepdim=True)
    units = _bounded(spreads)
    for layer, own in enumerate(queries):
        if not model.traits[layer].packing:
            sizes = own.unflatten(1, (model.geometry.kv_heads, -1)).square().mean((0, 2)).sqrt()
            units[layer, 0] = (units[layer, 0] / _bounded(sizes)).sqrt()
    return Levels(torch.stack([means, units], 2), digest(sample))
