"""`qcfuse bench ttft`: time to first token over questions, ratios and lengths. `ttft_timer` measures it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any

from typer import Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_METHOD, parse_size
from qcfuse.errors import RequestError
from qcfuse.fusion.registry import resolve_method
from qcfuse.models.spec import ModelSpec
from qcfuse.store.folder import StoreFolder
from qcfuse.utils.trace import Interval
from qcfuse_eval.bench.baselines import LlamaCpp
from qcfuse_eval.bench.harness import AnyEngine, Report
from qcfuse_eval.bench.inputs import examples_of_length
from qcfuse_eval.bench.shapes import save_random_calibration, save_random_model
from qcfuse_eval.bench.ttft_timer import Timer, TimerSetup, measure_peaks
from qcfuse_eval.data.datasets import load_or_sample
from qcfuse_eval.machine import hardware
from qcfuse_eval.plots import plot_ttft
from qcfuse_eval.tables import table
from qcfuse_kernels.quantise import dtype_name

_PEERS = {
    "own_ms": "Our own full prefill, with the same kernels,",
    "llama_cpp_ms": "llama.cpp",
}
_THREADS = ("phases", "layers", "reads")
_BALANCED = "balanced"
_TIERS = ("disk", "cpu", "device")
_TIER_BYTES = 8 * 10**9


def _describe_case(case: dict[str, Any], result: dict[str, Any]) -> list[str]:
    floors, rows = case["floors_ms"], {"probe": case["probe_rows"], "recompute": case["rows"]}
    phases = [(phase, ms, floors.get(phase), rows.get(phase)) for phase, ms in case["phases_ms"].items()]
    lines = [
        "",
        f"Median TTFT of {len(case['questions'])} questions of {case['prompt_tokens']:,.0f} tokens: "
        f"{result['baseline']} ({result['stock_dtype']}) {case['stock_ms']:,.0f} ms, "
        f"{result['method']} at ratio {case['ratio']} ({result['kv_dtype']} KV) {case['fused_ms']:,.0f} ms: "
        f"{case['speedup']:.2f}x, of {case['best_speedup']:.2f}x at the floor.",
        indent(table({"phase": "{}", "ms": "{:.1f}", "floor, ms": "{:.1f}", "rows": "{:.0f}"}, phases), "  "),
        f"  Probe and selection take {case['selection_share']:.1%}.",
    ]
    for side, name in _PEERS.items():
        if ms := case.get(side):
            lines.append(f"  {name} takes {ms:,.0f} ms: fusion is {ms / case['fused_ms']:.2f}x sooner.")
    if ms := case.get("products_ms"):
        lines.append(f"  Fusion's linear layers alone take {ms:,.0f} ms, for {case['stock_ms'] / ms:.2f}x.")
    if "bytes_read" in case:
        read, needed = case["bytes_read"] / 1e6, case["bytes_needed"] / 1e6
        lines.append(
            f"  Read {read:,.1f} MB from files. The floor, the KV that is reused, is {needed:,.1f} MB."
        )
    if "load_ms" in case:
        lines.append(
            f"  Loading alone: {case['load_ms']:,.0f} ms. Computing: {case['compute_ms']:,.0f} ms. "
            f"TTFT is {case['over_the_larger']:.2f}x the larger."
        )
    if misses := sum(question["chunk_misses"] for question in case["questions"]):
        lines.append(f"  {misses} chunks were not cached, and their encoding is in the times.")
    if strays := sum(
        n for q in case["questions"] for tier, n in q["tier_hits"].items() if tier != result["tier"]
    ):
        lines.append(f"  {strays} chunks came from another tier than {result['tier']}.")
    return lines


def describe(result: dict[str, Any]) -> str:
    where = f"{result['tier']}{', with a cold page cache' if result['cold'] else ''}"
    lines = [f"{result['model']} on {result['hardware']}. KV from: {where}."]
    for case in result["cases"]:
        lines += _describe_case(case, result)
    if rate := result["encoding_tokens_per_s"]:
        stock = result["stock_tokens_per_s"]
        lines += [
            "",
            f"KV was computed and stored at {rate:,.0f} tokens/s: {rate / stock:.2f} of the unfused rate.",
        ]
    if peaks := result.get("peak_memory_bytes"):
        fused, stock = peaks["fused"] / 1e6, peaks["stock"] / 1e6
        lines += ["", f"Peak memory: stock {stock:,.0f} MB, fused {fused:,.0f} MB: {fused / stock:.2f}x."]
    return "\n".join(lines)


def chrome_trace(spans: Sequence[Interval]) -> dict[str, Any]:
    """Convert a request's intervals to a trace for chrome://tracing or Perfetto."""
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": number, "args": {"name": name}}
        for number, name in enumerate(_THREADS)
    ]
    for name, layer, start_ms, end_ms in spans:
        thread = "phases" if layer is None else "layers" if name == "layer" else "reads"
        label = name if layer is None else f"{name} {layer}"
        times = {"ts": 1000 * start_ms, "dur": 1000 * (end_ms - start_ms)}
        events.append({"ph": "X", "name": label, "pid": 0, "tid": _THREADS.index(thread), **times})
    return {"traceEvents": events}


def _result(model: str, timer: Timer, cases: list[dict[str, Any]]) -> dict[str, Any]:
    """Gather the result. The first case's figures are repeated at the top level."""
    runtime, setup = timer.runtime, timer.setup
    questions = [q for case in cases if case["ratio"] == cases[0]["ratio"] for q in case["questions"]]
    return {
        "model": model,
        "method": setup.method,
        "tier": setup.tier,
        "cold": setup.cold,
        "hardware": hardware(runtime.device),
        "versions": {package: version(package) for package in ("torch", "transformers")},
        "baseline": "stock Transformers" if timer.stock else "SGLang's own prefill",
        "stock_dtype": str((timer.stock or runtime).dtype).removeprefix("torch."),
        "kv_dtype": dtype_name(runtime.engine.stored_kv_spec.dtype),
        "encoding_tokens_per_s": timer.encoded_tokens / timer.encoding_s if timer.encoding_s else None,
        "stock_tokens_per_s": 1000
        * sum(q["prompt_tokens"] for q in questions)
        / sum(q["stock_ms"] for q in questions),
        **cases[0],
        "cases": cases,
    }


def measure(
    target: AnyEngine,
    scratch: Path,
    data: options.Data = None,
    limit: options.Limit = 10,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each question, on each side.")] = 3,
    shape: Annotated[str | None, Option(help="Random weights in this shape, such as Llama-3.1-8B.")] = None,
    layers: Annotated[int | None, Option(min=1, help="Cut the shape to this depth.")] = None,
    calibrated: Annotated[
        bool, Option("--calibrated", help="Give it a random correction and ranker, at ratio 0.1.")
    ] = False,
    method: options.Method = DEFAULT_METHOD,
    ratio: Annotated[
        str | None, Option(help="Shares of passage tokens to recompute.  [default: the model's]")
    ] = None,
    context_tokens: Annotated[str | None, Option(help="Lengths to bring the context to, in turn.")] = None,
    cold: Annotated[bool, Option("--cold", help="Drop the KV files from the page cache each time.")] = False,
    tier: Annotated[str, Option(help="Where the KV is: disk, cpu or device.")] = "disk",
    read_rate: Annotated[
        str | None,
        Option(metavar="SIZE", help=f"Cap reads a second. {_BALANCED} makes loading as slow as computing."),
    ] = None,
    planner: Annotated[bool, Option("--planner", help="Let the planner choose what to load.")] = False,
    memory: Annotated[bool, Option("--memory", help="Take each side's peak memory too.")] = False,
    peers: Annotated[
        bool, Option("--peers", help="Time our own full prefill too, and on a CPU the linear layers alone.")
    ] = False,
    gguf: Annotated[
        Path | None,
        Option(metavar="FILE", help="Time llama.cpp too, on the CPU, with this copy of the model."),
    ] = None,
    plot: options.Plot = None,
    trace: Annotated[
        Path | None,
        Option(metavar="FILE", callback=options.new_file, help="Write a Chrome trace of one request."),
    ] = None,
    _plugins: options.Plugins = None,
    kv_dtype: options.KVDtype = None,
    store: options.KeptStore = None,
) -> Report:
    """The target's dtype applies to fusion. Stock Transformers uses whichever is fastest for it."""
    ratios = [None] if ratio is None else options.parse_ratios(ratio, "ratio")
    lengths = options.parse_ints(context_tokens, "--context-tokens") if context_tokens else []
    rate = read_rate if read_rate in (None, _BALANCED) else max(1, parse_size(str(read_rate), "--read-rate"))
    options.one_of(_TIERS, tier, "tier")
    if store and (shape or calibrated or tier != "disk"):
        raise RequestError(
            "The store would remember this run's --shape, --calibrated or --tier. Leave --store out."
        )
    if layers and not shape:
        raise RequestError("--layers cuts a shape. Give --shape too.")
    if not target.choice.in_process and (memory or peers or rate or trace):
        raise RequestError("--memory, --peers, --read-rate and --trace work only on the transformers engine.")
    examples = load_or_sample(data)[:limit]
    resolve_method(method)  # A wrong name is refused before the model loads.
    label, budgets = target.model, {}
    if shape:
        label = f"{shape}{f', {layers} layers' if layers else ''}, with random weights,"
        target = replace(target, model=str(save_random_model(scratch / "model", shape, layers)))
    if tier != "disk":
        budgets = {f"{name}_budget": _TIER_BYTES * (name == tier) for name in _TIERS[1:]}
    store = store or scratch / "store"
    if calibrated:
        save_random_calibration(StoreFolder(store), ModelSpec.find(target.model))
    with target.runtime(store, None, tier != "disk", kv_dtype=kv_dtype, **budgets) as runtime:
        setup = TimerSetup(
            method, ratios, repeats, cold, tier, rate, "background" if planner else "inline", peers
        )
        timer = Timer(runtime, setup, llama_cpp=LlamaCpp(gguf, runtime.spec.context_window) if gguf else None)
        sweep = [examples_of_length(runtime.prompts, data, limit, tokens) for tokens in lengths] or [examples]
        cases = [case for questions in sweep for case in timer.cases(questions)]
    result, events = _result(label, timer, cases), json.dumps(chrome_trace(timer.spans))
    if memory:
        loaded = runtime.spec.folder, runtime.device, runtime.dtype
        del runtime, timer  # A GPU may not hold another copy of the model.
        result["peak_memory_bytes"] = measure_peaks(store, *loaded, sweep[-1][-1], method, ratios[0])
    return Report(
        result,
        describe(result),
        {trace: lambda path: path.write_text(events), plot: partial(plot_ttft, result)},
    )
