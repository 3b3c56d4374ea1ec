"""The built-in methods. QCFuse's is `QueryAttention`, and the others that probe are variants of it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.fusion.correction import SINK_LAYER, quote_mask
from qcfuse.fusion.method_api import Context, Selector
from qcfuse.utils.hashing import digest

log = logging.getLogger(__name__)


_DRIFT_POWER = 1.5
_COMMON_QUOTES = 0.45
"""Quotes of the question get no boost once they cover this share of the context."""


@lru_cache(64)
def _warn_ranker_unused(name: str) -> None:
    log.warning(
        "Method %.80r sets critical_layers, sink_share or quote_boost, so it selects by those fixed rules, "
        "and not by the model's fitted ranker.",
        name,
    )


@dataclass(frozen=True, kw_only=True)
class QueryAttention(Selector):
    """Recompute what the question attends to at the critical layers (QCFuse, arXiv 2604.08585).

    If the model has a fitted ranker, the ranker turns that attention into scores. Changing `critical_layers`,
    `sink_share` or `quote_boost` turns the ranker off, so that `apply_fixed_rules` scores the tokens instead.
    """

    name: str = "qcfuse"
    encoding: str = "template"  # A chunk is encoded behind the primer, and behind its template primer if any.
    anchor_rule: str = "high-norm"
    anchor_share: float = 0.1
    critical_layers: tuple[int, ...] | Literal["last", "all"] | None = None
    """The layers to probe, counted from 0. None takes them from the model's profile."""
    sink_share: float = 0.025
    """The share of tokens, those with the lowest key norm at an early layer, that are recomputed first.

    A model turns some of these into attention sinks. Which ones depends on all the text before, so the cached
    KV is often wrong there, and attention at the critical layer does not reveal them.
    """
    quote_boost: float = 20.0
    """The largest factor on the scores of tokens in, and just after, a passage's quote of the question.

    The answer is often copied from there, but the question itself does not attend to it yet. Passages that
    share the phrase also need to attend to one another, or the model cannot tell their facts apart.
    """
    corrected: bool = True  # The model's fitted correction is added to the cached KV.
    cautious: bool = True  # Look-alikes are recomputed too, unless the caller gives a ratio.

    def score(self, context: Context) -> Tensor:
        layers, defaults = self.layers_to_probe(context), QueryAttention
        custom_rules = (self.sink_share, self.quote_boost) != (defaults.sink_share, defaults.quote_boost)
        custom_layers = self.critical_layers is not None or layers != context.critical_layers
        if custom_rules or custom_layers:
            if context.has_ranker:
                _warn_ranker_unused(self.name)
            harm = None
        else:
            harm = context.expected_harm()
        return apply_fixed_rules(self, context.attention(layers).mean(0), context) if harm is None else harm

    def layers_to_probe(self, context: Context) -> Sequence[int]:
        if isinstance(self.critical_layers, str):
            return range(context.layers - 1 if self.critical_layers == "last" else 0, context.layers)
        return context.critical_layers if self.critical_layers is None else self.critical_layers


def apply_fixed_rules(method: QueryAttention, attention: Tensor, context: Context) -> Tensor:
    """Weigh attention by how wrong each token's cached KV may be, then boost quotes and put sinks first."""
    scores = attention * context.expected_drift**_DRIFT_POWER
    if method.quote_boost > 1 and (quoted := quote_mask(context.tokens, context.question)).any():
        # A phrase that occurs everywhere says little, and boosting it would crowd out all other tokens.
        rarity = (_COMMON_QUOTES / float(quoted.float().mean())) ** 2
        scores[quoted] *= min(max(rarity, 1), method.quote_boost)
    if not context.is_hybrid and (sinks := round(method.sink_share * len(scores))):
        norms = context.key_norms(min(SINK_LAYER, context.layers - 1))
        scores[norms.topk(sinks, largest=False).indices] += 1 + scores.max()
    return scores


@dataclass(frozen=True, kw_only=True)
class _Baseline(Selector):
    """A method that needs no probe. As published, it encodes each chunk with no primer."""

    encoding: str = "bare"


@dataclass(frozen=True, kw_only=True)
class Reuse(_Baseline):
    """Join the cached KV as it is. Its ratio is always 0."""

    name: str = "reuse"

    def score(self, context: Context) -> Tensor:
        return torch.zeros(len(context.tokens))


@dataclass(frozen=True, kw_only=True)
class Random(_Baseline):
    """Recompute random tokens, as a control. The draw depends only on the seed and the passages."""

    name: str = "random"
    seed: int = 0

    def score(self, context: Context) -> Tensor:
        seed = int(digest(str(self.seed), context.tokens.tolist())[:15], 16)
        return torch.rand(len(context.tokens), generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True, kw_only=True)
class Epic(_Baseline):
    """EPIC: recompute each chunk's first tokens, except in the chunk that opens the context."""

    name: str = "epic"

    def score(self, context: Context) -> Tensor:
        opens_the_context = context.positions - context.offsets == context.prefix_length
        return -context.offsets - opens_the_context * len(context.tokens)


@dataclass(frozen=True, kw_only=True)
class CacheBlend(_Baseline):
    """CacheBlend: recompute the tokens whose exact values at an early layer differ most from the cached."""

    name: str = "cacheblend"
    layer: int = 1

    def score(self, context: Context) -> Tensor:
        return context.drift(self.layer)


@dataclass(frozen=True, kw_only=True)
class DraftGuided(_Baseline):
    """Draft a few tokens over the cached KV, and recompute long runs from where their attention lands.

    An answer that is copied moves along its passage, so each run extends beyond what the draft attended to.
    """

    name: str = "draft-guided"
    tokens: Annotated[int, Field(ge=1, le=64)] = 4  # This many tokens are drafted.
    run: Annotated[int, Field(ge=1, le=1024)] = 32  # Each run has this many tokens.

    def score(self, context: Context) -> Tensor:
        # Spread each token's attention over a run, of which a quarter lies before the token.
        peaks, before = context.draft(self.tokens).attention.amax(0), self.run // 4
        return pad(peaks, (self.run - before - 1, before)).unfold(0, self.run, 1).amax(1)


_PAPER = QueryAttention(
    name="qcfuse-paper", encoding="bare", sink_share=0, quote_boost=1, corrected=False, cautious=False
)

BUILT_IN: tuple[Selector, ...] = (
    QueryAttention(),
    _PAPER,
    replace(_PAPER, name="qclast", critical_layers="last"),
    replace(_PAPER, name="qcall", critical_layers="all"),
    replace(_PAPER, name="prophetkv", anchor_rule="all", critical_layers="all"),
    replace(_PAPER, name="fusionrag", anchor_rule="none", critical_layers="last"),
    CacheBlend(),
    DraftGuided(),
    Epic(),
    Random(),
    Reuse(),
)
