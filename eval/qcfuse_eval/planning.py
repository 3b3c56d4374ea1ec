"""`qcfuse plan`: the bytes that a deployment will need, and the time to first token that it will give.

The rates come from a GPU's published figures, or are measured on this machine without weights or a store.
"""

import copy
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import torch
from rich.filesize import decimal
from transformers import AutoModelForCausalLM

from qcfuse.cache.costs import GPU_HOST_OVERHEAD, ComputeRates, CostModel, ModelSizes, PrefillSize
from qcfuse.cache.planner import layers_to_time, measure_compute
from qcfuse.cache.transfer import READER_THREADS
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.errors import RequestError
from qcfuse.models.spec import ModelSpec
from qcfuse.store.kv_files import DISK
from qcfuse_eval.machine import median_seconds
from qcfuse_eval.tables import table

DISK_BYTES_PER_S = 5 * 10**9
"""The assumed read rate of the NVMe drive in a GPU server."""
_FLOPS_UTILISATION = 0.5
"""The share of peak FLOPS that QCFuse's full prefill of 10,000 tokens reached on an H100."""
_BANDWIDTH_UTILISATION = 0.8
"""The share of peak bandwidth that a transfer is assumed to reach."""
_SAMPLE_BYTES = 64 << 20


class GPUSpec(NamedTuple):
    """A GPU's published figures, for forecasting on one that is not at hand."""

    tflops: float
    """For dense 16-bit matrix products."""
    memory_bytes_per_s: float
    pcie_bytes_per_s: float
    """In one direction."""
    batch_rows: int = 8192
    """The most tokens that SGLang prefills in one batch on this GPU, by default."""

    def compute(self, sizes: ModelSizes) -> ComputeRates:
        kv_spec, bandwidth = sizes.kv_spec, _BANDWIDTH_UTILISATION * self.memory_bytes_per_s
        placed_bytes = (sizes.stored_token_bytes + kv_spec.token_bytes) / kv_spec.layers
        weight_bytes = sizes.layer_weights * kv_spec.dtype.itemsize
        return ComputeRates(
            _FLOPS_UTILISATION * self.tflops * 1e12, weight_bytes / bandwidth, placed_bytes / bandwidth
        )

    @property
    def copy_bytes_per_s(self) -> float:
        return _BANDWIDTH_UTILISATION * self.pcie_bytes_per_s


GPUS = {
    "h100": GPUSpec(989, 3.35e12, 64e9),  # SXM
    "h200": GPUSpec(989, 4.8e12, 64e9),  # SXM
    "a100": GPUSpec(312, 2.039e12, 32e9),  # SXM, 80 GB
    "l40s": GPUSpec(362, 0.864e12, 32e9, 4096),
}


def gpu_spec_named(name: str) -> GPUSpec:
    if name.lower() not in GPUS:
        raise RequestError(f"There is no GPU {name!r:.80}. Choose {', '.join(GPUS)}.")
    return GPUS[name.lower()]


def measure_random_layers(spec: ModelSpec, sizes: ModelSizes, device: torch.device) -> ComputeRates:
    """Measure the compute rates as the planner does, on a few of the model's layers with random weights."""
    small, layers = copy.deepcopy(spec.config), layers_to_time(sizes, device)
    small.num_hidden_layers, small.vocab_size, small.pad_token_id = layers, 8, None
    if getattr(small, "layer_types", None):
        small.layer_types = small.layer_types[:layers]
    with device:
        module = AutoModelForCausalLM.from_config(small, dtype=sizes.kv_spec.dtype)
    for weight in module.parameters():  # With a checkpoint's few bits, a CPU may multiply more quickly.
        weight.data.copy_(weight.data.to(spec.config.dtype or weight.dtype))
    model = TransformersModel.load(replace(spec, config=small), device, sizes.kv_spec.dtype, module)
    return measure_compute(model, sizes, spec.context_window)


def measure_disk(folder: Path, read_bytes: int) -> float:
    """Measure the bytes a second that a request would read from `folder`, bypassing the page cache."""
    if not hasattr(os, "posix_fadvise"):
        raise RequestError("This system cannot drop a file from its page cache. Give --read-rate.")
    try:
        with (
            TemporaryFile(dir=folder, buffering=0) as file,
            ThreadPoolExecutor(READER_THREADS[DISK]) as threads,
        ):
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


@dataclass(frozen=True)
class Workload:
    """The requests and the corpus that a deployment is planned for."""

    context_tokens: int
    question_tokens: int
    chunk_tokens: int
    corpus_tokens: int | None
    memory: int | None
    critical_layer: int
    probe_depth: int


def plan_bytes(sizes: ModelSizes, work: Workload) -> dict[str, int]:
    kv_spec, chunk = sizes.kv_spec, sizes.chunk(work.chunk_tokens)
    planned = {
        "kv_bytes_per_token": sizes.stored_token_bytes,
        "kv_bytes": _context_bytes(sizes, work),
        "weight_bytes": sizes.weights * kv_spec.dtype.itemsize,
        # A running request's KV is in the compute dtype, however it is stored.
        "request_bytes": kv_spec.token_bytes * (work.context_tokens + work.question_tokens)
        + kv_spec.summary_bytes,
    }
    chunks = (work.corpus_tokens or work.context_tokens) / work.chunk_tokens
    anchor_bytes = sizes.stored_token_bytes * work.probe_depth / kv_spec.layers + 8
    planned["store_bytes"] = round(chunks * chunk.max_file_bytes)
    planned["anchor_bytes"] = round(chunks * chunk.anchors * anchor_bytes)
    if work.memory is not None:
        planned["requests_that_fit"] = (
            max(0, work.memory - planned["weight_bytes"]) // planned["request_bytes"]
        )
    return planned


def _context_bytes(sizes: ModelSizes, work: Workload) -> int:
    """The stored size of a context's KV, including each chunk's state summary if the model is a hybrid."""
    summaries = sizes.chunk(1).kv_spec.summary_bytes * work.context_tokens // work.chunk_tokens
    return sizes.stored_token_bytes * work.context_tokens + summaries


def plan_times(
    sizes: ModelSizes,
    work: Workload,
    ratios: Sequence[float],
    compute: ComputeRates,
    read_rates: Mapping[str, float | None],
) -> dict[str, Any]:
    """Forecast TTFT for each ratio and tier. A tier whose rate is None needs no read."""
    costs, context, question = (
        CostModel(sizes, compute, GPU_HOST_OVERHEAD),
        work.context_tokens,
        work.question_tokens,
    )
    whole = PrefillSize(0, context + question, question, context, 1.0, work.probe_depth)
    full_s, fused = costs.full(whole), []
    for ratio in ratios:
        probe_s, recompute_s = (cost(whole._replace(ratio=ratio)) for cost in (costs.probe, costs.recompute))
        for tier, rate in read_rates.items():
            read_s = _context_bytes(sizes, work) / rate if rate else 0.0
            total_s = whole.end * GPU_HOST_OVERHEAD.token_s + costs.fused(probe_s, recompute_s, read_s)
            fused.append(
                {
                    "ratio": ratio,
                    "tier": tier,
                    "ttft_ms": 1000 * total_s,
                    "speedup": full_s / total_s,
                    "bound_by": "compute" if recompute_s >= read_s else "reads",
                    "pays": total_s < full_s,
                }
            )
    return {"full_ms": 1000 * full_s, "host_ms": 1000 * costs.host_time(whole), "fused": fused}


def describe(plan: Mapping[str, Any]) -> str:
    scope = f"a corpus of {plan['corpus_tokens'] or plan['context_tokens']:,} tokens"
    sizes = {
        "KV for a token": plan["kv_bytes_per_token"],
        f"KV for a context of {plan['context_tokens']:,} tokens": plan["kv_bytes"],
        f"Disk for {scope}": plan["store_bytes"],
        f"Anchor memory for {scope}": plan["anchor_bytes"],
        "Weights": plan["weight_bytes"],
        "KV of a running request, before its answer": plan["request_bytes"],
    }
    needs = table({"what": "{}", "size": "{:s}"}, [(name, decimal(size)) for name, size in sizes.items()])
    lines = [f"{plan['model']} in {plan['dtype']}, with {plan['kv_dtype']} KV", "", needs]
    if "requests_that_fit" in plan:
        lines.append(
            f"{plan['requests_that_fit']:,} requests fit in {decimal(plan['memory'])} beside the weights."
        )
    reads = ", ".join(f"{tier} {decimal(int(rate))}/s" for tier, rate in plan["read_rates"].items() if rate)
    columns = {"ratio": "{:g}", "tier": "{}", "TTFT ms": "{:,.0f}", "speed-up": "{:.2f}x", "bound by": "{}"}
    rows = []
    for row in plan["fused"]:
        bound = row["bound_by"] + ("" if row["pays"] else ", and does not pay")
        rows.append((row["ratio"], row["tier"], row["ttft_ms"], row["speedup"], bound))
    if plan["gpu"]:
        lines += ["", f"The times are a forecast for one {plan['gpu'].upper()}."]
    lines += [
        "",
        f"Rates: {plan['flops_per_s'] / 1e12:.3g} TFLOPS, {reads} (measured: {plan['measured'] or 'none'}).",
        f"The host's share of a fused request is {plan['host_ms']:,.0f} ms, which partly overlaps a GPU's.",
        f"A full prefill takes {plan['full_ms']:,.0f} ms, and fusion:",
        "",
        table(columns, rows),
    ]
    return "\n".join(lines)
