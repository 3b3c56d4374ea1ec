"""Replaying a model's forward passes from CUDA graphs, on either engine.

A GPU computes a few hundred rows faster than Python can launch their kernels. So a pass is captured in
segments, each from one layer's attention to the next, for a few sizes to which the rows are padded. Attention
itself stays outside the graphs, and so can be any function.
"""

import gc
import logging
import os
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.fusion.interface import KV, AttentionFn, ForwardOptions

log = logging.getLogger(__name__)

EagerRun = Callable[[Tensor, Tensor, AttentionFn], Tensor | None]
"""An eager forward pass, with the signature of `Model.run`."""

BUCKETS = (1, 16, 32, 48, 64, 96, *range(128, 1024, 64), *range(1024, 2049, 128))
"""The row counts that are captured. Beyond the largest, the device is the bottleneck and not the host."""
_CHECKED_ROWS = 32
_TOLERANCE = 0.02


class _Buffers(NamedTuple):
    """The static inputs and output of a layer's attention. Layers of the same shape share them."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    attended: Tensor


def _dummy_attention(_: int, queries: Tensor, __: KV) -> Tensor:
    return queries


@contextmanager
def _forbid_syncs() -> Iterator[None]:
    """Make a device sync raise. Within a capture it would fail in a way that CUDA recovers from badly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CudaGraphs:
    """The captured graphs of one model. All sizes share their memory, so only one pass may run at a time."""

    def __init__(self, run: EagerRun, device: torch.device) -> None:
        self._tokens, self._positions = torch.zeros(2, BUCKETS[-1], dtype=torch.int64, device=device)
        self._buffers: list[_Buffers] = []
        self._buffer_index: list[int] = []
        """For each layer, the index of its buffers in `_buffers`."""
        self._pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        gc.collect()  # Freeing another model's graphs would abort a capture.
        stream.wait_stream(torch.cuda.current_stream(device))
        try:
            with torch.cuda.stream(stream):
                hidden = run(self._tokens[:2], self._positions[:2], self._allocate)
                assert hidden is not None
                self._hidden = hidden.new_zeros(BUCKETS[-1], hidden.shape[1])
                # The largest comes first, so that the others fit into its memory.
                self._segments = {rows: self._capture(run, rows) for rows in reversed(BUCKETS)}
        finally:
            stream.synchronize()

    def _allocate(self, _: int, queries: Tensor, fresh: KV) -> Tensor:
        parts, known = (queries, *fresh, queries), [[t.shape[1:] for t in buffer] for buffer in self._buffers]
        if (shape := [part.shape[1:] for part in parts]) not in known:
            self._buffers.append(_Buffers(*(part.new_zeros(BUCKETS[-1], *part.shape[1:]) for part in parts)))
        self._buffer_index.append([*known, shape].index(shape))
        return queries

    def _views(self, rows: int) -> list[_Buffers]:
        """Each layer's buffers, cut to `rows` rows."""
        views = [_Buffers(*(whole[:rows] for whole in buffers)) for buffers in self._buffers]
        return [views[shape] for shape in self._buffer_index]

    def _capture(self, run: EagerRun, rows: int) -> list[torch.cuda.CUDAGraph]:
        segments, views, inputs = [], self._views(rows), (self._tokens[:rows], self._positions[:rows])

        def begin() -> None:
            segments.append(torch.cuda.CUDAGraph())
            segments[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
            for target, part in zip(views[layer], (queries, *fresh), strict=False):
                target.copy_(part)
            segments[-1].capture_end()
            begin()
            return views[layer].attended

        with _forbid_syncs():  # Warm up: libraries choose and compile kernels at a size's first pass.
            run(*inputs, _dummy_attention)
        begin()
        try:
            hidden = run(*inputs, attend)
            assert hidden is not None
            self._hidden[:rows] = hidden
        finally:
            segments[-1].capture_end()
        return segments

    @staticmethod
    def can_replay(rows: int, forward_options: ForwardOptions | None) -> bool:
        """Whether such a pass can be replayed. A replay runs each MLP on all rows, even unwanted ones."""
        return rows <= BUCKETS[-1] and not (forward_options and forward_options.adapters)

    def replay(self, tokens: Tensor, positions: Tensor, attend: AttentionFn) -> Tensor | None:
        """Run a pass from the graphs, with the same arguments and result as `Model.run`."""
        rows = len(tokens)
        *segments, last = self._segments[padded := BUCKETS[bisect_left(BUCKETS, rows)]]
        self._tokens[:rows], self._positions[:rows] = tokens, positions
        if rows < padded:  # So that nothing of another request stays in the padding.
            for whole in (self._tokens, self._positions, *(b.attended for b in self._buffers)):
                whole[rows:padded].zero_()
        for layer, (segment, buffers) in enumerate(zip(segments, self._views(rows), strict=True)):
            segment.replay()
            if (attended := attend(layer, buffers.queries, KV(buffers.keys, buffers.values))) is None:
                return None
            buffers.attended.copy_(attended)
        last.replay()
        return self._hidden[:rows].clone()


@torch.inference_mode()
def try_capture_graphs(run: EagerRun, device: torch.device) -> CudaGraphs | None:
    """Capture the graphs. Return None without a GPU, or with a warning if capturing or its check fails."""
    if device.type != "cuda" or os.environ.get("QCFUSE_GRAPHS") == "off":
        return None
    try:
        with torch.cuda.device(device):
            graphs, rows = CudaGraphs(run, device), torch.arange(_CHECKED_ROWS, device=device)
            eager, replayed = (fn(rows, 3 * rows, _dummy_attention) for fn in (run, graphs.replay))
        assert eager is not None and replayed is not None
        if not (deviation := float((replayed - eager).float().norm() / eager.float().norm())) <= _TOLERANCE:
            raise RuntimeError(f"their result differs from the eager pass's by {deviation:.0%}")
    except Exception as error:  # The code of a model that we do not know can fail in any way.
        log.warning("QCFuse runs this model without CUDA graphs, so short passes are slower: %.200s", error)
        return None
    return graphs
