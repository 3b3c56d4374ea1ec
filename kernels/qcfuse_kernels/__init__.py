"""Attention for rows scattered through their prompts, and placing stored KV. Internal to QCFuse."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from qcfuse_kernels.cpu import cpu_attention, cpu_place, rotate
from qcfuse_kernels.layout import Pairing, Placement, RowLayout, Shift
from qcfuse_kernels.native import native_attention, native_place, serves

__all__ = [
    "Pairing",
    "Placement",
    "RowLayout",
    "Shift",
    "place",
    "rotate",
    "serves",
    "sparse_attention",
    "through",
    "uses_triton",
]

_triton: ContextVar[bool] = ContextVar("triton")


@contextmanager
def through(*, triton: bool) -> Iterator[None]:
    """Take the Triton path or keep off it, whatever the device, to check one against the other."""
    before = _triton.set(triton)
    try:
        yield
    finally:
        _triton.reset(before)


def uses_triton(device: torch.device) -> bool:
    return _triton.get(device.type == "cuda")


def sparse_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: RowLayout,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Let each row attend to every key of its own request whose position is not after its own.

    With a sliding `window`, a row sees only the last so many of those keys, its own among them.
    A soft `cap` squeezes each score to within it. `sinks` is [heads], in float32: the score of one more
    key, which every row sees and whose value is zero.
    `queries` and the result are [rows, heads, head size], the requests' rows end to end.
    `keys` and `values` are [slots, KV heads, head size]; those before or after all that a request's
    rows see may hold anything.
    """
    if uses_triton(queries.device):
        from qcfuse_kernels.triton_attention import triton_attention  # Triton exists on Linux only.

        return triton_attention(queries, keys, values, layout, scale, window, cap, sinks)
    attend = native_attention if serves(keys) else cpu_attention
    return attend(queries, keys, values, layout, scale, window, cap, sinks)


def place(
    pieces: Sequence[tuple[Tensor, Tensor]],
    pools: Sequence[tuple[Tensor, Tensor]],
    placements: Sequence[Placement],
    shift: Shift | None = None,
    quant_scales: Tensor | None = None,
) -> None:
    """Convert and shift some layers' stored keys and values, turn the keys, and write both to their slots.

    Each layer has one of the `pools` and `placements`. The others have a leading axis for the layers.
    The `pieces` hold the tokens end to end, on the pools' device: in any floating-point type, in INT8, or in
    INT4 with `quant_scales`. Those are `quantise.pack`'s for the keys and the values, contiguous and in float32.
    """
    if uses_triton(pools[0][0].device):
        from qcfuse_kernels.triton_place import triton_place

        return triton_place(pieces, pools, placements, shift, quant_scales)
    if shift and len(pieces) > 1:  # One product for all tokens is quicker than one for each piece.
        keys, values = (torch.cat(halves, dim=1) for halves in zip(*pieces, strict=True))
        pieces = [(keys, values)]
    for layer, (pool, placement) in enumerate(zip(pools, placements, strict=True)):
        start, kernel = 0, native_place if all(map(serves, pool)) else cpu_place
        fitted = shift and shift.layers(layer), None if quant_scales is None else quant_scales[layer]
        for keys, values in pieces:
            kernel(
                (keys[layer], values[layer]),
                pool,
                placement.part(start, start := start + keys.shape[1]),
                *fitted,
            )
    return None
