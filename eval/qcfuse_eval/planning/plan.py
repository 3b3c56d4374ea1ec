"""What a deployment will need in bytes, and what it will give in time to first token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from qcfuse.kv.planning.costs import HOST_FLOOR, Compute, Costs, Work
from qcfuse.kv.planning.sizes import Sizes
from qcfuse_eval.report import table


@dataclass(frozen=True)
class Workload:
    context_tokens: int
    question_tokens: int
    chunk_tokens: int
    corpus_tokens: int | None
    memory: int | None
    critical_layer: int
    probe_depth: int


def plan_bytes(sizes: Sizes, work: Workload) -> dict[str, int]:
    geometry, chunk = sizes.geometry, sizes.chunk(work.chunk_tokens)
    planned = {
        "kv_bytes_per_token": sizes.stored_token_bytes,
        "kv_bytes": _context_bytes(sizes, work),
        "weight_bytes": sizes.weights * geometry.dtype.itemsize,
        # A running request's KV is in the compute dtype, however it is stored.
        "request_bytes": geometry.token_bytes * (work.context_tokens + work.question_tokens)
        + geometry.summary_bytes,
    }
    chunks = (work.corpus_tokens or work.context_tokens) / work.chunk_tokens
    anchor_bytes = sizes.stored_token_bytes * work.probe_depth / geometry.layers + 8
    planned["store_bytes"] = round(chunks * chunk.max_file_bytes)
    planned["anchor_bytes"] = round(chunks * chunk.anchors * anchor_bytes)
    if work.memory is not None:
        planned["requests_that_fit"] = (
            max(0, work.memory - planned["weight_bytes"]) // planned["request_bytes"]
        )
    return planned


def _context_bytes(sizes: Sizes, work: Workload) -> int:
    """With a hybrid's summaries, of which each chunk has one."""
    summaries = sizes.chunk(1).geometry.summary_bytes * work.context_tokens // work.chunk_tokens
    return sizes.stored_token_bytes * work.context_tokens + summaries


def plan_times(
    sizes: Sizes,
    work: Workload,
    ratios: Sequence[float],
    compute: Compute,
    read_rates: Mapping[str, float | None],
) -> dict[str, Any]:
    """A tier whose rate is None needs no read."""
    costs, context, question = Costs(sizes, compute, HOST_FLOOR), work.context_tokens, work.question_tokens
    whole = Work(0, context + question, question, context, 1.0, work.probe_depth)
    full_s, fused = costs.full(whole), []
    for ratio in ratios:
        probe_s, recompute_s = (cost(whole._replace(ratio=ratio)) for cost in (costs.probe, costs.recompute))
        for tier, rate in read_rates.items():
            read_s = _context_bytes(sizes, work) / rate if rate else 0.0
            total_s = whole.end * HOST_FLOOR.token_s + costs.fused(probe_s, recompute_s, read_s)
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
    return {"full_ms": 1000 * full_s, "host_ms": 1000 * costs.of_host(whole), "fused": fused}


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
