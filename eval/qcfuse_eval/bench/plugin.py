"""SGLang's own server with the plugin on and off: its first token, its throughput and its outputs."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import eq
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any

import httpx
from typer import Option

from qcfuse import cli_options as options
from qcfuse.errors import RequestError
from qcfuse.example import Example
from qcfuse.models.spec import ModelSpec, choose_device
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.messages import render_passage
from qcfuse_eval.bench.harness import Report, Target
from qcfuse_eval.bench.inputs import corpus_words, examples_of_length, random_prose
from qcfuse_eval.bench.servers import (
    PLUGIN_OFF,
    PLUGIN_ON,
    SGLangArguments,
    alternating_order,
    generate,
    matmul_seconds,
    sglang_server,
)
from qcfuse_eval.data.datasets import load_or_sample
from qcfuse_eval.machine import hardware
from qcfuse_eval.tables import table

_SIDES = {"off": PLUGIN_OFF, "on": PLUGIN_ON}
_NEW_CHARACTERS = 1200
_FIGURES = {
    "ttft_ms": "median TTFT, cached passages, ms",
    "cached_requests_per_s": "requests a second, cached passages",
    "new_requests_per_s": "requests a second, nothing to find",
    "new_requests_per_1000_products": "the same, in the time of 1,000 matrix products",
}


def _prompt(example: Example, order: int) -> str:
    return "".join(map(render_passage, example.passages[::order])) + example.question


def _run(
    http: httpx.Client, examples: Sequence[Example], clients: int, requests: int, max_tokens: int, seed: int
) -> dict[str, Any]:
    def ask(text: str, tokens: int = max_tokens) -> dict[str, Any]:
        return generate(http, tokens, text=text)

    def under_load(texts: Sequence[str]) -> tuple[float, list[dict[str, Any]]]:
        started = time.perf_counter()
        replies = list(pool.map(ask, texts))
        return len(texts) / (time.perf_counter() - started), replies

    words, draw = corpus_words(), random.Random(seed)
    new = [random_prose(words, draw, _NEW_CHARACTERS) for _ in range(clients + requests)]
    with ThreadPoolExecutor(clients) as pool:
        under_load(new[:clients])
        products_s, waves_s, replies = [matmul_seconds()], [], []
        for start in range(clients, len(new), clients):
            rate, wave = under_load(new[start : start + clients])
            products_s.append(matmul_seconds())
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


def measure(
    target: Target,
    scratch: Path,
    sglang_args: SGLangArguments = None,
    data: options.Data = None,
    limit: options.Limit = 8,
    context_tokens: Annotated[int | None, Option(min=1, help="Make prompts of this length.")] = None,
    clients: Annotated[int, Option(min=1, help="Requests at once, for the throughput.")] = 8,
    requests: Annotated[int, Option(min=1, help="Requests with nothing to find, in each run.")] = 32,
    rounds: Annotated[int, Option(min=1, help="Starts of SGLang for each side.")] = 2,
    max_tokens: options.MaxTokens = 16,
) -> Report:
    """The first example only warms SGLang up."""
    prompts = PromptBuilder(ModelSpec.find(target.model))
    if context_tokens:
        examples = examples_of_length(prompts, data, limit + 1, context_tokens)
    else:
        examples = load_or_sample(data)[: limit + 1]
    if len(examples) < 2:
        raise RequestError("It needs two questions or more, since the first only warms SGLang up.")
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in _SIDES}
    passages = [passage for example in examples for passage in example.passages]
    for number, side in alternating_order(list(_SIDES), rounds):
        with sglang_server(target, scratch / "store", _SIDES[side], sglang_args, passages) as http:
            runs[side].append(_run(http, examples, clients, requests, max_tokens, seed=number))
    outputs = [[output for run in side_runs for output in run.pop("outputs")] for side_runs in runs.values()]
    same, machine = sum(map(eq, *outputs)), hardware(choose_device(target.device))
    off, on = ({name: fmean(run[name] for run in group) for name in group[0]} for group in runs.values())
    rows = [(label, off[name], on[name], on[name] / off[name]) for name, label in _FIGURES.items()]
    result = {"model": target.model, "hardware": machine, "clients": clients, "off": off, "on": on}
    return Report(
        result | {"runs": runs, "outputs": len(outputs[0]), "same_outputs": same},
        f"{target.model} on {machine}, with {clients} clients\n\n"
        f"{table({'': '{}', 'plugin off': '{:.2f}', 'plugin on': '{:.2f}', 'on ÷ off': '{:.3f}'}, rows)}\n\n"
        f"With the plugin, {on['cached_share']:.0%} of the tokens of the timed prompts were not computed. "
        f"With nothing to find, {same} of {len(outputs[0])} outputs were the same.",
    )
