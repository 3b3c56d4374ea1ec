"""The methods that need no probe."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.fusion.context import Context
from qcfuse.fusion.selector import Selector
from qcfuse.hashing import digest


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
        opens_the_context = context.positions - context.offsets == context.prefix_length
        return -context.offsets - opens_the_context * len(context.tokens)


@dataclass(frozen=True, kw_only=True)
class CacheBlend(_Baseline):
    """CacheBlend: the tokens whose values at an early layer differ most from the cached ones."""

    name: str = "cacheblend"
    layer: int = 1

    def score(self, context: Context) -> Tensor:
        return context.drift(self.layer)


@dataclass(frozen=True, kw_only=True)
class DraftGuided(_Baseline):
    """Draft a few tokens over the cached KV, and recompute long runs from where their attention lands.

    An answer that is copied moves along its passage, so the runs reach on beyond the draft.
    """

    name: str = "draft-guided"
    tokens: Annotated[int, Field(ge=1, le=64)] = 4
    run: Annotated[int, Field(ge=1, le=1024)] = 32

    def score(self, context: Context) -> Tensor:
        peaks, before = context.draft(self.tokens).attention.amax(0), self.run // 4
        return pad(peaks, (self.run - before - 1, before)).unfold(0, self.run, 1).amax(1)
