"""The 8-bit and 4-bit KV formats: a head's numbers, and then a one-byte scale for each group of 16.

A group is 8 neighbouring rotary pairs. Keys have their outliers at the lowest frequencies, and this grouping
keeps those from coarsening the rest. A scale is a power of two whose exponent counts in eighths.

Four bits are too few to spend on what all tokens have in common. So INT4 stores (number - mean) / unit, with
each channel's mean and unit from `quant_scales`. A byte holds one number from each half of the head.
"""

import math

import torch
from torch import Tensor

INT4 = torch.uint8
"""Stands for the 4-bit format, whose bytes have this dtype."""
STEPS_AN_OCTAVE = 8

_GROUP = 16
_MIDDLE = 7.5
_SCALES_TRIED = 3


def _groups(head_size: int) -> int:
    return head_size // math.gcd(head_size, _GROUP)


def _scales(exponents: Tensor) -> Tensor:
    """Look the scales up in a table, since the last bit of `exp2` depends on the position in the tensor."""
    table = (torch.arange(-128, 128, device=exponents.device) / STEPS_AN_OCTAVE).exp2()
    return table[exponents.long() + 128][..., None, :, None]


def _exponents(grouped: Tensor, largest: float, less: Tensor | int = 0) -> Tensor:
    exponents = ((grouped.abs().amax((-3, -1)) / largest).log2() * STEPS_AN_OCTAVE).ceil() - less
    return exponents.nan_to_num().clamp(-128, 127)


def dtype_name(dtype: torch.dtype) -> str:
    return "int4" if dtype == INT4 else str(dtype).removeprefix("torch.")


def stored_size(head_size: int, dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return head_size
    return head_size // (2 if dtype == INT4 else 1) + _groups(head_size)


def pack(half: Tensor, dtype: torch.dtype, quant_scales: Tensor | None = None) -> Tensor:
    """Convert keys or values [..., tokens, heads, head size] to the stored format.

    INT4 needs `quant_scales`: [..., 2, 1, heads, head size], the means and then the units.
    """
    if dtype.is_floating_point:
        return half.to(dtype)
    if quant_scales is not None:
        half = (half - quant_scales.select(-4, 0)) / quant_scales.select(-4, 1)
    grouped = half.float().unflatten(-1, (2, _groups(half.shape[-1]), -1))
    if dtype == INT4:
        return _pack_int4(grouped)
    steps = (grouped / _scales(exponents := _exponents(grouped, 127))).round_().clamp_(-127, 127)
    return torch.cat([steps.flatten(-3).to(dtype), exponents.to(dtype)], dim=-1)


def _pack_int4(grouped: Tensor) -> Tensor:
    """Try a few scales for each group, since one that clips its largest number often has less error."""

    def steps(exponents: Tensor) -> Tensor:
        return (grouped / _scales(exponents) + _MIDDLE).round_().clamp_(0, 15)

    tried = (_exponents(grouped, _MIDDLE, less) for less in range(_SCALES_TRIED))
    errors = [
        ((steps(trial) - _MIDDLE) * _scales(trial) - grouped).square_().sum((-3, -1)) for trial in tried
    ]
    exponents = _exponents(grouped, _MIDDLE, torch.stack(errors, -1).argmin(-1))
    low, high = steps(exponents).flatten(-2).unbind(-2)
    return torch.cat([(low + 16 * high).to(INT4), exponents.to(torch.int8).view(INT4)], dim=-1)


def unpack(stored: Tensor, head_size: int, quant_scales: Tensor | None = None) -> Tensor:
    """Undo `pack`, on the device where `stored` is. Floating-point KV comes back as it is."""
    if stored.is_floating_point():
        return stored
    steps, exponents = stored.tensor_split([-_groups(head_size)], dim=-1)
    steps = torch.cat([steps & 15, steps >> 4], dim=-1) - _MIDDLE if stored.dtype == INT4 else steps.float()
    numbers = steps.unflatten(-1, (2, exponents.shape[-1], -1)).mul_(_scales(exponents.view(torch.int8)))
    numbers = numbers.flatten(-3)
    return (
        numbers
        if quant_scales is None
        else torch.addcmul(quant_scales.select(-4, 0), numbers, quant_scales.select(-4, 1))
    )
