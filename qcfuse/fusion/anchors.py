"""Choosing the tokens that stand in for a chunk during the probe."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from qcfuse.fusion.seam import KV, Anchors, Model


def anchor_count(tokens: int, share: float) -> int:
    return math.ceil(round(tokens * share, 6))


def key_norm(model: Model, kv: KV) -> Tensor:
    """[tokens]: key norm, averaged over heads, and over layers after scaling each by its mean."""
    norms = model.mean_over_ranks(torch.linalg.vector_norm(kv.keys, dim=-1, dtype=torch.float32).mean(-1))
    return (norms / norms.mean(dim=1, keepdim=True)).mean(0)


def choose_anchors(scores: Tensor, kv: KV, share: float) -> Anchors:
    """The `share` of a chunk's tokens that score highest, from its stacked KV."""
    rows = scores.topk(anchor_count(len(scores), share)).indices.sort().values.cpu()
    return Anchors(rows, kv.rows(rows))


ANCHOR_RULES: dict[str, Callable[[Model, KV], Tensor]] = {"high-norm": key_norm}
