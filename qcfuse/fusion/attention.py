"""One layer's attention, and preparing stored KV for it: dequantising, rotating and reshaping.

`LatentLayout` and `FoldedLayout` convert unusual KV, so that a model's stored KV has one shape at all its
layers.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.fusion.interface import KV, AttentionOptions, KVSpec, Model, to_device
from qcfuse_kernels import Placement, RowLayout, rotate, sparse_attention
from qcfuse_kernels.quantise import unpack


def quant_scales_of(model: Model, *index: int | slice) -> Tensor | None:
    return model.quant_scales.table[index] if model.quant_scales else None


def _fetch(model: Model, stored: Tensor, layer: int | slice, half: int) -> Tensor:
    return unpack(to_device(model, stored), model.kv_spec.head_size, quant_scales_of(model, layer, half))


def fetch_keys(model: Model, layer: int, stored: Tensor) -> Tensor:
    return _fetch(model, stored, layer, 0)


def fetch_kv(model: Model, layer: int | slice, stored: KV) -> KV:
    """Stored KV on the model's device, in floating point. Quantised KV is unpacked after the transfer."""
    return KV(*(_fetch(model, tensor, layer, half) for half, tensor in enumerate(stored)))


class Repositioner:
    """Converts stored KV to the model's device and dtype, and moves each token by `shifts` [tokens]
    positions.

    RoPE rotations add up, so a move is one more rotation. It uses the model's frequencies but not YaRN's
    attention factor, which the keys already carry.
    """

    def __init__(self, model: Model, shifts: Tensor) -> None:
        self._model, self._dtype = model, model.kv_spec.dtype
        frequencies, self._kinds, pairing = model.rope_params
        angles = to_device(model, shifts.float())[:, None, None] * frequencies[:, None]
        self._rotations = [(cos, sin, pairing) for cos, sin in zip(angles.cos(), angles.sin(), strict=True)]

    def to(self, slots: Tensor) -> list[Placement]:
        """Each layer's `Placement`, with which the `place` kernel moves the tokens into these slots."""
        placements = [Placement(slots, *rotation) for rotation in self._rotations]
        return [placements[kind] for kind in self._kinds]

    def keys(self, layer: int, stored: Tensor) -> Tensor:
        keys = fetch_keys(self._model, layer, stored)
        return rotate(keys, *self._rotations[self._kinds[layer]]).to(self._dtype)

    def kv(self, layer: int, stored: KV) -> KV:
        return KV(self.keys(layer, stored.keys), _fetch(self._model, stored.values, layer, 1).to(self._dtype))

    def stacked(self, stored: KV) -> KV:
        """Fetch and move the stacked KV of the first layers."""
        return self.moved(fetch_kv(self._model, slice(len(stored.keys)), stored))

    def moved(self, stacked: KV) -> KV:
        """Move stacked KV that is already on the device in floating point, one rotation per kind of layer."""
        keys, values = stacked
        moved = rotate(keys, *self._rotations[0])
        for kind, rotation in enumerate(self._rotations[1:], 1):
            layers = [layer for layer in range(len(keys)) if self._kinds[layer] == kind]
            moved[layers] = rotate(keys[layers], *rotation)
        return KV(moved.to(self._dtype), values.to(self._dtype))


def attention(
    model: Model, layer: int, queries: Tensor, kv: KV, layout: RowLayout, window: int | None = None
) -> Tensor:
    """Run `sparse_attention` with the layer's options. `window` overrides the layer's sliding window."""
    cap, sinks, kv_layout = model.attention_options[layer]
    if kv_layout:
        kv, layout = kv_layout.expand(kv.rows(layout.flat_slots)), layout.gathered
    return sparse_attention(queries, *kv, layout, model.scale, window or model.windows[layer], cap, sinks)


def attention_weights(scores: Tensor, hidden: Tensor, cap: float | None, sinks: Tensor | None) -> Tensor:
    """Attention weights along the last axis, masked where `hidden`. `sinks` must have size 1 on that axis."""
    scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1)
    return weights if sinks is None else weights * (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()


def dense_attention(
    attention_options: AttentionOptions, scale: float, queries: Tensor, kv: KV, seen: Tensor
) -> Tensor:
    """Differentiable attention under the mask `seen` [rows, keys]. On a CPU, SDPA's is far slower."""
    keys, values = (half.transpose(0, 1) for half in attention_options.expand(kv))
    rows, heads, size = queries.shape
    grouped = (queries * scale).transpose(0, 1).reshape(len(keys), -1, size)
    scores = (grouped @ keys.mT).view(heads, rows, -1).float()
    sinks = None if attention_options.sinks is None else attention_options.sinks[:, None, None]
    weights = attention_weights(scores, ~seen, attention_options.cap, sinks).to(values.dtype)
    return (weights.view(*grouped.shape[:2], -1) @ values).view(heads, rows, -1).transpose(0, 1)


class LatentLayout(NamedTuple):
    """The `KVLayout` of latent attention (MLA), which caches one vector per token: a latent and a rotary key.

    The vector's first half is stored as one head's values, and its second as the keys. Only the rotary key is
    rotated.
    """

    up: Tensor
    """[vector size, 2, heads, query size]: projects the vector to keys and to zero-padded values."""

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "LatentLayout":
        """Build it from the keys and values that each unit vector expands to: [vector size, heads, size]."""
        return cls(torch.stack([keys, pad(values, (0, keys.shape[-1] - values.shape[-1]))], dim=1))

    @staticmethod
    def keep(vector: Tensor) -> KV:
        return KV(*reversed(vector.chunk(2, dim=-1)))

    def expand(self, kept: KV) -> KV:
        vectors = torch.cat([kept.values[:, 0], kept.keys[:, 0]], dim=-1)
        return KV(*(vectors @ self.up.flatten(1)).unflatten(1, self.up.shape[1:]).unbind(1))

    def attend_last(self, query: Tensor, kept: KV, scale: float) -> Tensor:
        """Attention for one row that sees all of `kept`. `up` is absorbed, so the KV is never expanded."""
        halves = kept.values[:, 0], kept.keys[:, 0]
        absorbed = torch.einsum("hd,whd->hw", query[0] * scale, self.up[:, 0]).chunk(2, dim=-1)
        weights = torch.addmm(absorbed[0] @ halves[0].T, absorbed[1], halves[1].T).softmax(-1)
        attended = torch.cat([weights @ half for half in halves], -1)
        return torch.einsum("hw,whd->hd", attended, self.up[:, 1])[None]


class FoldedLayout(NamedTuple):
    """The `KVLayout` of a layer with wider or fewer heads than the others.

    Each head is stored as `cuts` narrow ones, which keep its rotary pairs together.
    """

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
