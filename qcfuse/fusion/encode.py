"""Computing the KV of chunks, each alone behind a primer."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch

from qcfuse.fusion.recompute import Fill, Watch, recompute
from qcfuse.fusion.seam import KV, Model


@torch.inference_mode()
def encode(
    model: Model,
    chunks: Sequence[Sequence[int]],
    primer: Sequence[int] = (),
    primer_kv: KV | None = None,
    watch: Watch | None = None,
) -> list[KV]:
    """Each chunk's stacked KV, from one forward pass. `primer_kv` is `encode` of the primer alone."""
    bounds = list(pairwise(accumulate(map(len, chunks), initial=len(primer))))
    scratch = model.geometry.empty(bounds[-1][1], model.device)
    shared = torch.arange(len(primer), device=model.device)
    if primer_kv is not None:
        scratch.write(shared, primer_kv)
    fills = [
        Fill(
            tokens=torch.tensor([*primer, *chunk]),
            slots=torch.cat([shared, torch.arange(start, end, device=model.device)]),
            window=range(len(primer), len(primer) + len(chunk)),
        )
        for chunk, (start, end) in zip(chunks, bounds, strict=True)
    ]
    recompute(model, scratch.layer, fills, kv_only=True, watch=watch)
    return [scratch.rows(slice(start, end)) for start, end in bounds]
