"""Moving cached keys to their place in a prompt."""

import torch
from torch import Tensor

from qcfuse.fusion.seam import KV, Model


class Mover:
    """Brings stored KV onto the model's device and dtype, each token `shifts` [tokens] positions on.

    Rotations add up, so a move is one more rotation. It takes the model's frequencies but not YaRN's
    attention factor, which the keys already carry.
    """

    def __init__(self, model: Model, shifts: Tensor) -> None:
        self._device, self._dtype = model.device, model.geometry.dtype
        angles = shifts.to(self._device, torch.float32)[:, None, None] * model.frequencies
        self._cos, self._sin = angles.cos().repeat(1, 1, 2), angles.sin()

    def keys(self, stored: Tensor) -> Tensor:
        keys = stored.to(self._device, non_blocking=True).float()
        moved = keys * self._cos
        (low, high), (moved_low, moved_high) = keys.chunk(2, dim=-1), moved.chunk(2, dim=-1)
        moved_low.addcmul_(high, self._sin, value=-1)
        moved_high.addcmul_(low, self._sin)
        return moved.to(self._dtype)

    def kv(self, stored: KV) -> KV:
        values = stored.values.to(self._device, non_blocking=True)
        return KV(self.keys(stored.keys), values.to(self._dtype))
