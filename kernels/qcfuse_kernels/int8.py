"""KV in 8 bits: each head's values, and then a one-byte scale for each group of 16 of them.

A group is 8 neighbouring rotary pairs. Keys have their outliers at the slowest frequencies, and this way
those do not coarsen the rest. A scale is a power of two whose exponent counts in eighths.
"""

import math

import torch
from torch import Tensor

_GROUP = 16
STEPS_AN_OCTAVE = 8


def _groups(head_size: int) -> int:
    return head_size // math.gcd(head_size, _GROUP)


def _scales(exponents: Tensor) -> Tensor:
    """From a table, since the last bit of `exp2` depends on where in its tensor a number stands."""
    table = (torch.arange(-128, 128, device=exponents.device) / STEPS_AN_OCTAVE).exp2()
    return table[exponents.long() + 128][..., None, :, None]


def stored_size(head_size: int, dtype: torch.dtype) -> int:
    return head_size + (_groups(head_size) if dtype == torch.int8 else 0)


def pack(half: Tensor, dtype: torch.dtype) -> Tensor:
    """Keys or values [..., head size], as they are stored."""
    if dtype != torch.int8:
        return half.to(dtype)
    grouped = half.float().unflatten(-1, (2, _groups(half.shape[-1]), -1))
    exponents = ((grouped.abs().amax((-3, -1)) / 127).log2() * STEPS_AN_OCTAVE).ceil()
    exponents = exponents.nan_to_num().clamp(-128, 127)
    steps = (grouped / _scales(exponents)).round_().clamp_(-127, 127)
    return torch.cat([steps.flatten(-3).to(dtype), exponents.to(dtype)], dim=-1)


def unpack(stored: Tensor, head_size: int) -> Tensor:
    """Undo `pack`, on the device where `stored` is. Floating-point KV comes back as it is."""
    if stored.dtype != torch.int8:
        return stored
    steps, exponents = stored[..., :head_size], stored[..., head_size:]
    return steps.float().unflatten(-1, (2, exponents.shape[-1], -1)).mul_(_scales(exponents)).flatten(-3)
