"""Decoding within a fixed budget of KV (H2O: Zhang et al., 2023)."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.attention import attention_weights
from qcfuse.fusion.interface import KV

_OBSERVED_ROWS = 32
"""The attention of this many final prompt tokens seeds the totals. Fusion never runs most of the others."""
_UNUSED = -1


def _weights(model: TransformersModel, layer: int, queries: Tensor, keys: Tensor, masked: Tensor) -> Tensor:
    """Attention weights [KV heads, rows, group, slots]. `masked` is [KV heads or 1, rows or 1, slots]."""
    grouped = queries.unflatten(1, (keys.shape[1], -1)).transpose(0, 1) * model.scale
    scores = (grouped.flatten(1, 2) @ keys.permute(1, 2, 0)).unflatten(1, grouped.shape[1:3]).float()
    cap, sinks, _ = model.attention_options[layer]
    return attention_weights(
        scores, masked[:, :, None], cap, None if sinks is None else sinks.view(len(scores), 1, -1, 1)
    )


def _attended(weights: Tensor, values: Tensor) -> Tensor:
    mixed = weights.flatten(1, 2).to(values.dtype) @ values.transpose(0, 1)
    return mixed.unflatten(1, weights.shape[1:3]).transpose(0, 1).flatten(1, 2)


class HeavyHitters:
    """A request's KV, cut to `budget` tokens per KV head: half the latest, and half the most attended to."""

    @torch.inference_mode()
    def __init__(self, model: TransformersModel, kv: KV, prompt: Sequence[int], budget: int) -> None:
        """Choose the tokens to keep, and copy their rows out of the prompt's stacked `kv`."""
        self._model, self._recent = model, budget // 2
        windows = [window or torch.iinfo(torch.int32).max for window in model.windows]
        self._windows = torch.tensor(windows, device=model.device)[:, None, None]
        length, kept = len(prompt), min(len(prompt), budget)
        totals = self._observe(kv.rows(slice(length)), prompt)
        ranking = totals.clone()
        ranking[..., max(0, length - self._recent) :] = torch.inf
        # [layers, KV heads, slots], like the totals: the position of the token in each slot.
        positions = ranking.topk(kept).indices.sort().values
        self._positions = positions.new_full((*positions.shape[:2], budget), _UNUSED)
        self._positions[..., :kept] = positions
        self._totals = totals.new_full(self._positions.shape, -torch.inf)
        self._totals[..., :kept] = totals.gather(-1, positions)
        rows = self._positions.clamp(min=0).transpose(1, 2)[..., None].expand(-1, -1, -1, kv.keys.shape[-1])
        self.kv = KV(*(half.gather(1, rows) for half in kv))

    @torch.inference_mode()
    def advance(self, token: int, position: int) -> Tensor:
        """Decode a token, evicting an out-of-window or least attended one. Return its hidden state."""
        recent = self._positions > position - self._recent
        first_seen = (position + 1 - self._windows).clamp(min=0)
        worth = self._totals.masked_fill(recent, torch.inf).masked_fill_(
            self._positions < first_seen, -torch.inf
        )
        slots = worth.argmin(-1, keepdim=True)
        self._positions.scatter_(-1, slots, position)
        self._totals.scatter_(-1, slots, 0.0)
        tokens, positions = torch.tensor([[token], [position]], device=self._model.device)
        unseen = self._positions < first_seen
        hidden = self._model.run(tokens, positions, partial(self._attend, slots, unseen))
        assert hidden is not None
        return hidden

    def _attend(self, slots: Tensor, unseen: Tensor, layer: int, queries: Tensor, fresh: KV) -> Tensor:
        held = self.kv.layer(layer)
        for half, new in zip(held, fresh, strict=True):
            half.scatter_(0, slots[layer].expand_as(new), new)
        weights = _weights(self._model, layer, queries, held.keys, unseen[layer, :, None])
        self._totals[layer] += weights.sum((1, 2))
        return _attended(weights, held.values)

    def _observe(self, kv: KV, prompt: Sequence[int]) -> Tensor:
        """Return the attention that each token gets, [layers, KV heads, tokens], without changing any KV."""
        device, totals = self._model.device, []
        positions = torch.arange(len(prompt), device=device)
        distance = positions[None, -_OBSERVED_ROWS:, None] - positions

        def attend(layer: int, queries: Tensor, _: KV) -> Tensor:
            weights = _weights(
                self._model,
                layer,
                queries,
                kv.keys[layer],
                (distance < 0) | (distance >= self._windows[layer]),
            )
            totals.append(weights.sum((1, 2)))
            return _attended(weights, kv.values[layer])

        tokens = torch.tensor(prompt[-_OBSERVED_ROWS:], device=device)
        self._model.run(tokens, positions[-_OBSERVED_ROWS:], attend)
        return torch.stack(totals)
