"""The peak memory of one request, on each side, in a process of its own."""

from collections.abc import Sequence
from pathlib import Path

import torch

from qcfuse import QCFuse
from qcfuse.example import Example
from qcfuse_eval.bench.harness import in_own_process
from qcfuse_eval.bench.stock import Stock
from qcfuse_eval.machine import memory_in_use, reset_peak_memory


def _fused(
    store: Path, device: torch.device, example: Example, method: str, ratio: float | None
) -> tuple[int, list[int]]:
    with QCFuse(store=store, device=str(device)) as rag:
        reset_peak_memory(device)
        answer = rag.ask(
            example.question, passages=example.passages, method=method, ratio=ratio, max_tokens=1
        )
        return memory_in_use(device, peak=True), answer.prompt_token_ids


def _stock(folder: Path, device: torch.device, dtype: torch.dtype, prompt: Sequence[int]) -> int:
    stock = Stock(folder, device, dtype)
    reset_peak_memory(device)  # Loading may hold the weights twice.
    stock.ttft_ms(prompt)
    return memory_in_use(device, peak=True)


def measure_peaks(
    store: Path,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    example: Example,
    method: str,
    ratio: float | None,
) -> dict[str, int]:
    """`store` has the example's KV, and remembers the model that is in `folder`."""
    fused, prompt = in_own_process(_fused, store, device, example, method, ratio)
    return {"fused": fused, "stock": in_own_process(_stock, folder, device, dtype, prompt)}
