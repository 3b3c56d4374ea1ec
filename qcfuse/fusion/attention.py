"""A layer's attention, with all that its model asks of it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.fusion.interface import KV, AttentionOptions, KVSpec, Model, to_device
from qcfuse_kernels import Placement, RowLayout, rotate, sparse_attention
from qcfuse_kernels.quantise import unpack

# Moving cached keys to their place in a prompt.


def quant_scales_of(model: Model, *index: int | slice) -> Tensor | None:
    return model.quant_scales.table[index] if model.quant_scales else None


def _fetch(model: Model, stored: Tensor, layer: int | slice, half: int) -> Tensor:
    return unpack(to_device(model, stored), model.kv_spec.head_size, quant_scales_of(model, layer, half))


def fetch_keys(model: Model, layer: int, stored: Tensor) -> Tensor:
    return _fetch(model, stored, layer, 0)


def fetch(model: Model, layer: int | slice, stored: KV) -> KV:
    """Stored KV on the model's device, in floating point. Quantised KV travels as it is."""
    return KV(*(_fetch(model, own, layer, half) for half, own in enumerate(stored)))


class Repositioner:
    """Brings stored KV onto the model's device and dtype, each token `shifts` [tokens] positions on.

    Rotations add up, so a move is one more rotation. It takes the model's frequencies but not YaRN's
    attention factor, which the keys already carry.
    """

    def __init__(self, model: Model, shifts: Tensor) -> None:
        self._model, self._dtype = model, model.kv_spec.dtype
        frequencies, self._kinds, pairing = model.rotations
        angles = to_device(model, shifts.float())[:, None, None] * frequencies[:, None]
        self._turns = [(cos, sin, pairing) for cos, sin in zip(angles.cos(), angles.sin(), strict=True)]

    def to(self, slots: Tensor) -> list[Placement]:
        """For each layer."""
        placements = [Placement(slots, *turn) for turn in self._turns]
        return [placements[kind] for kind in self._kinds]

    def keys(self, layer: int, stored: Tensor) -> Tensor:
        keys = fetch_keys(self._model, layer, stored)
        return rotate(keys, *self._turns[self._kinds[layer]]).to(self._dtype)

    def kv(self, layer: int, stored: KV) -> KV:
        return KV(self.keys(layer, stored.keys), _fetch(self._model, stored.values, layer, 1).to(self._dtype))

    def stacked(self, stored: KV) -> KV:
        """Of the first layers, with one rotation for each kind of layer."""
        return self.moved(fetch(self._model, slice(len(stored.keys)), stored))

    def moved(self, stacked: KV) -> KV:
        """Of KV that is on the device already, in floating point."""
        keys, values = stacked
        moved = rotate(keys, *self._turns[0])
        for kind, turn in enumerate(self._turns[1:], 1):
            layers = [layer for layer in range(len(keys)) if self._kinds[layer] == kind]
            moved[layers] = rotate(keys[layers], *turn)
        return KV(moved.to(self._dtype), values.to(self._dtype))


# A layer's attention, with all that its model asks of it.


def attention(
    model: Model, layer: int, queries: Tensor, kv: KV, layout: RowLayout, window: int | None = None
) -> Tensor:
    """As in `sparse_attention`. `window` stands in for the layer's own."""
    cap, sinks, packing = model.attention_options[layer]
    if packing:
        kv, layout = packing.expand(kv.rows(layout.flat_slots)), layout.gathered
    return sparse_attention(queries, *kv, layout, model.scale, window or model.windows[layer], cap, sinks)


def weights_of(scores: Tensor, hidden: Tensor, cap: float | None, sinks: Tensor | None) -> Tensor:
    """The softmax along the last axis of `scores`, for which `sinks` must have an axis of one."""
    scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1)
    return weights if sinks is None else weights * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()


def dense_attention(
    attention_options: AttentionOptions, scale: float, queries: Tensor, kv: KV, seen: Tensor
) -> Tensor:
    """In operations that have gradients. `seen` is [rows, keys]. On a CPU, SDPA's are far slower."""
    keys, values = (half.transpose(0, 1) for half in attention_options.expand(kv))
    rows, heads, size = queries.shape
    grouped = (queries * scale).transpose(0, 1).reshape(len(keys), -1, size)
    scores = (grouped @ keys.mT).view(heads, rows, -1).float()
    sinks = None if attention_options.sinks is None else attention_options.sinks[:, None, None]
    weights = weights_of(scores, ~seen, attention_options.cap, sinks).to(values.dtype)
    return (weights.view(*grouped.shape[:2], -1) @ values).view(heads, rows, -1).transpose(0, 1)


# KV that is kept in another form than attention reads, so that every model's has one shape at all layers.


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

    def keep(self, fresh: KV, kv_spec: KVSpec) -> KV:
        cut = (
            half.unflatten(2, (2, self.cuts, -1)).transpose(2, 3).flatten(3).flatten(1, 2) for half in fresh
        )
        return KV(*(pad(half, (0, 0, 0, kv_spec.kv_heads - half.shape[1])) for half in cut))

    def expand(self, kept: KV) -> KV:
        cut = (half[:, : self.heads * self.cuts].unflatten(1, (self.heads, self.cuts)) for half in kept)
        return KV(*(half.unflatten(3, (2, -1)).transpose(2, 3).flatten(2) for half in cut))
