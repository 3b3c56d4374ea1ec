"""Moving cached keys to their place in a prompt."""

import torch
from torch import Tensor

from qcfuse.fusion.int8 import unpack
from qcfuse.fusion.seam import KV, Model


def fetch(model: Model, stored: Tensor) -> Tensor:
    """Stored keys or values on the model's device, in floating point. INT8 travels as it is."""
    return unpack(stored.to(model.device, non_blocking=True), model.geometry.head_size)


class Mover:
    """Brings stored KV onto the model's device and dtype, each token `shifts` [tokens] positions on.

    Rotations add up, so a move is one more rotation. It takes the model's frequencies but not YaRN's
    attention factor, which the keys already carry.
    """

    def __init__(self, model: Model, shifts: Tensor) -> None:
        self._model, self._dtype = model, model.geometry.dtype
        angles = shifts.to(model.device, torch.float32)[:, None, None] * model.frequencies
        self._cos, self._sin = angles.cos().repeat(1, 1, 2), angles.sin()

    def keys(self, stored: Tensor) -> Tensor:
        keys = fetch(self._model, stored).float()
        moved = keys * self._cos
        (low, high), (moved_low, moved_high) = keys.chunk(2, dim=-1), moved.chunk(2, dim=-1)
        moved_low.addcmul_(high, self._sin, value=-1)
        moved_high.addcmul_(low, self._sin)
        return moved.to(self._dtype)

    def kv(self, stored: KV) -> KV:
        return KV(self.keys(stored.keys), fetch(self._model, stored.values).to(self._dtype))
