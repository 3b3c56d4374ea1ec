"""KV that is kept in another form than attention reads, so that every model's has one shape at all layers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.fusion.seam import KV, Geometry


class Latent(NamedTuple):
    """Latent attention keeps one vector for a token: the latent, and then a small rotary key.

    Its first half is kept as the values of one head, and its second as the keys. Only the rotary key turns.
    """

    up: Tensor
    """[size of that vector, 2, heads, query size]: what makes keys and values of it. Values end in zeros."""

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "Latent":
        """From what each unit vector is expanded to: [size of the vector, heads, size]."""
        return cls(torch.stack([keys, pad(values, (0, keys.shape[-1] - values.shape[-1]))], dim=1))

    @staticmethod
    def keep(vector: Tensor) -> KV:
        return KV(*reversed(vector.chunk(2, dim=-1)))

    def expand(self, kept: KV) -> KV:
        vectors = torch.cat([kept.values[:, 0], kept.keys[:, 0]], dim=-1)
        return KV(*(vectors @ self.up.flatten(1)).unflatten(1, self.up.shape[1:]).unbind(1))

    def attend_last(self, query: Tensor, kept: KV, scale: float) -> Tensor:
        """For one row that sees all of `kept`. The query is absorbed, so that nothing is expanded."""
        halves = kept.values[:, 0], kept.keys[:, 0]
        absorbed = torch.einsum("hd,whd->hw", query[0] * scale, self.up[:, 0]).chunk(2, dim=-1)
        weights = torch.addmm(absorbed[0] @ halves[0].T, absorbed[1], halves[1].T).softmax(-1)
        return torch.einsum("hw,whd->hd", torch.cat([weights @ half for half in halves], -1), self.up[:, 1])[
            None
        ]


class Folded(NamedTuple):
    """A layer with wider or fewer heads than others. Each is cut into narrow ones, pair by pair."""

    heads: int
    cuts: int

    def keep(self, fresh: KV, geometry: Geometry) -> KV:
        cut = (
            half.unflatten(2, (2, self.cuts, -1)).transpose(2, 3).flatten(3).flatten(1, 2) for half in fresh
        )
        return KV(*(pad(half, (0, 0, 0, geometry.kv_heads - half.shape[1])) for half in cut))

    def expand(self, kept: KV) -> KV:
        cut = (half[:, : self.heads * self.cuts].unflatten(1, (self.heads, self.cuts)) for half in kept)
        return KV(*(half.unflatten(3, (2, -1)).transpose(2, 3).flatten(2) for half in cut))
