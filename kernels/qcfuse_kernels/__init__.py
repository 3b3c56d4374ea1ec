"""QCFuse's two internal kernels: `sparse_attention`, and `place`, which writes stored KV to a pool.

Each has three backends: `triton_attention.py` and `triton_place.py` on a GPU, `native.py` (C++) on a CPU, and
`cpu.py` (PyTorch) as the fallback. `layout.py` has their arguments, and `quantise.py` the KV formats.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from qcfuse_kernels.cpu import cpu_attention, cpu_place, rotate
from qcfuse_kernels.layout import Pairing, Placement, RowLayout, Shift
from qcfuse_kernels.native import native_attention, native_place, native_supports

__all__ = [
    "Pairing",
    "Placement",
    "RowLayout",
    "Shift",
    "force_backend",
    "native_supports",
    "place",
    "rotate",
    "sparse_attention",
    "uses_triton",
]

_triton: ContextVar[bool] = ContextVar("triton")


@contextmanager
def force_backend(*, triton: bool) -> Iterator[None]:
    """Force the Triton backend on or off, whatever the device, to check one backend against another."""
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
    """Causal attention for rows that are scattered through their prompts, over KV in a pool.

    `queries` and the result are [rows, heads, head size], request after request. `keys` and `values` are
    [slots, KV heads, head size]. Slots before or after all that a request's rows see may hold anything.
    With a sliding `window`, a row sees only that many keys, counting itself. `cap` soft-caps the scores.
    `sinks` is [heads], in float32: the score of an extra key, which every row sees and whose value is zero.
    """
    if uses_triton(queries.device):
        from qcfuse_kernels.triton_attention import triton_attention  # Triton exists on Linux only.

        return triton_attention(queries, keys, values, layout, scale, window, cap, sinks)
    attend = native_attention if native_supports(keys) else cpu_attention
    return attend(queries, keys, values, layout, scale, window, cap, sinks)


def place(
    pieces: Sequence[tuple[Tensor, Tensor]],
    pools: Sequence[tuple[Tensor, Tensor]],
    placements: Sequence[Placement],
    shift: Shift | None = None,
    quant_scales: Tensor | None = None,
) -> None:
    """Write some layers' stored KV to their slots: dequantise it, add the `shift`, and rotate the keys.

    `pools` and `placements` have an item for each layer. The other arguments have a leading axis of layers.
    The `pieces` hold consecutive tokens, on the pools' device, in any floating-point type, INT8 or INT4. INT4
    needs `quant_scales`: those that `quantise.pack` used for keys and values, contiguous and in float32.
    """
    if uses_triton(pools[0][0].device):
        from qcfuse_kernels.triton_place import triton_place

        return triton_place(pieces, pools, placements, shift, quant_scales)
    if shift and len(pieces) > 1:  # One matrix product for all tokens is faster than one for each piece.
        keys, values = (torch.cat(halves, dim=1) for halves in zip(*pieces, strict=True))
        pieces = [(keys, values)]
    for layer, (pool, placement) in enumerate(zip(pools, placements, strict=True)):
        start, kernel = 0, native_place if all(map(native_supports, pool)) else cpu_place
        fitted = shift and shift.layers(layer), None if quant_scales is None else quant_scales[layer]
        for keys, values in pieces:
            part = placement.part(start, start := start + keys.shape[1])
            kernel((keys[layer], values[layer]), pool, part, *fitted)
    return None
