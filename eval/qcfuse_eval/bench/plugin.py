"""SGLang's own server with the plugin on and off: its first token, its throughput and its outputs."""

import random
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import httpx
import torch

from qcfuse import QCFuse
from qcfuse.config import Settings
from qcfuse.engines.sglang.launch import Launched
from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.passages import render
from qcfuse.types import Source
from qcfuse_eval.bench import scratch_folder
from qcfuse_eval.bench.indexing import corpus_words, prose
from qcfuse_eval.data.layouts import Example
from qcfuse_eval.machine import hardware
from qcfuse_eval.report import table

_SIDES = {"off": {"SGLANG_PLUGINS": "qcfuse-cpu"}, "on": {"QCFUSE_FIND": "1"}}
_NEW_CHARACTERS, _PASSAGE_CHARACTERS = 1200, 600
_PRODUCTS = 50
_FIGURES = {
    "ttft_ms": "median TTFT, cached passages, ms",
    "cached_requests_per_s": "requests a second, cached passages",
    "new_requests_per_s": "requests a second, nothing to find",
    "new_requests_per_1000_products": "the same, in the time of 1,000 matrix products",
}


@dataclass(frozen=True)
class Setup:
    model: str
    device: str
    dtype: str
    clients: int
    requests: int
    """Those with nothing to find."""
    max_tokens: int
    arguments: Sequence[str] = ()


def unique_prose(prompts: PromptBuilder, seed: int, tokens: int) -> Example:
    """The generated tasks will not do: their passages share sentences, and so seem edits of each other."""
    words, draw, passages = corpus_words(), random.Random(f"passages {seed}"), []
    while tokens > 0:
        passages.append(Source(text := prose(words, draw, _PASSAGE_CHARACTERS)))
        tokens -= len(prompts.text_tokens(text))
    return Example("What is this about?", passages)


def _prompt(example: Example, order: int) -> str:
    return "".join(map(render, example.passages[::order])) + example.question


@contextmanager
def _server(setup: Setup, side: str, store: Path, examples: Sequence[Example]) -> Iterator[str]:
    spec, device = ModelSpec.find(setup.model), choose_device(setup.device)
    dtype = choose_dtype(setup.dtype, device, spec)
    with ExitStack() as stack:
        launched = Launched(spec, store, Settings(), device, dtype, setup.arguments, _SIDES[side])
        stack.callback(launched.stop)
        if side == "on":
            with QCFuse(setup.model, store, engine="sglang", sglang_url=launched.url, device="cpu") as rag:
                rag.precompute([passage for example in examples for passage in example.passages])
        yield launched.url


def _product_s() -> float:
    """How fast the processor is just now. On a shared machine that drifts by more than the plugin costs."""
    matrix, started = torch.ones(1024, 1024), time.perf_counter()
    for _ in range(_PRODUCTS):
        matrix @ matrix
    return (time.perf_counter() - started) / _PRODUCTS


def _run(url: str, setup: Setup, examples: Sequence[Example], seed: int) -> dict[str, Any]:
    def ask(text: str, tokens: int = setup.max_tokens) -> dict[str, Any]:
        sampling, started = (
            {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True},
            time.perf_counter(),
        )
        reply = http.post("/generate", json={"text": text, "sampling_params": sampling}).raise_for_status()
        return {**reply.json(), "ms": 1000 * (time.perf_counter() - started)}

    def under_load(texts: Sequence[str]) -> tuple[float, list[dict[str, Any]]]:
        started = time.perf_counter()
        replies = list(clients.map(ask, texts))
        return len(texts) / (time.perf_counter() - started), replies

    words, draw = corpus_words(), random.Random(seed)
    new = [prose(words, draw, _NEW_CHARACTERS) for _ in range(setup.clients + setup.requests)]
    with (
        closing(httpx.Client(base_url=url, trust_env=False, timeout=3600)) as http,
        ThreadPoolExecutor(setup.clients) as clients,
    ):
        under_load(new[: setup.clients])
        products_s, waves_s, replies = [_product_s()], [], []
        for start in range(setup.clients, len(new), setup.clients):
            rate, wave = under_load(new[start : start + setup.clients])
            products_s.append(_product_s())
            waves_s.append(len(wave) / rate)
            replies += wave
        ask(_prompt(examples[0], 1), 1)
        first = [ask(_prompt(example, 1), 1) for example in examples[1:]]
        cached_rate, _ = under_load([_prompt(example, -1) for example in examples[1:]])
    metas = [reply["meta_info"] for reply in first]
    return {
        "ttft_ms": median(reply["ms"] for reply in first),
        "cached_requests_per_s": cached_rate,
        "new_requests_per_s": len(replies) / sum(waves_s),
        "new_requests_per_1000_products": 1000 * fmean(products_s) * len(replies) / sum(waves_s),
        "cached_share": sum(m["cached_tokens"] for m in metas) / sum(m["prompt_tokens"] for m in metas),
        "outputs": [reply["output_ids"] for reply in replies],
    }


def measure_plugin(setup: Setup, examples: Sequence[Example], rounds: int) -> dict[str, Any]:
    """One SGLang runs at a time: off, on, on, off, and so on. The first example only warms it up."""
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in _SIDES}
    with scratch_folder() as scratch:
        for number in range(rounds):
            for side in list(_SIDES)[:: -1 if number % 2 else 1]:
                with _server(setup, side, Path(scratch, "store").resolve(), examples) as url:
                    runs[side].append(_run(url, setup, examples, seed=number))
    off, on = ([output for run in runs[side] for output in run.pop("outputs")] for side in _SIDES)
    return {
        "model": setup.model,
        "hardware": hardware(choose_device(setup.device)),
        "clients": setup.clients,
        **{side: {name: fmean(run[name] for run in own) for name in own[0]} for side, own in runs.items()},
        "runs": runs,
        "outputs": len(off),
        "same_outputs": sum(ours == theirs for ours, theirs in zip(on, off, strict=True)),
    }


def describe(result: dict[str, Any]) -> str:
    off, on = result["off"], result["on"]
    rows = [(label, off[name], on[name], on[name] / off[name]) for name, label in _FIGURES.items()]
    return (
        f"{result['model']} on {result['hardware']}, with {result['clients']} clients\n\n"
        f"{table({'': '{}', 'plugin off': '{:.2f}', 'plugin on': '{:.2f}', 'on ÷ off': '{:.3f}'}, rows)}\n\n"
        f"With the plugin, {on['cached_share']:.0%} of the tokens of the timed prompts were not computed. "
        f"With nothing to find, {result['same_outputs']} of {result['outputs']} outputs were the same."
    )
