"""Compiling a model's kernels, and timing its layers and the copy to its device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter

import torch
from torch import Tensor

from qcfuse.correction.features import describe
from qcfuse.fusion.attention import attention
from qcfuse.fusion.rotary import Repositioner, levels_of
from qcfuse.fusion.seam import KV, Model, wait_for
from qcfuse.kv.buffers import host_bytes
from qcfuse.kv.planning.costs import Compute
from qcfuse.kv.planning.sizes import Sizes
from qcfuse_kernels import RowLayout, Shift, place

_WEIGHT_BYTES = 2 * 10**8
_LEAST_LAYERS = {"cpu": 1, "cuda": 4}
_FEW_ROWS = 24
_MANY_ROWS = {"cpu": 384, "cuda": 2048}
_COPY_BYTES = 64 << 20
_REPEATS = 3


def layers_to_time(sizes: Sizes, device: torch.device) -> int:
    """Enough that their weights do not fit in the processor's cache."""
    enough = -(-_WEIGHT_BYTES // (sizes.layer_weights * sizes.geometry.dtype.itemsize))
    return min(sizes.geometry.layers, max(enough, _LEAST_LAYERS[device.type]))


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(_REPEATS):
        started = perf_counter()
        work()
        wait_for(device)
        times.append(perf_counter() - started)
    return min(times)


class _Rehearsal:
    """A request's work on made-up KV, with one layer's memory."""

    def __init__(self, model: Model, kv_dtype: torch.dtype, tokens: int) -> None:
        self._model, one_layer, device = model, replace(model.geometry, layers=1), model.device
        self._pool, self._slots = one_layer.pool(tokens, device).layer(0), torch.arange(tokens, device=device)
        self._stored = KV(*(half.zero_() for half in one_layer.stored_as(kv_dtype).empty(tokens, device)))
        self._placements = Repositioner(model, self._slots).to(self._slots)[:1]

    def run(self, rows: int, layers: int) -> None:
        model, slots = self._model, self._slots[:rows]
        layout = RowLayout([torch.arange(rows)], [slots])

        def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
            if layer == layers:
                return None
            self._pool.write(slots, fresh)
            return attention(model, layer, queries, self._pool, layout)

        model.run(slots % 2, layout.positions, attend)

    def place(self, shift: Shift | None = None) -> None:
        place([self._stored], [self._pool], self._placements, shift, levels_of(self._model, slice(1)))


@torch.inference_mode()
def compile_kernels(model: Model, kv_dtype: torch.dtype) -> None:
    """All that a request may need: attention for each kind of layer, and placing with a shift or none."""
    rehearsal, geometry = _Rehearsal(model, kv_dtype, _FEW_ROWS), model.geometry
    rehearsal.run(_FEW_ROWS, geometry.layers)
    features = describe(*[torch.arange(_FEW_ROWS, device=model.device)] * 3).to(geometry.dtype)
    rehearsal.place(Shift(features, *replace(geometry, layers=1).empty(features.shape[1], model.device)))
    rehearsal.place()


@torch.inference_mode()
def measure_compute(model: Model, sizes: Sizes, most_rows: int) -> Compute:
    """From the first layers, on few rows and on many. Every rank must call it, and gets the same result."""
    device, layers = model.device, layers_to_time(sizes, model.device)
    many = max(2 * _FEW_ROWS, min(_MANY_ROWS[device.type], most_rows))
    rehearsal = _Rehearsal(model, sizes.kv_dtype, many)
    works = partial(rehearsal.run, _FEW_ROWS, layers), partial(rehearsal.run, many, layers), rehearsal.place
    seconds = torch.tensor([_best_seconds(work, device) for work in works], dtype=torch.float64)
    few_s, many_s, place_s = model.mean_over_ranks(seconds).tolist()
    compute = Compute.between(sizes, layers, (range(_FEW_ROWS), few_s), (range(many), many_s))
    return compute._replace(place_s=place_s / many)


def measure_copy(device: torch.device) -> float:
    """Bytes a second from CPU memory to where the model needs them."""
    source = torch.from_numpy(host_bytes(_COPY_BYTES, device)).fill_(1)
    target = torch.empty_like(source, device=device)
    return _COPY_BYTES / _best_seconds(lambda: target.copy_(source), device)
