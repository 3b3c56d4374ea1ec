"""Decoding: its rate against stock Transformers', and what a KV budget saves and costs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import mean, median
from typing import Any

from qcfuse.config import DEFAULT_TENANT
from qcfuse.progress import track
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse_eval.bench.stock import Stock
from qcfuse_eval.data.layouts import Example
from qcfuse_eval.machine import hardware, live_memory
from qcfuse_eval.quality.scores import grade
from qcfuse_eval.report import table


def _answer(runtime: Runtime, example: Example, **options: Any) -> dict[str, Any]:
    """A budget frees its memory between the first token and the second."""
    stream = runtime.generate(Query.of(example.question, passages=example.passages, **options))
    held: list[int] = []
    while stream.advance():
        if "kv_budget" in options and len(held) < min(2, len(stream.taken)):
            held.append(live_memory(runtime.device))
    answer = stream.finish()
    saved = [before - after for before, after in pairwise(held)]
    return {"answer": answer, "rate": answer.stats.decode_tokens_per_s, "saved": saved}


def measure_decoding(
    runtime: Runtime,
    examples: Sequence[Example],
    method: str,
    shares: Sequence[float],
    max_tokens: int,
    stock: bool,
) -> dict[str, Any]:
    """A share is of the prompt's tokens. Stock decodes as many tokens, after as long a prompt."""
    options = {"method": method, "max_tokens": max_tokens}
    baseline = Stock(runtime.spec.folder, runtime.device, runtime.dtype) if stock else None
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for example in track(examples, "Decoding", enabled=True):
        if method != "full":
            runtime.precompute(example.passages, lambda passage: passage, method, DEFAULT_TENANT)
        own = {"no budget": _answer(runtime, example, **options)}
        whole = own["no budget"]["answer"]
        for share in shares:
            budget = max(2, round(share * whole.stats.prompt_tokens))
            own[f"budget {share:g}"] = _answer(runtime, example, kv_budget=budget, **options)
        for name, run in own.items():
            text = run["answer"].text
            scores = grade(text, example) if example.answers else {}
            runs[name].append({**run, **scores, "same": text == whole.text})
        if baseline and len(whole.token_ids) > 1:
            rate = baseline.decode_rate(whole.prompt_token_ids, len(whole.token_ids) - 1)
            runs["stock"].append({"rate": rate})
    return {
        "model": runtime.spec.name,
        "hardware": hardware(runtime.device),
        "method": method,
        "questions": len(examples),
        "cases": {name: _summary(own) for name, own in runs.items()},
    }


def _summary(runs: Sequence[dict[str, Any]]) -> dict[str, float]:
    """An answer of one token has no rate and no memory."""
    columns: dict[str, tuple[Any, list[float]]] = {
        "tokens_per_s": (median, [run["rate"] for run in runs if run["rate"]]),
        "mb_saved": (median, [saved / 1e6 for run in runs for saved in run.get("saved", ())]),
    }
    for name in ("same", "f1", "rouge_l"):
        columns[name] = (mean, [100 * run[name] for run in runs if name in run])
    return {name: float(average(values)) for name, (average, values) in columns.items() if values}


def describe(result: dict[str, Any]) -> str:
    title = f"{result['model']} on {result['hardware']}; {result['method']}, {result['questions']} questions"
    figures = ("tokens_per_s", "mb_saved", "same", "f1", "rouge_l")
    columns = {"": "{}"} | dict.fromkeys(("tokens/s", "MB saved", "same, %", "F1", "ROUGE-L"), "{:.1f}")
    rows = [(name, *map(case.get, figures)) for name, case in result["cases"].items()]
    return f"{title}\n\n{table(columns, rows)}"
