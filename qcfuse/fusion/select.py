"""Deciding which context tokens to recompute."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.context import Context, Scene
from qcfuse.fusion.seam import KVSource
from qcfuse.trace import Trace


class Selector(ABC):
    """A fusion method: it scores the cached tokens, and the top `ratio` of them are recomputed."""

    name: str = "custom"
    """What the stats call it."""
    encoding: str = "primed"
    """What stands before a chunk when its KV is computed: "primed" (a fixed chat opening) or "bare"."""
    anchor_rule: str = "high-norm"
    """Which of a chunk's tokens the probe sees: "high-norm", "low-norm", "attention", "none" or "all"."""
    anchor_share: float = 0.1
    """How many of them, for the first three rules."""

    @abstractmethod
    def score(self, context: Context) -> Tensor:
        """[tokens]: how much each of `context.tokens` deserves recomputing."""


class Selection(NamedTuple):
    positions: Tensor
    """Ascending: the cached tokens to recompute."""
    source: KVSource
    """Has the KV of the others."""
    rows: float
    """What choosing cost, in rows run through the whole model."""


@torch.inference_mode()
def select(selector: Selector, scene: Scene, ratio: float, trace: Trace) -> Selection:
    """The `ratio` of cached tokens that score highest."""
    positions = scene.source.positions
    count = round(ratio * len(positions))
    if count == 0:
        return Selection(positions[:0], scene.source, 0.0)
    context = Context(scene, selector.anchor_rule, trace)
    scores = torch.as_tensor(selector.score(context)).cpu()
    if scores.shape != positions.shape or bool(scores.isnan().any()):
        raise RequestError(
            f"Method {selector.name!r} must return one number, not NaN, for each of "
            f"{len(positions)} tokens. It returned shape {tuple(scores.shape)}."
        )
    best = scores.argsort(descending=True, stable=True)[:count]
    return Selection(positions[best].sort().values, context._source, context._rows)


def make_plan(length: int, cached: Tensor, selected: Tensor) -> Tensor:
    """The positions of a prompt to compute: the selected ones, and all that are not cached."""
    compute = torch.ones(length, dtype=torch.bool)
    compute[cached] = False
    compute[selected] = True
    return compute.nonzero().flatten()
