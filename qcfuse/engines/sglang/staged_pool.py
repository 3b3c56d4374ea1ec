"""Fusing into a pool that holds another type than the model computes in, such as FP8."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from qcfuse.fusion.interface import KV, KVPool, KVSpec
from qcfuse.fusion.recompute import PrefillWindow


class StagedPool:
    """A `KVPool` for one pass. It has one layer at a time in the model's type, and stores it on moving on."""

    def __init__(
        self,
        pool: KVPool,
        scales: Sequence[tuple[float, float]],
        kv_spec: KVSpec,
        windows: Sequence[PrefillWindow],
        read_up_to: Sequence[int],
    ) -> None:
        """The pool holds each layer's keys and values divided by its `scales`.

        Of each request, the pass reads no KV that it has not just written, but for that before `read_up_to`.
        """
        device = windows[0].slots.device
        bounds = list(pairwise(accumulate((len(window.slots) for window in windows), initial=0)))
        self.windows = [
            replace(window, slots=torch.arange(*own, device=device), layer_by_layer=True)
            for window, own in zip(windows, bounds, strict=True)
        ]
        """Those to run, in place of the ones given."""
        self._pool, self._scales = pool, scales
        self._slots = torch.cat([window.slots for window in windows])
        self._read = torch.cat([own.slots[:end] for own, end in zip(self.windows, read_up_to, strict=True)])
        self._written = torch.cat([own.slots[own.positions.start :] for own in self.windows])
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
        """Call it after the pass, for the last layer."""
        if (layer := self._layer) is not None:
            for staged, stored, scale in zip(
                self._staged, self._pool(layer), self._scales[layer], strict=True
            ):
                most = torch.finfo(stored.dtype).max  # A larger value would become NaN.
                rows = (staged[self._written].float() / scale).clamp_(-most, most).to(stored.dtype)
                stored.view(torch.uint8)[self._slots[self._written]] = rows.view(torch.uint8)
        self._layer = None
