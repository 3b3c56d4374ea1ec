"""Fusing into a KV pool whose dtype is not the model's, such as FP8."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from qcfuse.fusion.interface import KV, KVPool, KVSpec
from qcfuse.fusion.recompute import PrefillWindow


class StagedPool:
    """A `KVPool` for one pass, which holds one layer at a time in the model's dtype and writes it back."""

    def __init__(
        self,
        pool: KVPool,
        scales: Sequence[tuple[float, float]],
        kv_spec: KVSpec,
        windows: Sequence[PrefillWindow],
        read_up_to: Sequence[int],
    ) -> None:
        """Wrap `pool`, which holds each layer's keys and values divided by that layer's `scales`.

        For each window, only KV before its `read_up_to` is read from the pool. The pass writes the rest.
        """
        device = windows[0].slots.device
        bounds = list(pairwise(accumulate((len(window.slots) for window in windows), initial=0)))
        self.windows = [
            replace(window, slots=torch.arange(*bound, device=device), layer_by_layer=True)
            for window, bound in zip(windows, bounds, strict=True)
        ]
        """The windows to run in place of the given ones. Their slots index the staging buffer."""
        self._pool, self._scales = pool, scales
        self._slots = torch.cat([window.slots for window in windows])
        self._read = torch.cat([w.slots[:end] for w, end in zip(self.windows, read_up_to, strict=True)])
        self._written = torch.cat([w.slots[w.positions.start :] for w in self.windows])
        self._staged = KV(
            *map(torch.zeros_like, replace(kv_spec, layers=1).empty(bounds[-1][1], device).layer(0))
        )
        self._layer: int | None = None

    def __call__(self, layer: int) -> KV:
        if layer != self._layer:
            self.store()
            for staged, stored, scale in zip(
                self._staged, self._pool(layer), self._scales[layer], strict=True
            ):
                rows = stored.view(torch.uint8)[self._slots[self._read]].view(stored.dtype)
                staged[self._read] = (rows.float() * scale).to(staged.dtype)
            self._layer = layer
        return self._staged

    def store(self) -> None:
        """Write the staged layer back to the pool. Call it after the pass too, for the last layer."""
        if (layer := self._layer) is not None:
            for staged, stored, scale in zip(
                self._staged, self._pool(layer), self._scales[layer], strict=True
            ):
                limit = torch.finfo(stored.dtype).max  # A larger value would become NaN.
                rows = (staged[self._written].float() / scale).clamp_(-limit, limit).to(stored.dtype)
                stored.view(torch.uint8)[self._slots[self._written]] = rows.view(torch.uint8)
        self._layer = None
