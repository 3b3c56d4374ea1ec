"""The CPU path: PyTorch operations on one block of rows at a time."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from qcfuse_kernels.layout import RowLayout

BLOCK_ROWS = 64


def _fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    query, key, value = (part.transpose(0, 1)[None] for part in (queries, keys, values))
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)[0].transpose(
        0, 1
    )


def _by_products(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """For bfloat16, where plain products reach oneDNN and the fused kernel's do not."""
    rows, (length, kv_heads, head_size) = len(queries), keys.shape
    grouped = (queries * scale).view(rows, kv_heads, -1).transpose(0, 1).reshape(kv_heads, -1, head_size)
    scores = grouped @ keys.transpose(0, 1).contiguous().transpose(1, 2)
    hidden_from = int(mask[0].isfinite().sum())  # The first row sees the fewest keys.
    scores.view(kv_heads, rows, -1, length)[..., hidden_from:] += mask[:, None, hidden_from:]
    attended = torch.softmax(scores, -1, out=scores) @ values.transpose(0, 1).contiguous()
    return attended.view(kv_heads, rows, -1).transpose(0, 1).reshape(queries.shape)


def cpu_attention(queries: Tensor, keys: Tensor, values: Tensor, layout: RowLayout, scale: float) -> Tensor:
    """See `sparse_attention`. A block reads no key past its last position, and holds only its own scores."""
    attend = _by_products if queries.dtype == torch.bfloat16 else _fused
    queries = queries.contiguous()
    result = torch.empty_like(queries)
    for request, slots in enumerate(layout.slots):
        length = len(slots)
        if length == 0:
            continue
        if bool((slots.diff() == 1).all()):
            own_keys, own_values = (half.narrow(0, int(slots[0]), length) for half in (keys, values))
        else:
            own_keys, own_values = (half.index_select(0, slots) for half in (keys, values))
        # Every row's mask is a window onto this one line.
        line = queries.new_zeros(2 * length)
        line[length:] = -torch.inf
        for block in layout.blocks(request, BLOCK_ROWS):
            positions = layout.positions[block]
            end = int(positions[-1]) + 1
            mask = line.unfold(0, end, 1).index_select(0, length - 1 - positions)
            result[block] = attend(queries[block], own_keys[:end], own_values[:end], mask, scale)
    return result
