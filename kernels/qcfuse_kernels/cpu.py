"""The CPU path: PyTorch's fused attention on one block of rows at a time."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from qcfuse_kernels.layout import RowLayout

BLOCK_ROWS = 64


def cpu_attention(queries: Tensor, keys: Tensor, values: Tensor, layout: RowLayout, scale: float) -> Tensor:
    """See `sparse_attention`. A block reads no key past its last position, and its mask has no head axis."""
    kv_heads, head_size = keys.shape[1:]
    group = queries.shape[1] // kv_heads
    result = queries.new_empty(queries.shape)
    # The query heads that share a KV head become rows of one taller, faster matrix product.
    grouped = queries.unflatten(1, (kv_heads, group)).permute(1, 2, 0, 3)
    grouped_result = result.unflatten(1, (kv_heads, group)).permute(1, 2, 0, 3)
    for request, slots in enumerate(layout.slots):
        own_keys = keys.index_select(0, slots).transpose(0, 1)[None]
        own_values = values.index_select(0, slots).transpose(0, 1)[None]
        for block in layout.blocks(request, BLOCK_ROWS):
            positions = layout.positions[block]
            first, end = int(positions[0]), int(positions[-1]) + 1
            mask = queries.new_zeros(group, len(positions), end)
            mask[..., first:].masked_fill_(torch.arange(first, end) > positions[:, None], -torch.inf)
            attended = scaled_dot_product_attention(
                grouped[:, :, block].reshape(1, kv_heads, -1, head_size),
                own_keys[:, :, :end],
                own_values[:, :, :end],
                attn_mask=mask.flatten(0, 1),
                scale=scale,
            )
            grouped_result[:, :, block] = attended[0].unflatten(1, (group, -1))
    return result
