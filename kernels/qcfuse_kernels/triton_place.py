"""`place` in Triton: one program for each block of tokens, each KV head and each layer.

The pieces of stored KV and the layers' pools are separate allocations, so the kernel gets their addresses.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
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
    """The column of each pair's first or second element in a head. Unrotated columns are paired up too."""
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
    quant_scales: tl.tensor,
    HALF: tl.constexpr,
    PAIRS_A_SCALE: tl.constexpr,
    OCTAVE: tl.constexpr,
    FOUR_BITS: tl.constexpr,
) -> tl.tensor:
    """Load these columns of a stored head as float32. `quant_scales` points at the first head's means."""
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
        means = quant_scales + tl.program_id(1) * 2 * HALF + tl.minimum(columns, 2 * HALF - 1)
        numbers = numbers * tl.load(means + tl.num_programs(1) * 2 * HALF) + tl.load(means)
    return numbers


@triton.jit
def _shifted(numbers: tl.tensor, features: tl.tensor, shifts: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.dot(features, tl.load(shifts, mask=real, other=0.0), numbers, input_precision="ieee")


@triton.jit
def _pointer(address: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(like.dtype), ALIGNED)


# Specialising on these pointers' alignment could recompile the kernel for a prompt with other passages.
@triton.jit(do_not_specialize_on_alignment=["like_stored", "like_pool", "slots"])
def place_kernel(
    table: tl.tensor,
    like_stored: tl.tensor,
    like_pool: tl.tensor,
    slots: tl.tensor,
    features: tl.tensor,
    key_shifts: tl.tensor,
    value_shifts: tl.tensor,
    quant_scales: tl.tensor,
    slot_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    STORED_ALIGNED: tl.constexpr,
    POOL_ALIGNED: tl.constexpr,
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
    """`table` has five numbers for each layer (see `triton_place`), then five for each block (`_blocks`)."""
    head, heads, layer = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    of_layer, of_block = table + 5 * layer, table + 5 * (tl.num_programs(2) + tl.program_id(0))
    keys = _pointer(tl.load(of_layer), like_pool, POOL_ALIGNED)
    values = _pointer(tl.load(of_layer + 1), like_pool, POOL_ALIGNED)
    cosines = tl.multiple_of(tl.load(of_layer + 2).to(tl.pointer_type(tl.float32)), POOL_ALIGNED)
    sines = tl.multiple_of(tl.load(of_layer + 3).to(tl.pointer_type(tl.float32)), POOL_ALIGNED)
    earlier_layers = layer * tl.load(of_block + 2)
    stored_keys = _pointer(tl.load(of_block) + earlier_layers, like_stored, STORED_ALIGNED)
    stored_values = _pointer(tl.load(of_block + 1) + earlier_layers, like_stored, STORED_ALIGNED)
    key_scales, value_scales = quant_scales, quant_scales
    if FOUR_BITS:
        key_scales = quant_scales + layer * heads * 8 * HALF
        value_scales = key_scales + heads * 4 * HALF

    rows = tl.arange(0, BLOCK_TOKENS)[:, None]
    tokens, count = tl.load(of_block + 3).to(tl.int32) + rows, tl.load(of_block + 4).to(tl.int32)
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    real = (tokens < count) & (pairs < HALF)
    source = (rows * heads + head) * STORED_SIZE
    # Only the pool needs 64-bit offsets. Elsewhere they would make the kernel spill its registers.
    target = tl.load(slots + tokens, mask=tokens < count) * slot_stride + head.to(tl.int64) * kv_head_stride
    angles = (tokens * heads + head if ANGLES_BY_HEAD else tokens) * TURNING + pairs
    cos = tl.load(cosines + angles, mask=real & (pairs < TURNING), other=1.0)
    sin = tl.load(sines + angles, mask=real & (pairs < TURNING), other=0.0)

    first = _columns(pairs, 0, HALF, TURNING, START, INTERLEAVED)
    second = _columns(pairs, 1, HALF, TURNING, START, INTERLEAVED)
    low = _numbers(stored_keys + source, first, real, key_scales, HALF, PAIRS_A_SCALE, OCTAVE, FOUR_BITS)
    high = _numbers(stored_keys + source, second, real, key_scales, HALF, PAIRS_A_SCALE, OCTAVE, FOUR_BITS)
    if FEATURES:
        numbers = tl.arange(0, BLOCK_FEATURES)
        known = (tokens < count) & (numbers < FEATURES)[None, :]
        token_features = tl.load(features + tokens * FEATURES + numbers[None, :], mask=known, other=0.0)
        fitted = (numbers < FEATURES)[:, None] & (pairs < HALF)
        shift_offsets = ((layer * FEATURES + numbers[:, None]) * heads + head) * (2 * HALF)
        low = _shifted(low, token_features, key_shifts + shift_offsets + first, fitted)
        high = _shifted(high, token_features, key_shifts + shift_offsets + second, fitted)
    tl.store(keys + target + first, low * cos - high * sin, mask=real)
    tl.store(keys + target + second, high * cos + low * sin, mask=real)
    for side in tl.static_range(2):
        columns = pairs + side * HALF
        value = _numbers(
            stored_values + source, columns, real, value_scales, HALF, PAIRS_A_SCALE, OCTAVE, FOUR_BITS
        )
        if FEATURES:
            value = _shifted(value, token_features, value_shifts + shift_offsets + columns, fitted)
        tl.store(values + target + columns, value, mask=real)


def launch_settings(
    head_size: int, stored: torch.dtype, features: int, angles: Sequence[int], pairing: Pairing
) -> dict[str, Any]:
    """The kernel's constants and launch options. It is memory-bound, so they suit every architecture.

    `angles` is the shape of one token's angles.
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


def _blocks(pieces: Sequence[tuple[Tensor, Tensor]], size: int, row_bytes: int) -> np.ndarray:
    """[blocks, 5]: key address, value address, layer stride in bytes, first token, and end of the piece."""
    inner, itemsize = pieces[0][0].shape[2:], pieces[0][0].itemsize
    described = []
    for keys, values in pieces:
        if (strides := keys.stride()) != values.stride() or (inner[0] > 1 and strides[2] != inner[1]):
            raise ValueError("stored keys and values must share their strides, and a layer's be contiguous")
        described.append((keys.data_ptr(), values.data_ptr(), strides[0] * itemsize, keys.shape[1]))
    addresses, layer_bytes, lengths = np.split(np.array(described), [2, 3], axis=1)
    counts, ends = -(-lengths[:, 0] // size), lengths.cumsum(0)
    table = np.hstack([addresses, layer_bytes, ends - lengths, ends]).repeat(counts, axis=0)
    skipped = size * (np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts))
    return table + skipped[:, None] * [row_bytes, row_bytes, 0, 1, 0]


def triton_place(
    pieces: Sequence[tuple[Tensor, Tensor]],
    pools: Sequence[tuple[Tensor, Tensor]],
    placements: Sequence[Placement],
    shift: Shift | None = None,
    quant_scales: Tensor | None = None,
) -> None:
    """See `place`. One launch serves every piece and every layer."""
    stored, keys, placement = pieces[0][0], pools[0][0], placements[0]
    strides, (_, kv_heads, head_size) = keys.stride(), keys.shape
    if strides[2] != 1 or any(half.stride() != strides for pool in pools for half in pool):
        raise ValueError("keys and values must share their strides, and each head must be contiguous")
    features = shift.features.shape[1] if shift else 0
    settings = launch_settings(head_size, stored.dtype, features, placement.cos.shape[1:], placement.pairing)
    row_bytes = kv_heads * stored.shape[3] * stored.itemsize
    blocks = _blocks(pieces, settings["BLOCK_TOKENS"], row_bytes)
    # Each layer's row is padded to five numbers, to match the rows of `_blocks`.
    layers = [
        (pool[0].data_ptr(), pool[1].data_ptr(), placed.cos.data_ptr(), placed.sin.data_ptr(), 0)
        for pool, placed in zip(pools, placements, strict=True)
    ]
    table = torch.from_numpy(np.vstack([layers, blocks])).to(keys.device, non_blocking=True)
    if shift and not keys.is_cuda:  # Triton's interpreter multiplies bfloat16 matrices wrongly.
        shift = Shift(*(part.float() for part in shift))
    with torch.cuda.device_of(keys):
        place_kernel[len(blocks), kv_heads, len(layers)](
            table,
            stored,
            keys,
            placement.slots,
            *shift or (None,) * 3,
            quant_scales,
            *strides[:2],
            # Each tensor starts a whole number of tokens or heads into its allocation.
            STORED_ALIGNED=math.gcd(16, row_bytes),
            POOL_ALIGNED=math.gcd(16, head_size * keys.itemsize, 4 * settings["TURNING"]),
            **settings,
        )
