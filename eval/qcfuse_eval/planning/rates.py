"""Measuring this machine for `qcfuse plan`, with no weights and no store."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

import torch
from transformers import AutoModelForCausalLM

from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.errors import RequestError
from qcfuse.kv.backend import DISK
from qcfuse.kv.planning.costs import Compute
from qcfuse.kv.planning.rates import layers_to_time, measure_compute
from qcfuse.kv.planning.sizes import Sizes
from qcfuse.kv.readers import THREADS
from qcfuse.models.spec import ModelSpec
from qcfuse_eval.machine import median_seconds

_SAMPLE_BYTES = 64 << 20


def measure_random_layers(spec: ModelSpec, sizes: Sizes, device: torch.device) -> Compute:
    """As the planner does, on a few of the model's layers with random weights."""
    small, layers = copy.deepcopy(spec.config), layers_to_time(sizes, device)
    small.num_hidden_layers, small.vocab_size, small.pad_token_id = layers, 8, None
    if getattr(small, "layer_types", None):
        small.layer_types = small.layer_types[:layers]
    with device:
        module = AutoModelForCausalLM.from_config(small, dtype=sizes.geometry.dtype)
    for weight in module.parameters():  # With a checkpoint's few bits, a CPU may multiply more quickly.
        weight.data.copy_(weight.data.to(spec.config.dtype or weight.dtype))
    model = TransformersModel.load(replace(spec, config=small), device, sizes.geometry.dtype, module)
    return measure_compute(model, sizes, spec.context_window)


def measure_disk(folder: Path, read_bytes: int) -> float:
    """Bytes a second from a file in `folder` that is not in the page cache, as a request would read it."""
    if not hasattr(os, "posix_fadvise"):
        raise RequestError("This system cannot drop a file from its page cache. Give --read-rate.")
    try:
        with TemporaryFile(dir=folder, buffering=0) as file, ThreadPoolExecutor(THREADS[DISK]) as threads:
            file.write(os.urandom(_SAMPLE_BYTES))
            os.fsync(file.fileno())
            buffer, offsets = bytearray(read_bytes), range(0, _SAMPLE_BYTES, read_bytes)

            def read() -> None:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                list(threads.map(lambda offset: os.preadv(file.fileno(), [buffer], offset), offsets))

            return _SAMPLE_BYTES / median_seconds([read], torch.device("cpu"))[0]
    except OSError as error:
        raise RequestError(
            f"Cannot time the disk in {folder}: {error.strerror}. Give --read-rate."
        ) from error
