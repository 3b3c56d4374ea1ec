"""`sparse_attention` in Triton: one program for each block of rows and a few heads that share a KV head."""

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qcfuse_kernels.layout import RowLayout

# A tile is (rows, keys, warps, pipeline stages). The A100 and H100 have 163 and 227 KiB of shared memory,
# and smaller GPUs of their generations have 99. The H100's tile is the fastest of eight timed on one.
_TILES = {80: (128, 64, 8, 3), 90: (128, 64, 8, 5)}
_SMALL_TILE = (64, 64, 4, 2)
_WIDE_VALUES_TILE = (32, 32, 4, 2)
_WIDEST_TILE = (16, 16, 8, 1)
_MAX_BLOCK_HEADS = 4


@triton.jit(do_not_specialize=["window"])
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    blocks: tl.tensor,
    sinks: tl.tensor,
    scale_log2: tl.tensor,
    window: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    slot_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    SLIDING: tl.constexpr,
    SINKS: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    block = blocks + 3 * tl.program_id(1)
    first_head = tl.program_id(0) * BLOCK_HEADS
    first_row, end_row = tl.load(block), tl.load(block + 1)
    slots += tl.load(block + 2)
    keys += (first_head // GROUP).to(tl.int64) * kv_head_stride
    values += (first_head // GROUP).to(tl.int64) * kv_head_stride

    # With several heads in it, a tile spans fewer positions, and so fewer of its scores are masked.
    rows = first_row + tl.arange(0, BLOCK_ROWS) // BLOCK_HEADS
    heads = first_head + tl.arange(0, BLOCK_ROWS) % BLOCK_HEADS
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    real = (rows < end_row)[:, None] & (dims < HEAD_SIZE)
    # Padding rows take the last row's position, so they see a key and their softmax stays finite.
    row_positions = tl.load(positions + tl.minimum(rows, end_row - 1)).to(tl.int32)
    first_position = tl.load(positions + first_row).to(tl.int32)
    key_end = tl.load(positions + end_row - 1).to(tl.int32) + 1
    wide_rows = rows.to(tl.int64)[:, None]
    query = tl.load(
        queries + wide_rows * query_row_stride + heads[:, None] * query_head_stride + dims,
        mask=real,
        other=0.0,
    )

    # Online softmax: the running maximum, the sum of weights under it, and the weighted values.
    # The maximum starts finite, since a row's window may hold no key of the first blocks.
    peak = tl.full([BLOCK_ROWS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_ROWS], tl.float32)
    if SINKS:  # As if a first key had been seen, whose value is zero.
        peak = total + tl.load(sinks + heads) * 1.4426950408889634
        total += 1.0
    weighted = tl.zeros([BLOCK_ROWS, BLOCK_DIMS], tl.float32)
    # This unrolls to two loops: unmasked over the key blocks that every row sees whole, and then masked.
    # A sliding window needs only the masked loop, from the first key that the first row sees.
    if SLIDING:
        shared = tl.maximum(first_position + 1 - window, 0)
    else:
        shared = first_position // BLOCK_KEYS * BLOCK_KEYS
    for masked in tl.static_range(1 if SLIDING else 0, 2):
        for start in range(shared if masked else 0, key_end if masked else shared, BLOCK_KEYS):
            key_positions = start + tl.arange(0, BLOCK_KEYS)
            if masked:
                seen = key_positions < key_end
                key_slots = tl.load(slots + key_positions, mask=seen, other=0)
                present = seen[:, None] & (dims < HEAD_SIZE)
            else:
                key_slots = tl.load(slots + key_positions)
                present = dims < HEAD_SIZE
            offsets = key_slots.to(tl.int64)[:, None] * slot_stride + dims
            key = tl.load(keys + offsets, mask=present, other=0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale_log2
            if CAP_LOG2 != 0:
                scores = CAP_LOG2 * (2 * tl.sigmoid(scores * (2 / CAP_LOG2)) - 1)  # The hyperbolic tangent.
            if masked:
                visible = key_positions[None, :] <= row_positions[:, None]
                if SLIDING:
                    visible &= key_positions[None, :] > row_positions[:, None] - window
                scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            value = tl.load(values + offsets, mask=present, other=0.0)
            weighted *= decay[:, None]
            weighted = tl.dot(weights.to(value.dtype), value, weighted, input_precision="ieee")
            total = total * decay + tl.sum(weights, 1)
            peak = new_peak

    target = result + (wide_rows * tl.num_programs(0) * BLOCK_HEADS + heads[:, None]) * HEAD_SIZE + dims
    tl.store(target, (weighted / total[:, None]).to(result.dtype.element_ty), mask=real)


@cache
def launch_settings(dtype: torch.dtype, head_size: int, group: int, architecture: int) -> dict[str, Any]:
    """The kernel's constants and launch options, sized to fit registers and shared memory."""
    dims = max(16, triton.next_power_of_2(head_size))
    narrow = dtype.itemsize == 2 and dims <= 128
    wide = _WIDE_VALUES_TILE if dims <= 256 else _WIDEST_TILE
    rows, keys, warps, stages = _TILES.get(architecture, _SMALL_TILE) if narrow else wide
    return {
        "GROUP": group,
        "BLOCK_HEADS": math.gcd(group, _MAX_BLOCK_HEADS),
        "HEAD_SIZE": head_size,
        "BLOCK_DIMS": dims,
        "BLOCK_ROWS": rows,
        "BLOCK_KEYS": keys,
        "num_warps": warps,
        "num_stages": stages,
    }


@cache
def _architecture(device: torch.device) -> int:
    """The GPU's compute capability, such as 90 for sm_90, or 0 for Triton's interpreter."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return 10 * major + minor


def triton_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: RowLayout,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """See `sparse_attention`. One launch serves every request."""
    if keys.stride() != values.stride() or keys.stride(2) != 1 or queries.stride(2) != 1:
        raise ValueError("keys and values must share their strides, and each head must be contiguous")
    if not queries.is_cuda and queries.dtype == torch.bfloat16:
        # Triton's interpreter multiplies bfloat16 matrices wrongly, with no error.
        return triton_attention(
            queries.float(), keys.float(), values.float(), layout, scale, window, cap, sinks
        ).bfloat16()
    _, heads, head_size = queries.shape
    settings = launch_settings(
        queries.dtype, head_size, heads // keys.shape[1], _architecture(queries.device)
    )
    blocks = layout.block_table(settings["BLOCK_ROWS"] // settings["BLOCK_HEADS"])
    result = queries.new_empty(queries.shape)
    with torch.cuda.device_of(queries):
        attention_kernel[heads // settings["BLOCK_HEADS"], len(blocks)](
            queries,
            keys,
            values,
            result,
            layout.positions,
            layout.flat_slots,
            blocks,
            sinks,
            scale * math.log2(math.e),
            window or 0,
            *queries.stride()[:2],
            *keys.stride()[:2],
            SLIDING=bool(window),
            SINKS=sinks is not None,
            CAP_LOG2=(cap or 0) * math.log2(math.e),
            **settings,
        )
    return result
