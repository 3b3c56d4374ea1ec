"""Causal attention for query rows scattered through their prompts. Internal to QCFuse."""

from torch import Tensor

from qcfuse_kernels.cpu import cpu_attention
from qcfuse_kernels.layout import RowLayout

__all__ = ["RowLayout", "sparse_attention"]


def sparse_attention(
    queries: Tensor, keys: Tensor, values: Tensor, layout: RowLayout, scale: float
) -> Tensor:
    """Let each row attend to every key of its own request whose position is not after its own.

    `queries` and the result are [rows, heads, head size], the requests' rows end to end.
    `keys` and `values` are [slots, KV heads, head size]; slots that no row sees may hold anything.
    """
    if queries.is_cuda:
        from qcfuse_kernels.triton_attention import triton_attention  # Triton exists on Linux only.

        return triton_attention(queries, keys, values, layout, scale)
    return cpu_attention(queries, keys, values, layout, scale)
