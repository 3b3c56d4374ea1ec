"""The CPU path: PyTorch's fused attention on one block of rows at a time."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from qcfuse_kernels.layout import RowLayout

BLOCK_ROWS = 64


def cpu_attention(queries: Tensor, keys: Tensor, values: Tensor, layout: RowLayout, scale: float) -> Tensor:
    """See `sparse_attention`. A block reads no key past its last position, and its mask has no head axis."""
    result = queries.new_empty(queries.shape)
    for request, slots in enumerate(layout.slots):
        length = len(slots)
        if length == 0:
            continue
        in_place = int(slots[-1] - slots[0]) == length - 1 and bool((slots.diff() == 1).all())
        own = slice(int(slots[0]), int(slots[-1]) + 1) if in_place else slots
        own_keys, own_values = keys[own].transpose(0, 1)[None], values[own].transpose(0, 1)[None]
        # Every row's mask is a window onto this one line.
        line = queries.new_zeros(2 * length)
        line[length:] = -torch.inf
        for block in layout.blocks(request, BLOCK_ROWS):
            positions = layout.positions[block]
            end = int(positions[-1]) + 1
            attended = scaled_dot_product_attention(
                queries[block].transpose(0, 1)[None],
                own_keys[:, :, :end],
                own_values[:, :, :end],
                attn_mask=line.unfold(0, end, 1).index_select(0, length - 1 - positions),
                scale=scale,
                enable_gqa=True,
            )
            result[block] = attended[0].transpose(0, 1)
    return result
