"""Choosing the tokens that stand in for a chunk during the probe."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qcfuse.fusion.probe import attention_received
from qcfuse.fusion.seam import KV, Anchors, Model

Rule = Callable[[Model, KV, Sequence[Tensor]], Tensor]
"""Scores a chunk's tokens, from its stacked KV and, if the rule needs them, each layer's queries."""


def anchor_count(tokens: int, share: float) -> int:
    return math.ceil(round(tokens * share, 6))


def key_norms(model: Model, keys: Tensor) -> Tensor:
    """[..., tokens], averaged over every rank's heads."""
    return model.mean_over_ranks(torch.linalg.vector_norm(keys, dim=-1, dtype=torch.float32).mean(-1))


def high_norm(model: Model, kv: KV, queries: Sequence[Tensor] = ()) -> Tensor:
    """Key norm, averaged over heads, and over layers after scaling each by its mean."""
    norms = key_norms(model, kv.keys)
    return (norms / norms.mean(dim=1, keepdim=True)).mean(0)


def low_norm(model: Model, kv: KV, queries: Sequence[Tensor] = ()) -> Tensor:
    return -high_norm(model, kv)


def most_attended(model: Model, kv: KV, queries: Sequence[Tensor]) -> Tensor:
    """The attention that a token gets within its chunk, averaged over the rows that can see it."""
    expanded = (traits.expand(kv.layer(layer)).keys for layer, traits in enumerate(model.traits))
    layers = zip(queries, expanded, model.windows, strict=True)
    received = torch.stack(
        [
            attention_received(own, keys, model.scale, causal=True, window=window)
            for own, keys, window in layers
        ]
    ).mean(0)
    return model.mean_over_ranks(received) / torch.arange(len(received), 0, -1, device=received.device)


def choose_anchors(scores: Tensor, kv: KV, share: float) -> Anchors:
    """The `share` of a chunk's tokens that score highest, from its stacked KV."""
    rows = scores.topk(anchor_count(len(scores), share)).indices.sort().values.cpu()
    return Anchors(rows, kv.rows(rows))


STORED_RULES: dict[str, Rule] = {"high-norm": high_norm, "low-norm": low_norm, "attention": most_attended}
NEED_QUERIES = ("attention",)
# The probe sees no token, or every one. Neither needs anchors of its own in the store.
ANCHOR_RULES = (*STORED_RULES, "none", "all")
