"""The plots of the evaluation and of the benchmarks."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

_MARKERS = "osD^v<>Ph*X"
_EMBEDDED_FONTS: Any = {"pdf.fonttype": 42}
"""Fonts are embedded as TrueType, since publishers refuse Type 3."""
_COLUMN_INCHES = 3.3
_AXES = {
    "ratio": "share of passage tokens recomputed",
    "cost": "share of full prefill's rows",
    "ttft_ms": "median time to first token, ms",
}
_PANELS = {"kl": "mean KL from full prefill, nats", "f1": "F1", "rouge_l": "ROUGE-L"}


def _save(figure: Figure, title: str, path: Path, kind: str = "png") -> None:
    figure.suptitle(title, parse_math=False)
    with rc_context(_EMBEDDED_FONTS):
        figure.savefig(path, dpi=100, format=kind)


def plot_quality(lines: Sequence[Mapping[str, Any]], against: str, title: str, path: Path) -> None:
    """Plot KL, F1 and ROUGE-L as PNG and PDF. Bars are 95% intervals (for a score, those of its change)."""
    full, fused = lines[0], [line for line in lines if line["encoding"]]
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, (score, label) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        base, scale, field = (0, 1, score) if score == "kl" else (full[score], 100, f"{score}_change")
        for method, marker in zip(dict.fromkeys(line["method"] for line in fused), cycle(_MARKERS)):
            series = sorted(
                (line for line in fused if line["method"] == method), key=lambda line: line["ratio"]
            )
            xs = [line[against] for line in series]
            points = scale * (base + np.array([line[field] for line in series], float))  # None becomes NaN.
            values, lows, highs = points.clip(0, None if score == "kl" else scale).T
            (curve,) = axes.plot(xs, values, marker=marker, label=method)
            axes.vlines(xs, lows, highs, color=curve.get_color(), alpha=0.3)
        axes.axhline(scale * base, color="black", linestyle=":", linewidth=1)
        for line in (line for line in lines if line["method"] == "shuffled"):
            axes.axhline(scale * (base + line[field][0]), color="grey", linestyle="--", label="shuffled")
        if against == "ttft_ms":
            axes.plot(full[against], scale * base, "k*", markersize=10, label="full")
        axes.set(xlabel=_AXES[against], ylabel=label)
        axes.grid(alpha=0.2)
    if (entries := axes.get_legend_handles_labels())[0]:
        figure.legend(*entries, loc="outside right center")
    for kind in ("png", "pdf"):
        _save(figure, title, path.with_suffix(f".{kind}"), kind)


def plot_panel(lines: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Plot KL against TTFT at the width of a paper's column, as PNG and PDF. Labels give the ratios."""
    fused = sorted((line for line in lines if line["encoding"]), key=lambda line: line["ratio"])
    with rc_context(_EMBEDDED_FONTS | {"font.size": 8}):
        figure = Figure(figsize=(_COLUMN_INCHES, 2.5), layout="constrained")
        axes = figure.subplots()
        for method, marker in zip(dict.fromkeys(line["method"] for line in fused), cycle(_MARKERS)):
            series = [line for line in fused if line["method"] == method]
            points = [(line["ttft_ms"], line["kl"][0]) for line in series]
            axes.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=method)
            for line, point in zip(series, points, strict=True):
                axes.annotate(f"{line['ratio']:g}", point, (3, 3), textcoords="offset points", fontsize=6)
        axes.plot(lines[0]["ttft_ms"], 0, "k*", label="full prefill", clip_on=False)
        axes.margins(0.12)
        axes.set(
            xlabel="Median TTFT (ms)", ylabel="KL from full prefill (nats)", xlim=(0, None), ylim=(0, None)
        )
        axes.legend(fontsize=6, frameon=False)
        for kind in ("png", "pdf"):
            figure.savefig(path.with_suffix(f".{kind}"), dpi=300)


def plot_layers(shares: Sequence[float], chosen: Sequence[int], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(shares)), shares, color="silver")
    axes.bar(chosen, [shares[layer] for layer in chosen], color="C0", hatch="//", label="critical")
    axes.set(xlabel="layer", ylabel="share of the answer's attention\nthat the layer's selection holds")
    axes.legend(loc="upper left")
    _save(figure, title, path)


def plot_hit_rates(result: Mapping[str, Any], path: Path) -> None:
    """Plot `bench cache`: hit rate against capacity and, if SAECache ran, its weights against time."""
    rows, learned = sorted(result["capacities"], key=lambda row: row["capacity"]), result["learned"]
    capacity = result["capacities"][0]["capacity"]
    weights = [part for part in ("types", "queues") if learned and len(learned[-1][part]) > 1]
    figure = Figure(figsize=(5 + 4 * len(weights), 4), layout="constrained")
    rates, *others = figure.subplots(1, 1 + len(weights), squeeze=False)[0]
    for name, marker in zip(result["hit_rate"], cycle(_MARKERS)):
        shares = [100 * row["hit_rate"][name] for row in rows]
        rates.plot([row["capacity"] for row in rows], shares, marker=marker, label=name)
    rates.set(xlabel="capacity, blocks", ylabel="hit rate, %")
    for axes, part in zip(others, weights, strict=True):
        for name, marker in zip(learned[-1][part], cycle(_MARKERS)):
            values = [moment[part].get(name, 1) for moment in learned]
            axes.plot([moment["time"] for moment in learned], values, marker=marker, markevery=5, label=name)
        axes.set(xlabel="seconds", ylabel=f"weights of {part}, at {capacity:,} blocks")
    for axes in figure.axes:
        axes.grid(alpha=0.2)
        axes.legend(fontsize="small")
    _save(figure, result["traffic"], path)


def plot_ttft(result: Mapping[str, Any], path: Path) -> None:
    """Plot each case's phases as shares of the unfused time, and mark the floor (the best possible time)."""
    cases = result["cases"]
    labels = [f"{case['prompt_tokens']:,.0f} tokens, ratio {case['ratio']}" for case in cases]
    figure = Figure(figsize=(9, 1.8 + 0.5 * len(cases)), layout="constrained")
    axes, rows, ends = figure.subplots(), range(len(cases)), np.zeros(len(cases))
    stock, fused = (np.array([case[side] for case in cases]) for side in ("stock_ms", "fused_ms"))
    for phases, hatch in ((("probe", "drift", "select"), "//"), (("recompute",), "")):
        shares = 100 / stock * [sum(case["phases_ms"].get(phase, 0) for phase in phases) for case in cases]
        axes.barh(rows, shares, left=ends, hatch=hatch, label=phases[-1])
        ends = ends + shares
    rest = (100 * fused / stock - ends).clip(0)
    bars = axes.barh(rows, rest, left=ends, hatch="..", label="the rest")
    axes.bar_label(bars, [f"{case['speedup']:.2f}x" for case in cases], padding=4)
    axes.plot([100 / case["best_speedup"] for case in cases], rows, "k|", markersize=22, label="floor")
    axes.set(xlabel=f"TTFT, % of that of {result['baseline']}", xlim=(0, max(100, 1.15 * max(ends + rest))))
    axes.set_yticks(rows, labels)
    axes.invert_yaxis()
    figure.legend(loc="outside right center")
    _save(figure, f"{Path(result['model']).name} on {result['hardware']}", path)


def plot_estimate(result: Mapping[str, Any], path: Path) -> None:
    """Plot the estimated gain over the course of the log, and against the disk budget."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    warming, sizing = figure.subplots(1, 2)
    steps, budgets = result["warm_up"]["steps"], result["disk_budgets"]
    warming.plot([step["requests"] for step in steps], [step["gain"] for step in steps], marker="o")
    warming.set(xlabel="requests", ylabel="gain over a prefix cache alone")
    sizes = [row["disk_budget"] / 1e9 for row in budgets]
    for name, label, marker in (("gain", "in requests", "o"), ("gain_with_encoding", "with encoding", "s")):
        sizing.plot(sizes, [row[name] for row in budgets], marker=marker, label=label)
    sizing.axvline(result["fused"]["disk_budget"] / 1e9, color="grey", linestyle="--", label="this budget")
    sizing.set(xlabel="disk budget, GB", xscale="log" if sizes[0] else "linear")
    sizing.legend()
    for axes in figure.axes:
        axes.axhline(1, color="black", linestyle=":", linewidth=1)
        axes.grid(alpha=0.2)
    _save(figure, f"{result['requests']:,} requests to {Path(result['model']).name}", path)
