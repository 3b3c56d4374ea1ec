"""QCFuse's own method. With other settings it is also each published method that probes with the question."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.fusion.context import Context
from qcfuse.fusion.selector import Selector

_DRIFT_POWER = 1.5
_SINK_LAYER = 3
_QUOTE_TOKENS = 4
_AFTER_QUOTE = 12
_COMMON_QUOTES = 0.45
"""The share of the context at which quotes count for nothing."""


def _quoting(tokens: Tensor, question: Tensor) -> Tensor:
    """[tokens]: which are in a run that the question has too, or soon after one."""
    if min(len(tokens), len(question)) < _QUOTE_TOKENS:
        return torch.zeros(len(tokens), dtype=torch.bool)
    mix = 1_000_003 ** torch.arange(_QUOTE_TOKENS)
    ours, theirs = ((ids.unfold(0, _QUOTE_TOKENS, 1) * mix).sum(1) for ids in (tokens, question))
    reach = _QUOTE_TOKENS + _AFTER_QUOTE
    return pad(torch.isin(ours, theirs), (reach - 1, _QUOTE_TOKENS - 1)).unfold(0, reach, 1).any(1)


@dataclass(frozen=True, kw_only=True)
class QueryAttention(Selector):
    """Recompute what the question attends to at the critical layers (QCFuse, arXiv 2604.08585)."""

    name: str = "qcfuse"
    encoding: str = "primed"
    anchor_rule: str = "high-norm"
    anchor_share: float = 0.1
    critical_layers: tuple[int, ...] | Literal["last", "all"] | None = None
    """Counted from 0. None leaves them to the model's profile."""
    sink_share: float = 0.025
    """The share of tokens, those with the lowest key norm at an early layer, that are recomputed first.

    A model turns some of these into attention sinks. Which ones depends on all that came before, so the
    cache often has it wrong, and the critical layer's attention passes them over.
    """
    quote_boost: float = 20.0
    """The most that a score is multiplied by where a passage quotes the question, and just after.

    The answer is often copied from there, but the question itself does not attend to it yet. Passages that
    share the phrase also need one another, or the model cannot tell their facts apart.
    """
    corrected: bool = True

    def score(self, context: Context) -> Tensor:
        return adjust(self, context.attention(self.layers_to_probe(context)).mean(0), context)

    def layers_to_probe(self, context: Context) -> Sequence[int]:
        if isinstance(self.critical_layers, str):
            return range(context.layers - 1 if self.critical_layers == "last" else 0, context.layers)
        return context.critical_layers if self.critical_layers is None else self.critical_layers


def adjust(method: QueryAttention, attention: Tensor, context: Context) -> Tensor:
    """[tokens]: attention weighted by expected drift, with quotes boosted and likely sinks put first."""
    scores = attention * context.expected_drift**_DRIFT_POWER
    if method.quote_boost > 1 and (quoted := _quoting(context.tokens, context.question)).any():
        # A phrase that stands everywhere singles nothing out, and would crowd out all else.
        rarity = (_COMMON_QUOTES / float(quoted.float().mean())) ** 2
        scores[quoted] *= min(max(rarity, 1), method.quote_boost)
    if sinks := round(method.sink_share * len(scores)):
        norms = context.key_norms(min(_SINK_LAYER, context.layers - 1))
        scores[norms.topk(sinks, largest=False).indices] += 1 + scores.max()
    return scores
