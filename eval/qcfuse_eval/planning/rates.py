"""How fast this machine computes a model's layers and moves its KV. No weights are fetched."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModel

from qcfuse.errors import RequestError
from qcfuse.fusion.rotary import Repositioner
from qcfuse.fusion.seam import KV
from qcfuse_eval.machine import median_seconds
from qcfuse_eval.planning.sizes import Sizes
from qcfuse_kernels import place

_WEIGHT_BYTES = 2 * 10**8
"""At least this many are timed, so that they do not fit in the processor's cache."""
_SAMPLE_BYTES = 64 << 20
_FEW_ROWS = 32
_MANY_ROWS = {"cpu": 1024, "cuda": 4096}


@dataclass(frozen=True)
class Compute:
    flops_per_s: float
    layer_s: float = 0.0
    """What a layer costs however few its rows: streaming its weights, and launching its operations."""
    load_s: float = 0.0
    """Converting, rotating and placing one token's stored KV, at one layer."""


@torch.inference_mode()
def measure_compute(config: Any, sizes: Sizes, device: torch.device) -> Compute:
    """From a few of the model's layers with random weights, on few rows and on many."""
    geometry, small = sizes.geometry, copy.deepcopy(config)
    layers = min(geometry.layers, -(-_WEIGHT_BYTES // (sizes.layer_weights * geometry.dtype.itemsize)))
    small.num_hidden_layers, small.vocab_size, small.pad_token_id = layers, 8, None
    if getattr(small, "layer_types", None):
        small.layer_types = small.layer_types[:layers]
    with device:
        model = AutoModel.from_config(small, dtype=geometry.dtype).eval()
    many = _MANY_ROWS[device.type]
    tokens = torch.zeros(1, many, dtype=torch.int64, device=device)

    stored = geometry.stored_as(sizes.kv_dtype).empty(many, device).layer(0)
    pool, slots = geometry.pool(many, device).layer(0), torch.arange(many, device=device)
    seam: Any = SimpleNamespace(
        device=device, geometry=geometry, frequencies=model.rotary_emb.inv_freq.float()
    )
    placement, zeros = Repositioner(seam, slots).to(slots), KV(*(half.zero_() for half in stored))
    few_s, many_s, load_s = median_seconds(
        [
            lambda: model(tokens[:, :_FEW_ROWS], use_cache=False),
            lambda: model(tokens, use_cache=False),
            lambda: place(zeros, pool, placement),
        ],
        device,
    )
    few_flops, many_flops = (layers * sizes.layer_flops(rows, rows / 2) for rows in (_FEW_ROWS, many))
    rate = (many_flops - few_flops) / max(many_s - few_s, many_s / 10)
    return Compute(rate, max(0.0, few_s - few_flops / rate) / layers, load_s / many)


def measure_copy(device: torch.device) -> float:
    """Bytes a second from CPU memory to where the model needs them."""
    source = torch.ones(_SAMPLE_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    target = torch.empty_like(source, device=device)
    return _SAMPLE_BYTES / median_seconds([lambda: target.copy_(source)], device)[0]


def measure_disk(folder: Path, read_bytes: int) -> float:
    """Bytes a second from a file in `folder` that is not in the page cache, `read_bytes` at a time."""
    if not hasattr(os, "posix_fadvise"):
        raise RequestError("This system cannot drop a file from its page cache. Give --read-rate.")
    try:
        with TemporaryFile(dir=folder, buffering=0) as file:
            file.write(os.urandom(_SAMPLE_BYTES))
            os.fsync(file.fileno())
            buffer = bytearray(read_bytes)

            def read() -> None:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                for offset in range(0, _SAMPLE_BYTES, read_bytes):
                    os.preadv(file.fileno(), [buffer], offset)

            return _SAMPLE_BYTES / median_seconds([read], torch.device("cpu"))[0]
    except OSError as error:
        raise RequestError(
            f"Cannot time the disk in {folder}: {error.strerror}. Give --read-rate."
        ) from error
