"""The results of `ttft`, as text and as a trace."""

from collections.abc import Sequence
from textwrap import indent
from typing import Any

from qcfuse.trace import Interval
from qcfuse_eval.report import table

_PEERS = {
    "own_ms": "Our own full prefill, with the same kernels,",
    "llama_cpp_ms": "llama.cpp",
}
_THREADS = ("phases", "layers", "reads")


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
    """For chrome://tracing or Perfetto."""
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
