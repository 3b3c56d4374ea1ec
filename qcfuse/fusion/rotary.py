"""Moving cached keys to their place in a prompt."""

from torch import Tensor

from qcfuse.fusion.seam import KV, Model, sent
from qcfuse_kernels import Placement, rotate
from qcfuse_kernels.quantise import unpack


def levels_of(model: Model, *index: int | slice) -> Tensor | None:
    return model.levels.table[index] if model.levels else None


def _fetch(model: Model, stored: Tensor, layer: int | slice, half: int) -> Tensor:
    return unpack(sent(model, stored), model.geometry.head_size, levels_of(model, layer, half))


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
        self._model, self._dtype = model, model.geometry.dtype
        frequencies, self._kinds, pairing = model.rotations
        angles = sent(model, shifts.float())[:, None, None] * frequencies[:, None]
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
