"""Moving cached keys to their place in a prompt."""

import torch
from torch import Tensor

from qcfuse.fusion.seam import KV, Model
from qcfuse_kernels import Placement, rotate
from qcfuse_kernels.int8 import unpack


def fetch(model: Model, stored: Tensor) -> Tensor:
    """Stored keys or values on the model's device, in floating point. INT8 travels as it is."""
    return unpack(stored.to(model.device, non_blocking=True), model.geometry.head_size)


class Repositioner:
    """Brings stored KV onto the model's device and dtype, each token `shifts` [tokens] positions on.

    Rotations add up, so a move is one more rotation. It takes the model's frequencies but not YaRN's
    attention factor, which the keys already carry.
    """

    def __init__(self, model: Model, shifts: Tensor) -> None:
        self._model, self._dtype = model, model.geometry.dtype
        frequencies, self._kinds, pairing = model.rotations
        steps = shifts.to(model.device, torch.float32, non_blocking=True)
        angles = steps[:, None, None] * frequencies[:, None]
        self._turns = [(cos, sin, pairing) for cos, sin in zip(angles.cos(), angles.sin(), strict=True)]

    def to(self, slots: Tensor) -> list[Placement]:
        """For each layer."""
        placements = [Placement(slots, *turn) for turn in self._turns]
        return [placements[kind] for kind in self._kinds]

    def keys(self, layer: int, stored: Tensor) -> Tensor:
        return rotate(fetch(self._model, stored), *self._turns[self._kinds[layer]]).to(self._dtype)

    def kv(self, layer: int, stored: KV) -> KV:
        return KV(self.keys(layer, stored.keys), fetch(self._model, stored.values).to(self._dtype))

    def stacked(self, stored: KV) -> KV:
        """Of the first layers, with one rotation for each kind of layer."""
        keys, values = (fetch(self._model, half) for half in stored)
        moved = rotate(keys, *self._turns[0])
        for kind, turn in enumerate(self._turns[1:], 1):
            layers = [layer for layer in range(len(keys)) if self._kinds[layer] == kind]
            moved[layers] = rotate(keys[layers], *turn)
        return KV(moved.to(self._dtype), values.to(self._dtype))
