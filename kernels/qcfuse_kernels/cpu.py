"""The PyTorch backend, for whatever the compiled kernels do not support."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qcfuse_kernels.layout import HALVES, Pairing, Placement, RowLayout, Shift, as_slice
from qcfuse_kernels.quantise import unpack

BLOCK_ROWS = 64


def _flash_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """SDPA's kernel, with heads that share a KV head as rows. Keys that all rows see run without a mask."""
    rows, kv_heads, shared = len(queries), keys.shape[1], len(keys) - mask.shape[1]
    grouped = queries.view(rows, kv_heads, -1).transpose(0, 1).reshape(1, kv_heads, -1, keys.shape[2])
    keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    mask = mask.repeat_interleave(queries.shape[1] // kv_heads, dim=0)
    # SDPA's own kernel also gives each row's log-sum-exp. It is private, so only this path depends on it.
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
    attended, weight = flash(grouped, keys[:, :, shared:], values[:, :, shared:], attn_mask=mask, scale=scale)
    if shared:
        early, early_weight = flash(grouped, keys[:, :, :shared], values[:, :, :shared], scale=scale)
        attended = early.lerp_(attended, (weight - early_weight).sigmoid_()[..., None].to(early.dtype))
    return attended.reshape(kv_heads, rows, -1).transpose(0, 1).reshape(queries.shape)


def _matmul_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Plain matrix products, for what SDPA's kernel lacks and for bfloat16, where only these use oneDNN."""
    if queries.dtype == torch.float16:  # The fused kernel keeps its scores in float32 too.
        queries, keys, values = queries.float(), keys.float(), values.float()
    rows, (length, kv_heads, head_size) = len(queries), keys.shape
    grouped = (queries * scale).view(rows, kv_heads, -1).transpose(0, 1).reshape(kv_heads, -1, head_size)
    scores = grouped @ keys.transpose(0, 1).contiguous().transpose(1, 2)
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    by_head = scores.view(kv_heads, rows, -1, length)
    by_head[..., -mask.shape[1] :] += mask[:, None]
    kept = None if sinks is None else (by_head.float().logsumexp(-1) - sinks.view(kv_heads, 1, -1)).sigmoid_()
    attended = torch.softmax(scores, -1, out=scores) @ values.transpose(0, 1).contiguous()
    if kept is not None:
        attended *= kept.view(kv_heads, -1, 1)
    return attended.view(kv_heads, rows, -1).transpose(0, 1).reshape(queries.shape)


def cpu_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: RowLayout,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`sparse_attention`, a block of rows at a time. A block reads and scores only the keys in its reach."""
    attend: Callable[..., Tensor] = _flash_attention
    if queries.dtype == torch.bfloat16 or queries.is_cuda or cap or sinks is not None:
        attend = partial(_matmul_attention, cap=cap, sinks=sinks)
    queries = queries.contiguous()
    result = torch.empty_like(queries)
    for request, slots in enumerate(layout.slots):
        length = len(slots)
        if length == 0:
            continue
        run = as_slice(slots)
        req_keys, req_values = (half[run] if run else half.index_select(0, slots) for half in (keys, values))
        # Every row's mask is a slice of this one vector, in which the row itself is at `length - 1`.
        line = queries.new_full((2 * length,), -torch.inf)
        line[max(0, length - (window or length)) : length] = 0
        for block in layout.blocks(request, BLOCK_ROWS):
            positions = layout.positions[block]
            first, end = int(positions[0]), int(positions[-1]) + 1
            # The mask starts at the first key that some row does not see, or else at the first row's key.
            start = 0
            if window and end > window:
                first = start = max(0, first + 1 - window)
            mask = line.unfold(0, end - first, 1).index_select(0, length - 1 + first - positions)
            result[block] = attend(queries[block], req_keys[start:end], req_values[start:end], mask, scale)
    return result


def rotate(
    keys: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing = HALVES, out: Tensor | None = None
) -> Tensor:
    """Apply a RoPE rotation to the keys, in float32, on any device."""
    out = torch.empty(keys.shape, device=keys.device, dtype=torch.float32) if out is None else out
    if 2 * cos.shape[-1] < keys.shape[-1]:
        out.copy_(keys)
    (low, high), (out_low, out_high) = (
        pairing.split(tensor, cos.shape[-1]) for tensor in (keys.float(), out)
    )
    torch.mul(low, cos, out=out_low).addcmul_(high, sin, value=-1)
    torch.mul(high, cos, out=out_high).addcmul_(low, sin)
    return out


def cpu_place(
    stored: tuple[Tensor, Tensor],
    pool: tuple[Tensor, Tensor],
    placement: Placement,
    shift: Shift | None = None,
    quant_scales: Tensor | None = None,
) -> None:
    """`place` for one piece of one layer. Keys are rotated directly into contiguous float32 slots."""
    keys, values = (
        unpack(half, pool[0].shape[-1], None if quant_scales is None else quant_scales[side])
        for side, half in enumerate(stored)
    )
    if shift:
        keys, values = (
            torch.addmm(half.to(weights.dtype).flatten(1), shift.features, weights.flatten(1)).view(
                half.shape
            )
            for half, weights in ((keys, shift.keys), (values, shift.values))
        )
    run, rotation = placement.run, (placement.cos, placement.sin, placement.pairing)
    if run is None:
        for target, half in zip(pool, (rotate(keys, *rotation), values), strict=True):
            target.index_copy_(0, placement.slots, half.to(target.dtype))
        return
    pool[1][run] = values
    if pool[0].dtype == torch.float32:
        rotate(keys, *rotation, out=pool[0][run])
    else:
        pool[0][run] = rotate(keys, *rotation)
