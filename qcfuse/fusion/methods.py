"""The built-in fusion methods."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.anchors import ANCHOR_RULES
from qcfuse.fusion.select import Context, Selector

ENCODINGS = ("primed", "bare")


@dataclass(frozen=True, kw_only=True)
class QueryAttention(Selector):
    """Recompute what the question attends to at the critical layers (QCFuse, arXiv 2604.08585)."""

    name: str = "qcfuse"
    encoding: str = "primed"
    anchor_rule: str = "high-norm"
    anchor_share: float = 0.1
    critical_layers: tuple[int, ...] | None = None
    """Counted from 0. None means the middle layer."""

    def score(self, context: Context) -> Tensor:
        return context.attention(self._layers(context.layers)).mean(0)

    def _layers(self, depth: int) -> tuple[int, ...]:
        return (depth // 2,) if self.critical_layers is None else self.critical_layers


@dataclass(frozen=True, kw_only=True)
class Reuse(Selector):
    """Join the cached KV as it is. Its ratio is always 0."""

    name: str = "reuse"
    encoding: str = "bare"

    def score(self, context: Context) -> Tensor:
        return torch.zeros(len(context.tokens))


METHODS: dict[str, Selector | None] = {
    "qcfuse": QueryAttention(),
    "qcfuse-paper": QueryAttention(name="qcfuse-paper", encoding="bare"),
    "reuse": Reuse(),
    "full": None,
}


def resolve_method(method: str | Selector) -> Selector | None:
    """The selector that `method` stands for, checked; None for an ordinary prefill."""
    if isinstance(method, str) and method in METHODS:
        return METHODS[method]
    if not isinstance(method, Selector):
        raise RequestError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    for setting, choices in (("encoding", ENCODINGS), ("anchor_rule", ANCHOR_RULES)):
        if (value := getattr(method, setting)) not in choices:
            raise RequestError(f"There is no {setting} {value!r}. Choose from {', '.join(choices)}.")
    if not 0 <= method.anchor_share <= 1:
        raise RequestError(f"anchor_share is {method.anchor_share}. Give a number from 0 to 1.")
    return method
