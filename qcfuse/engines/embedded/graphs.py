"""Replaying a Transformers model's passes from CUDA graphs.

A GPU computes a few hundred rows sooner than Python can launch their operations. So a pass is captured in
segments, each from one layer's attention to the next, for a few sizes to which the rows are padded. Attention
itself stays outside of the graphs, and so can be any function.
"""

import gc
import logging
import os
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from qcfuse.engines.embedded.model import TransformersModel, without_cudnn
from qcfuse.fusion.seam import KV, Attend, Tailoring
from qcfuse.models.spec import ModelSpec

log = logging.getLogger(__name__)

BUCKETS = (1, 16, 32, 48, 64, 96, *range(128, 1024, 64), *range(1024, 2049, 128))
"""The numbers of rows that are captured. With more rows than these, the device is slower than the host."""
_CHECKED_ROWS = 32
_TOLERANCE = 0.02


class _Buffers(NamedTuple):
    """What a layer's attention reads and writes. Layers of one shape share them."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    attended: Tensor


def _stand_in(_: int, queries: Tensor, __: KV) -> Tensor:
    return queries


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Within a capture, a wait for the device would fail in a way that CUDA does not recover from well."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Graphs:
    """All sizes share their inputs, outputs and memory, so only one pass may run at a time."""

    def __init__(self, model: TransformersModel) -> None:
        self._tokens, self._positions = torch.zeros(2, BUCKETS[-1], dtype=torch.int64, device=model.device)
        self._buffers: list[_Buffers] = []
        self._shapes: list[int] = []
        """Which of the buffers each layer has."""
        self._pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(model.device)
        gc.collect()  # Freeing another model's graphs would end a capture.
        stream.wait_stream(torch.cuda.current_stream(model.device))
        try:
            with torch.cuda.stream(stream):
                with _refusing_waits():
                    hidden = model.run(self._tokens[:2], self._positions[:2], self._allocate)
                assert hidden is not None
                self._hidden = hidden.new_zeros(BUCKETS[-1], hidden.shape[1])
                # The largest comes first, so that the others fit into its memory.
                self._segments = {rows: self._capture(model, rows) for rows in reversed(BUCKETS)}
        finally:
            stream.synchronize()

    def _allocate(self, _: int, queries: Tensor, fresh: KV) -> Tensor:
        parts, known = (queries, *fresh, queries), [[t.shape[1:] for t in own] for own in self._buffers]
        if (shape := [part.shape[1:] for part in parts]) not in known:
            self._buffers.append(_Buffers(*(part.new_zeros(BUCKETS[-1], *part.shape[1:]) for part in parts)))
        self._shapes.append([*known, shape].index(shape))
        return queries

    def _views(self, rows: int) -> list[_Buffers]:
        """For each layer."""
        views = [_Buffers(*(whole[:rows] for whole in own)) for own in self._buffers]
        return [views[shape] for shape in self._shapes]

    def _capture(self, model: TransformersModel, rows: int) -> list[torch.cuda.CUDAGraph]:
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

        # Libraries choose their kernels for a size outside of a capture, for which one layer is enough.
        model.run(*inputs, lambda layer, queries, _: None if layer else queries)
        begin()
        try:
            hidden = model.run(*inputs, attend)
            assert hidden is not None
            self._hidden[:rows] = hidden
        finally:
            segments[-1].capture_end()
        return segments

    def replay(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor | None:
        """As in `Model.run`."""
        rows = len(tokens)
        *segments, last = self._segments[padded := BUCKETS[bisect_left(BUCKETS, rows)]]
        self._tokens[:rows], self._positions[:rows] = tokens, positions
        if rows < padded:  # So that nothing of another request stays in the padding.
            for whole in (self._tokens, self._positions, *(own.attended for own in self._buffers)):
                whole[rows:padded].zero_()
        for layer, (segment, own) in enumerate(zip(segments, self._views(rows), strict=True)):
            segment.replay()
            if (attended := attend(layer, own.queries, KV(own.keys, own.values))) is None:
                return None
            own.attended.copy_(attended)
        last.replay()
        return self._hidden[:rows].clone()


class GraphedModel(TransformersModel):
    """It runs eagerly until `capture` has succeeded, and whenever a pass has adapters or very many rows."""

    graphs: Graphs | None = None

    @torch.inference_mode()
    def capture(self) -> None:
        try:
            graphs, rows = Graphs(self), torch.arange(_CHECKED_ROWS, device=self.device)
            eager, replayed = (run(rows, 3 * rows, _stand_in) for run in (self.run, graphs.replay))
            assert eager is not None and replayed is not None
            if not (error := float((replayed - eager).float().norm() / eager.float().norm())) <= _TOLERANCE:
                raise RuntimeError(f"their result differs from the eager pass's by {error:.0%}")
            self.graphs = graphs
        except Exception as error:  # The code of a model that we do not know can fail in any way.
            log.warning("This model runs without CUDA graphs, so short passes are slower: %.200s", error)

    @torch.inference_mode()
    def run(
        self, tokens: Tensor, positions: Tensor, attend: Attend, tailoring: Tailoring | None = None
    ) -> Tensor | None:
        if not self.graphs or len(tokens) > BUCKETS[-1] or (tailoring and tailoring.adapters):
            return super().run(tokens, positions, attend, tailoring)
        with self._one_pass, without_cudnn(), torch.cuda.device(self.device):
            return self.graphs.replay(tokens, positions, attend)


def load_model(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, module: Any = None
) -> TransformersModel:
    """As `TransformersModel.load`. A hybrid gets no graphs, since it runs each stretch of its rows apart."""
    if (
        device.type != "cuda"
        or spec.geometry(dtype).summary_bytes
        or os.environ.get("QCFUSE_GRAPHS") == "off"
    ):
        return TransformersModel.load(spec, device, dtype, module)
    model = cast(GraphedModel, GraphedModel.load(spec, device, dtype, module))
    with torch.cuda.device(device):
        model.capture()
    return model
