"""The built-in fusion methods."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.fusion.context import Context
from qcfuse.fusion.select import Selector
from qcfuse.hashing import digest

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

    def score(self, context: Context) -> Tensor:
        return self._adjust(context.attention(self._layers(context.layers)).mean(0), context)

    def _adjust(self, attention: Tensor, context: Context) -> Tensor:
        scores = attention.clone()
        if self.quote_boost > 1 and (quoted := _quoting(context.tokens, context._question)).any():
            # A phrase that stands everywhere singles nothing out, and would crowd out all else.
            rarity = (_COMMON_QUOTES / float(quoted.float().mean())) ** 2
            scores[quoted] *= min(max(rarity, 1), self.quote_boost)
        if sinks := round(self.sink_share * len(scores)):
            norms = context._key_norms(min(_SINK_LAYER, context.layers - 1))
            scores[norms.topk(sinks, largest=False).indices] += 1 + scores.max()
        return scores

    def _layers(self, depth: int) -> tuple[int, ...]:
        if isinstance(self.critical_layers, str):
            return tuple(range(depth - 1 if self.critical_layers == "last" else 0, depth))
        return (depth // 2,) if self.critical_layers is None else self.critical_layers


@dataclass(frozen=True, kw_only=True)
class _Baseline(Selector):
    """As published, it encodes each chunk with nothing before it."""

    encoding: str = "bare"


@dataclass(frozen=True, kw_only=True)
class Reuse(_Baseline):
    """Join the cached KV as it is. Its ratio is always 0."""

    name: str = "reuse"

    def score(self, context: Context) -> Tensor:
        return torch.zeros(len(context.tokens))


@dataclass(frozen=True, kw_only=True)
class Random(_Baseline):
    """The control. The draw depends on the seed and the passages, and on nothing else."""

    name: str = "random"
    seed: int = 0

    def score(self, context: Context) -> Tensor:
        seed = int(digest(str(self.seed), context.tokens.tolist())[:15], 16)
        return torch.rand(len(context.tokens), generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True, kw_only=True)
class Epic(_Baseline):
    """EPIC: the first tokens of each chunk after the first."""

    name: str = "epic"

    def score(self, context: Context) -> Tensor:
        opens_the_context = context.positions - context.offsets == len(context._scene.prefix_slots)
        return -context.offsets - opens_the_context * len(context.tokens)


@dataclass(frozen=True, kw_only=True)
class CacheBlend(_Baseline):
    """CacheBlend: the tokens whose values at an early layer differ most from the cached ones."""

    name: str = "cacheblend"
    layer: int = 1

    def score(self, context: Context) -> Tensor:
        return context.drift(self.layer)


_PAPER = QueryAttention(name="qcfuse-paper", encoding="bare", sink_share=0, quote_boost=1)

BUILT_IN: tuple[Selector, ...] = (
    QueryAttention(),
    _PAPER,
    replace(_PAPER, name="qclast", critical_layers="last"),
    replace(_PAPER, name="qcall", critical_layers="all"),
    replace(_PAPER, name="prophetkv", anchor_rule="all", critical_layers="all"),
    replace(_PAPER, name="fusionrag", anchor_rule="none", critical_layers="last"),
    CacheBlend(),
    Epic(),
    Random(),
    Reuse(),
)
