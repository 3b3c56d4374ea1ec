"""Computing the KV of chunks, each alone behind a primer."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.recompute import PrefillWindow, Watch, recompute
from qcfuse.fusion.seam import KV, Adapter, Model
from qcfuse.fusion.select import checked_scores
from qcfuse.fusion.selector import Selector


@torch.inference_mode()
def encode(
    model: Model,
    chunks: Sequence[Sequence[int]],
    primer: Sequence[int] = (),
    primer_kv: KV | None = None,
    watch: Watch | None = None,
    adapter: Adapter | None = None,
) -> list[KV]:
    """Each chunk's stacked KV, from one forward pass. `primer_kv` is `encode` of the primer alone."""
    bounds = list(pairwise(accumulate(map(len, chunks), initial=len(primer))))
    scratch = model.geometry.empty(bounds[-1][1], model.device)
    shared = torch.arange(len(primer), device=model.device)
    if primer_kv is not None:
        scratch.write(shared, primer_kv)
    windows = [
        PrefillWindow(
            tokens=torch.tensor([*primer, *chunk]),
            slots=torch.cat([shared, torch.arange(start, end, device=model.device)]),
            positions=range(len(primer), len(primer) + len(chunk)),
            adapter=adapter,
            adapted=range(len(primer) + len(chunk)),
        )
        for chunk, (start, end) in zip(chunks, bounds, strict=True)
    ]
    recompute(model, scratch.layer, windows, kv_only=True, watch=watch)
    return [scratch.rows(slice(start, end)) for start, end in bounds]


def shape_entry(method: Selector | None, model: Model, exact: KV) -> tuple[KV, Tensor | None]:
    """A chunk's stacked KV as `method` would store it, and its own scores for the anchors if it has any."""
    if method is None:
        return exact, None
    returned: Any = method.transform_kv(*exact)
    halves = list(returned) if isinstance(returned, tuple | list | Tensor) else []
    if [getattr(half, "shape", None) for half in halves] != [exact.keys.shape] * 2:
        raise RequestError(
            f"The transform of method {method.name!r} must return keys and values, and keep the shape."
        )
    kv = KV(*map(torch.as_tensor, halves))
    if not all(half.isfinite().all() for half in kv):
        raise RequestError(f"The transform of method {method.name!r} returned a number that is not finite.")
    if (scores := method.score_anchors(*kv)) is None:
        return kv, None
    return kv, model.mean_over_ranks(checked_scores(method, scores, kv.keys.shape[1]).float())
