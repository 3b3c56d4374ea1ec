"""The Triton path of `place`: one program for each block of tokens and each KV head."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qcfuse_kernels.int8 import STEPS_AN_OCTAVE
from qcfuse_kernels.layout import Placement, Shift


@triton.jit
def _pairs(
    head: tl.tensor,
    pairs: tl.tensor,
    real: tl.tensor,
    HALF: tl.constexpr,
    PAIRS_A_SCALE: tl.constexpr,
    OCTAVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of each stored head, in float32."""
    low = tl.load(head + pairs, mask=real).to(tl.float32)
    high = tl.load(head + HALF + pairs, mask=real).to(tl.float32)
    if PAIRS_A_SCALE:
        scale = tl.exp2(tl.load(head + 2 * HALF + pairs // PAIRS_A_SCALE, mask=real).to(tl.float32) / OCTAVE)
        low, high = low * scale, high * scale
    return low, high


@triton.jit
def _shifted(
    low: tl.tensor,
    high: tl.tensor,
    features: tl.tensor,
    shifts: tl.tensor,
    real: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    low = tl.dot(features, tl.load(shifts, mask=real, other=0.0), low, input_precision="ieee")
    return low, tl.dot(features, tl.load(shifts + HALF, mask=real, other=0.0), high, input_precision="ieee")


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
    count: tl.tensor,
    slot_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    HALF: tl.constexpr,
    STORED_SIZE: tl.constexpr,
    PAIRS_A_SCALE: tl.constexpr,
    OCTAVE: tl.constexpr,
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
    target = tl.load(slots + tokens, mask=tokens < count) * slot_stride + head * kv_head_stride + pairs
    cos = tl.load(cosines + tokens * HALF + pairs, mask=real)
    sin = tl.load(sines + tokens * HALF + pairs, mask=real)

    low, high = _pairs(stored_keys + source, pairs, real, HALF, PAIRS_A_SCALE, OCTAVE)
    if FEATURES:
        numbers = tl.arange(0, BLOCK_FEATURES)
        known = (tokens < count) & (numbers < FEATURES)[None, :]
        own = tl.load(features + tokens * FEATURES + numbers[None, :], mask=known, other=0.0)
        fitted = (numbers < FEATURES)[:, None] & (pairs < HALF)
        at = (numbers[:, None] * tl.num_programs(1) + head) * (2 * HALF) + pairs
        low, high = _shifted(low, high, own, key_shifts + at, fitted, HALF)
    tl.store(keys + target, low * cos - high * sin, mask=real)
    tl.store(keys + target + HALF, high * cos + low * sin, mask=real)
    low, high = _pairs(stored_values + source, pairs, real, HALF, PAIRS_A_SCALE, OCTAVE)
    if FEATURES:
        low, high = _shifted(low, high, own, value_shifts + at, fitted, HALF)
    tl.store(values + target, low, mask=real)
    tl.store(values + target + HALF, high, mask=real)


def launch_settings(head_size: int, stored_size: int, features: int) -> dict[str, Any]:
    """The kernel's constants and launch options. It is bound by memory, alike on every architecture."""
    half, scales = head_size // 2, stored_size - head_size
    pairs = max(16, triton.next_power_of_2(half))
    return {
        "HALF": half,
        "STORED_SIZE": stored_size,
        "PAIRS_A_SCALE": half // scales if scales else 0,
        "OCTAVE": STEPS_AN_OCTAVE,
        "FEATURES": features,
        "BLOCK_FEATURES": max(16, triton.next_power_of_2(features)),
        "BLOCK_PAIRS": pairs,
        "BLOCK_TOKENS": 32 if features else max(1, 1024 // pairs),
        "num_warps": 4,
    }


def triton_place(
    stored: tuple[Tensor, Tensor],
    pool: tuple[Tensor, Tensor],
    placement: Placement,
    shift: Shift | None = None,
) -> None:
    """See `place`."""
    keys, values = pool
    if keys.stride() != values.stride() or keys.stride(2) != 1:
        raise ValueError("keys and values must share their strides, and each head must be contiguous")
    count, kv_heads, stored_size = stored[0].shape
    settings = launch_settings(keys.shape[2], stored_size, len(shift.keys) if shift else 0)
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
            count,
            *keys.stride()[:2],
            **settings,
        )
