"""Quality against ratio and against TTFT, and a model's profile by layer."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure

from qcfuse_eval.summary import Line

_MARKERS = "osD^v<>Ph*X"
_AXES = {"ratio": "share of passage tokens recomputed", "ttft_ms": "median time to first token, ms"}
_PANELS = {"kl": "mean KL from full prefill, nats", "f1": "F1", "rouge_l": "ROUGE-L"}


def plot_quality(lines: Sequence[Line], against: str, title: str, path: Path) -> None:
    """`against` is "ratio" or "ttft_ms". Bars are 95% intervals: for a score, of its change from full."""
    full, *fused = lines
    figure = Figure(figsize=(12, 4), layout="constrained")
    for axes, (score, label) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        base, scale, field = (0, 1, score) if score == "kl" else (full[score], 100, f"{score}_change")
        for method, marker in zip(dict.fromkeys(line["method"] for line in fused), cycle(_MARKERS)):
            own = sorted((line for line in fused if line["method"] == method), key=lambda line: line["ratio"])
            across = [line[against] for line in own]
            values, lows, highs = ([scale * (base + line[field][part]) for line in own] for part in range(3))
            (curve,) = axes.plot(across, values, marker=marker, label=method)
            axes.vlines(across, lows, highs, color=curve.get_color(), alpha=0.3)
        axes.axhline(scale * base, color="black", linestyle=":", linewidth=1)
        if against == "ttft_ms":
            axes.plot(full[against], scale * base, "k*", markersize=10, label="full")
        axes.set(xlabel=_AXES[against], ylabel=label)
        axes.grid(alpha=0.2)
    if (entries := axes.get_legend_handles_labels())[0]:
        figure.legend(*entries, loc="outside right center")
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=100)


def plot_layers(shares: Sequence[float], chosen: Sequence[int], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(shares)), shares, color="silver")
    axes.bar(chosen, [shares[layer] for layer in chosen], color="C0", hatch="//", label="critical")
    axes.set(xlabel="layer", ylabel="share of the answer's attention\nthat the layer's selection holds")
    axes.legend(loc="upper left")
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=100)
