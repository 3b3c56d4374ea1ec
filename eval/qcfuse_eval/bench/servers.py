"""Servers that benchmarks run as child processes: QCFuse's service, and SGLang with or without the plugin."""

import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import httpx
import torch
from typer import Argument

from qcfuse import QCFuse
from qcfuse.config import Settings
from qcfuse.engines.sglang.launch import free_port, launch
from qcfuse.errors import EngineError
from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype
from qcfuse.types import Passage
from qcfuse_eval.bench.harness import Target

PLUGIN_OFF, PLUGIN_ON = {"SGLANG_PLUGINS": "qcfuse-cpu"}, {"QCFUSE_FIND": "1"}
SGLangArguments = Annotated[list[str] | None, Argument(metavar="[-- SGLANG ARGS]")]
_TIMED_MATMULS = 50


@contextmanager
def local_service(arguments: Sequence[object], name: str = "serve") -> Iterator[str]:
    """Run `qcfuse serve` (or the command `name`), yield its URL once it is ready, and stop it afterwards."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "qcfuse", name, "--port", str(port), *map(str, arguments)]
    with subprocess.Popen(command) as process:
        try:
            while not _is_up(url):
                if process.poll() is not None:
                    raise EngineError("The service did not start. Its own message is above.")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _is_up(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False


@contextmanager
def sglang_server(
    target: Target,
    store: Path,
    variables: Mapping[str, str],
    arguments: Sequence[str] | None,
    passages: Sequence[Passage] = (),
) -> Iterator[httpx.Client]:
    """Run SGLang's server and yield a client of it. With the plugin on, `passages` are precomputed first."""
    spec, device = ModelSpec.find(target.model), choose_device(target.device)
    dtype, store = choose_dtype(target.dtype, device, spec), store.resolve()
    launched = launch(spec, store, Settings(), device, dtype, arguments or (), variables)
    try:
        if passages and PLUGIN_ON.items() <= variables.items():
            with QCFuse(target.model, store, engine="sglang", sglang_url=launched.url, device="cpu") as rag:
                rag.precompute(passages)
        with httpx.Client(base_url=launched.url, trust_env=False, timeout=3600) as http:
            yield http
    finally:
        launched.stop()


def generate(http: httpx.Client, max_tokens: int, **prompt: Any) -> dict[str, Any]:
    """SGLang's greedy reply to a `text` or to `input_ids`, with the time that it took as `ms`."""
    sampling = {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": True}
    started = time.perf_counter()
    reply = http.post("/generate", json={**prompt, "sampling_params": sampling}).raise_for_status()
    return {**reply.json(), "ms": 1000 * (time.perf_counter() - started)}


def matmul_seconds() -> float:
    """Time one matrix product. A shared machine's speed drifts by more than the plugin costs."""
    matrix, started = torch.ones(1024, 1024), time.perf_counter()
    for _ in range(_TIMED_MATMULS):
        matrix @ matrix
    return (time.perf_counter() - started) / _TIMED_MATMULS


def alternating_order(sides: Sequence[str], rounds: int) -> Iterator[tuple[int, str]]:
    """Yield (round, side) in the order A, B, B, A and so on, since only one SGLang runs at a time."""
    return ((number, side) for number in range(rounds) for side in sides[:: -1 if number % 2 else 1])
