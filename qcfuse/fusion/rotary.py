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
        angles = shifts.to(model.device, torch.float32, non_blocking=True)[:, None, None] * model.frequencies
        self._turn = angles.cos(), angles.sin()

    def to(self, slots: Tensor) -> Placement:
        return Placement(slots, *self._turn)

    def keys(self, stored: Tensor) -> Tensor:
        return rotate(fetch(self._model, stored), *self._turn).to(self._dtype)

    def kv(self, stored: KV) -> KV:
        return KV(self.keys(stored.keys), fetch(self._model, stored.values).to(self._dtype))
