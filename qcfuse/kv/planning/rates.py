"""Timing a model's layers, and the copy to its device. The first runs also compile and warm the kernels."""

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor

from qcfuse.fusion.attention import attention
from qcfuse.fusion.probe import attention_received
from qcfuse.fusion.rotary import Repositioner, levels_of
from qcfuse.fusion.seam import KV, Model, wait_for
from qcfuse.kv.buffers import host_bytes
from qcfuse.kv.planning.costs import Compute
from qcfuse.kv.planning.sizes import Sizes
from qcfuse_kernels import RowLayout, place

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


@torch.inference_mode()
def measure_compute(model: Model, sizes: Sizes, most_rows: int) -> Compute:
    """From the first layers, on few rows and on many. Every rank must call it, and gets the same result."""
    device, layers = model.device, layers_to_time(sizes, model.device)
    many = max(2 * _FEW_ROWS, min(_MANY_ROWS[device.type], most_rows))
    one_layer = replace(model.geometry, layers=1)
    pool, slots = one_layer.pool(many, device).layer(0), torch.arange(many, device=device)
    stored = KV(*(half.zero_() for half in one_layer.stored_as(sizes.kv_dtype).empty(many, device).layer(0)))
    placement, levels = Repositioner(model, slots).to(slots)[0], levels_of(model, 0)

    def run(rows: int) -> None:
        layout = RowLayout([torch.arange(rows)], [slots])

        def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
            if layer == layers:
                return None
            pool.write(slots[:rows], fresh)
            if layer == 0:
                attention_received(queries[:1], model.traits[0].expand(fresh).keys, model.scale)
            return attention(model, layer, queries, pool, layout)

        model.run(slots[:rows] % 2, layout.positions, attend)

    works = (lambda: run(_FEW_ROWS), lambda: run(many), lambda: place(stored, pool, placement, None, levels))
    seconds = torch.tensor([_best_seconds(work, device) for work in works], dtype=torch.float64)
    few_s, many_s, place_s = model.mean_over_ranks(seconds).tolist()
    few_flops, many_flops = (layers * sizes.layer_flops(rows, rows / 2) for rows in (_FEW_ROWS, many))
    rate = (many_flops - few_flops) / max(many_s - few_s, many_s / 10)
    return Compute(rate, max(0.0, few_s - few_flops / rate) / layers, place_s / many)


def measure_copy(device: torch.device) -> float:
    """Bytes a second from CPU memory to where the model needs them."""
    source = torch.from_numpy(host_bytes(_COPY_BYTES, device)).fill_(1)
    target = torch.empty_like(source, device=device)
    return _COPY_BYTES / _best_seconds(lambda: target.copy_(source), device)
