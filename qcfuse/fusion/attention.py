"""A layer's attention, with all that its model asks of it."""

import torch
from torch import Tensor

from qcfuse.fusion.seam import KV, Model, Traits
from qcfuse_kernels import RowLayout, sparse_attention


def attention(
    model: Model, layer: int, queries: Tensor, kv: KV, layout: RowLayout, window: int | None = None
) -> Tensor:
    """As in `sparse_attention`. `window` stands in for the layer's own."""
    cap, sinks, packing = model.traits[layer]
    if packing:
        kv, layout = packing.expand(kv.rows(layout.flat_slots)), layout.gathered
    return sparse_attention(queries, *kv, layout, model.scale, window or model.windows[layer], cap, sinks)


def weights_of(scores: Tensor, hidden: Tensor, cap: float | None, sinks: Tensor | None) -> Tensor:
    """The softmax along the last axis of `scores`, for which `sinks` must have an axis of one."""
    scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1)
    return weights if sinks is None else weights * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()


def dense_attention(traits: Traits, scale: float, queries: Tensor, kv: KV, seen: Tensor) -> Tensor:
    """In operations that have gradients. `seen` is [rows, keys]. On a CPU, SDPA's are far slower."""
    keys, values = (half.transpose(0, 1) for half in traits.expand(kv))
    rows, heads, size = queries.shape
    grouped = (queries * scale).transpose(0, 1).reshape(len(keys), -1, size)
    scores = (grouped @ keys.mT).view(heads, rows, -1).float()
    sinks = None if traits.sinks is None else traits.sinks[:, None, None]
    weights = weights_of(scores, ~seen, traits.cap, sinks).to(values.dtype)
    return (weights.view(*grouped.shape[:2], -1) @ values).view(heads, rows, -1).transpose(0, 1)
