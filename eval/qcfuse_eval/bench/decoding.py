"""The decode rate against that of stock Transformers, and what a KV budget saves and costs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import mean, median
from typing import Annotated, Any

from typer import Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_METHOD, DEFAULT_TENANT
from qcfuse.example import Example
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse.utils.terminal import track
from qcfuse_eval.bench.baselines import StockTransformers
from qcfuse_eval.bench.harness import Report, Target, model_report
from qcfuse_eval.data.datasets import load_or_sample
from qcfuse_eval.machine import live_memory
from qcfuse_eval.quality.scores import grade
from qcfuse_eval.tables import table


def _answer(runtime: Runtime, example: Example, **fields: Any) -> dict[str, Any]:
    """Answer once, noting the memory that a KV budget frees between the first token and the second."""
    stream = runtime.generate(Query.of(example.question, passages=example.passages, **fields))
    memory: list[int] = []
    while stream.advance():
        if "kv_budget" in fields and len(memory) < min(2, len(stream.generated)):
            memory.append(live_memory(runtime.device))
    answer = stream.finish()
    saved = [before - after for before, after in pairwise(memory)]
    return {"answer": answer, "rate": answer.stats.decode_tokens_per_s, "saved": saved}


def measure(
    target: Target,
    data: options.Data = None,
    limit: options.Limit = 10,
    kv_budgets: Annotated[str, Option(help="Shares of the prompt's KV to keep, or nothing.")] = "0.5,0.2",
    max_tokens: Annotated[int, Option(min=2, help="The longest answer.")] = 32,
    stock: Annotated[bool, Option(help="Time stock Transformers too.")] = True,
    method: options.Method = DEFAULT_METHOD,
    store: options.KeptStore = None,
) -> Report:
    """Stock Transformers decodes the same number of tokens after the same prompt."""
    shares = options.parse_ratios(kv_budgets, "KV budget") if kv_budgets else []
    examples, fields = load_or_sample(data)[:limit], {"method": method, "max_tokens": max_tokens}
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    with target.runtime(store) as runtime:
        baseline = StockTransformers(runtime.spec.folder, runtime.device, runtime.dtype) if stock else None
        for example in track(examples, "Decoding", enabled=True):
            if method != "full":
                runtime.precompute(example.passages, lambda passage: passage, method, DEFAULT_TENANT)
            by_budget = {"no budget": _answer(runtime, example, **fields)}
            unbudgeted = by_budget["no budget"]["answer"]
            for share in shares:
                budget = max(2, round(share * unbudgeted.stats.prompt_tokens))
                by_budget[f"budget {share:g}"] = _answer(runtime, example, kv_budget=budget, **fields)
            for name, run in by_budget.items():
                scores = grade(run["answer"].text, example) if example.answers else {}
                runs[name].append({**run, **scores, "same": run["answer"].text == unbudgeted.text})
            if baseline and len(unbudgeted.token_ids) > 1:
                runs["stock"].append(
                    {"rate": baseline.decode_rate(unbudgeted.prompt_token_ids, len(unbudgeted.token_ids) - 1)}
                )
    cases = {name: _summary(case_runs) for name, case_runs in runs.items()}
    figures = ("tokens_per_s", "mb_saved", "same", "f1", "rouge_l")
    columns = {"": "{}"} | dict.fromkeys(("tokens/s", "MB saved", "same, %", "F1", "ROUGE-L"), "{:.1f}")
    rows = table(columns, [(name, *map(case.get, figures)) for name, case in cases.items()])
    result = {"method": method, "questions": len(examples), "cases": cases}
    return model_report(runtime, f"{method}, {len(examples)} questions", result, rows)


def _summary(runs: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Average the runs. An answer of one token has neither a decode rate nor a memory saving."""
    columns: dict[str, tuple[Any, list[float]]] = {
        "tokens_per_s": (median, [run["rate"] for run in runs if run["rate"]]),
        "mb_saved": (median, [saved / 1e6 for run in runs for saved in run.get("saved", ())]),
    }
    for name in ("same", "f1", "rouge_l"):
        columns[name] = (mean, [100 * run[name] for run in runs if name in run])
    return {name: float(average(values)) for name, (average, values) in columns.items() if values}
