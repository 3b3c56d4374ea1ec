"""The Triton path of `place`: one program for each block of tokens and each KV head."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qcfuse_kernels.layout import Pairing, Placement, Shift
from qcfuse_kernels.quantise import INT4, STEPS_AN_OCTAVE, stored_size


@triton.jit
def _columns(
    pairs: tl.tensor,
    SECOND: tl.constexpr,
    HALF: tl.constexpr,
    TURNING: tl.constexpr,
    START: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Where in a head each pair has its first or its second number. Those that do not turn are paired too."""
    columns = START + (2 * pairs + SECOND if INTERLEAVED else pairs + SECOND * TURNING)
    if TURNING < HALF:
        others = pairs - TURNING + SECOND * (HALF - TURNING)
        columns = tl.where(pairs < TURNING, columns, tl.where(others < START, others, others + 2 * TURNING))
    return columns


@triton.jit
def _numbers(
    head: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    levels: tl.tensor,
    HALF: tl.constexpr,
    PAIRS_A_SCALE: tl.constexpr,
    OCTAVE: tl.constexpr,
    FOUR_BITS: tl.constexpr,
) -> tl.tensor:
    """These of each stored head, in float32. `levels` points at the first head's means."""
    if FOUR_BITS:
        both = tl.load(head + columns % HALF, mask=real).to(tl.int32)
        numbers = ((both >> (columns // HALF * 4)) & 15).to(tl.float32) - 7.5
    else:
        numbers = tl.load(head + columns, mask=real).to(tl.float32)
    if PAIRS_A_SCALE:
        scales = head + (HALF if FOUR_BITS else 2 * HALF)
        exponents = tl.load(scales + columns % HALF // PAIRS_A_SCALE, mask=real).to(tl.int8, bitcast=True)
        numbers *= tl.exp2(exponents.to(tl.float32) / OCTAVE)
    if FOUR_BITS:
        means = levels + tl.program_id(1) * 2 * HALF + tl.minimum(columns, 2 * HALF - 1)
        numbers = numbers * tl.load(means + tl.num_programs(1) * 2 * HALF) + tl.load(means)
    return numbers


@triton.jit
def _shifted(numbers: tl.tensor, features: tl.tensor, shifts: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.dot(features, tl.load(shifts, mask=real, other=0.0), numbers, input_precision="ieee")


@triton.jit(do_not_specialize=["count"])  # Else a prompt of another length could compile it again.
def place_kernel(
    stored_keys: tl.tensor,
    stored_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    features: tl.tensor,
    key_shifts: tl.tensor,
    value_shifts: tl.tensor,
    key_levels: tl.tensor,
    value_levels: tl.tensor,
    count: tl.tensor,
    slot_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    HALF: tl.constexpr,
    TURNING: tl.constexpr,
    START: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ANGLES_BY_HEAD: tl.constexpr,
    STORED_SIZE: tl.constexpr,
    PAIRS_A_SCALE: tl.constexpr,
    OCTAVE: tl.constexpr,
    FOUR_BITS: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    head = tl.program_id(1).to(tl.int64)
    tokens = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    real = (tokens < count) & (pairs < HALF)
    source = (tokens * tl.num_programs(1) + head) * STORED_SIZE
    target = tl.load(slots + tokens, mask=tokens < count) * slot_stride + head * kv_head_stride
    angles = (tokens * tl.num_programs(1) + head if ANGLES_BY_HEAD else tokens) * TURNING + pairs
    cos = tl.load(cosines + angles, mask=real & (pairs < TURNING), other=1.0)
    sin = tl.load(sines + angles, mask=real & (pairs < TURNING), other=0.0)

    first = _columns(pairs, 0, HALF, TURNING, START, INTERLEAVED)
    second = _columns(pairs, 1, HALF, TURNING, START, INTERLEAVED)
    low = _numbers(stored_keys + source, first, real, key_levels, HALF, PAIRS_A_SCALE, OCTAVE, FOUR_BITS)
    high = _numbers(stored_keys + source, second, real, key_levels, HALF, PAIRS_A_SCALE, OCTAVE, FOUR_BITS)
    if FEATURES:
        numbers = tl.arange(0, BLOCK_FEATURES)
        known = (tokens < count) & (numbers < FEATURES)[None, :]
        own = tl.load(features + tokens * FEATURES + numbers[None, :], mask=known, other=0.0)
        fitted = (numbers < FEATURES)[:, None] & (pairs < HALF)
        at = (numbers[:, None] * tl.num_programs(1) + head) * (2 * HALF)
        low = _shifted(low, own, key_shifts + at + first, fitted)
        high = _shifted(high, own, key_shifts + at + second, fitted)
    tl.store(keys + target + first, low * cos - high * sin, mask=real)
    tl.store(keys + target + second, high * cos + low * sin, mask=real)
    for side in tl.static_range(2):
        columns = pairs + side * HALF
        value = _numbers(
            stored_values + source, columns, real, value_levels, HALF, PAIRS_A_SCALE, OCTAVE, FOUR_BITS
        )
        if FEATURES:
            value = _shifted(value, own, value_shifts + at + columns, fitted)
        tl.store(values + target + columns, value, mask=real)


def launch_settings(
    head_size: int, stored: torch.dtype, features: int, angles: Sequence[int], pairing: Pairing
) -> dict[str, Any]:
    """The kernel's constants and launch options. It is bound by memory, alike on every architecture.

    `angles` is the shape of one token's.
    """
    half, size = head_size // 2, stored_size(head_size, stored)
    scales = size - (half if stored == INT4 else head_size)
    pairs = max(16, triton.next_power_of_2(half))
    return {
        "HALF": half,
        "TURNING": angles[1],
        "START": pairing.start,
        "INTERLEAVED": pairing.interleaved,
        "ANGLES_BY_HEAD": angles[0] > 1,
        "STORED_SIZE": size,
        "PAIRS_A_SCALE": half // scales if scales else 0,
        "OCTAVE": STEPS_AN_OCTAVE,
        "FOUR_BITS": stored == INT4,
        "FEATURES": features,
        "BLOCK_FEATURES": max(16, triton.next_power_of_2(features)),
        "BLOCK_PAIRS": pairs,
        "BLOCK_TOKENS": (32 if pairs <= 64 else 16) if features else max(1, 1024 // pairs),
        "num_warps": 4 if pairs <= 64 else 8,
    }


def triton_place(
    stored: tuple[Tensor, Tensor],
    pool: tuple[Tensor, Tensor],
    placement: Placement,
    shift: Shift | None = None,
    levels: Tensor | None = None,
) -> None:
    """See `place`."""
    keys, values = pool
    if keys.stride() != values.stride() or keys.stride(2) != 1:
        raise ValueError("keys and values must share their strides, and each head must be contiguous")
    count, kv_heads, _ = stored[0].shape
    settings = launch_settings(
        keys.shape[2],
        stored[0].dtype,
        len(shift.keys) if shift else 0,
        placement.cos.shape[1:],
        placement.pairing,
    )
    if shift and not keys.is_cuda:  # Triton's interpreter multiplies bfloat16 matrices wrongly.
        shift = Shift(*(part.float() for part in shift))
    with torch.cuda.device_of(keys):
        place_kernel[triton.cdiv(count, settings["BLOCK_TOKENS"]), kv_heads](
            *(half.contiguous() for half in stored),
            *pool,
            placement.slots,
            placement.cos,
            placement.sin,
            *shift or (None,) * 3,
            *(None, None) if levels is None else levels,
            count,
            *keys.stride()[:2],
            **settings,
        )
