"""From per-question rows to means with intervals, and those to Markdown."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any

from qcfuse_eval.quality.journal import Row
from qcfuse_eval.quality.scores import Interval, difference, mean, quotient

POOLED = "pooled"
SCORES = ("f1", "exact_match", "rouge_l", "found")

Line = dict[str, Any]
"""One method at one ratio, over a set of questions."""


def _lines(rows: Sequence[Row]) -> list[Line]:
    groups: dict[tuple[str, float], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row["method"], row["ratio"]].append(row)
    columns = [{name: [row[name] for row in group] for name in group[0]} for group in groups.values()]
    full, first = columns[0], columns[min(1, len(columns) - 1)]
    return [
        {
            "method": method,
            "ratio": ratio,
            "questions": len(own["kl"]),
            **{name: fmean(own[name]) for name in (*SCORES, "same", "recomputed_tokens", "rows")},
            **{f"{name}_change": difference(own[name], full[name]) for name in SCORES},
            "kl": mean(own["kl"]),
            "median_kl": median(own["kl"]),
            "first_kl_share": None if own is first else quotient(first["kl"], own["kl"]),
            "ttft_ms": median(own["ttft_ms"]),
            "speedup": median(full["ttft_ms"]) / median(own["ttft_ms"]),
        }
        for (method, ratio), own in zip(groups, columns, strict=True)
    ]


def summarise(rows: Sequence[Row]) -> dict[str, list[Line]]:
    """By data set, and pooled if there are several. Each list begins with full prefill."""
    names = dict.fromkeys(row["data"] for row in rows)
    summary = {POOLED: _lines(rows)} if len(names) > 1 else {}
    return summary | {name: _lines([row for row in rows if row["data"] == name]) for name in names}


def _bounded(interval: Interval | None, style: str, scale: float = 1) -> str:
    if interval is None:
        return ""
    return "{} [{}, {}]".format(*(format(scale * number, style) for number in interval))


def _score(line: Line, name: str) -> str:
    change = "" if line["method"] == "full" else f" ({_bounded(line[f'{name}_change'], '+.1f', 100)})"
    return f"{100 * line[name]:.1f}{change}"


def _cells(line: Line) -> dict[str, str]:
    return {
        "method": f"`{line['method']}`",
        "ratio": f"{line['ratio']:g}",
        "KL": "0" if line["method"] == "full" else _bounded(line["kl"], ".3f"),
        "median KL": f"{line['median_kl']:.3f}",
        "first's KL ÷ this": _bounded(line["first_kl_share"], ".2f"),
        "same": f"{line['same']:.0%}",
        "F1": _score(line, "f1"),
        "ROUGE-L": _score(line, "rouge_l"),
        "EM": _score(line, "exact_match"),
        "found": _score(line, "found"),
        "recomputed": f"{line['recomputed_tokens']:,.0f}",
        "rows": f"{line['rows']:,.0f}",
        "TTFT, ms": f"{line['ttft_ms']:,.0f} ({line['speedup']:.2f}x)",
    }


def table(lines: Sequence[Line]) -> str:
    cells = list(map(_cells, lines))
    rows = [list(cells[0]), ["---"] * len(cells[0]), *(list(own.values()) for own in cells)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


_KEY = """\
KL is from full prefill, in nats, summed over the gold answer's tokens. "First" is the first fused line.
"Same" is the share of answers identical to full prefill's. Scores are out of 100, with their change from
full prefill. "Found" is the share of gold answers, or of a generated task's facts, that the answer contains.
"Recomputed" counts passage tokens, and "rows" all that ran before the first token, selection included.
TTFT is a median, and the rest are means. Brackets hold 95% paired bootstrap intervals."""


def markdown(summary: dict[str, list[Line]], settings: dict[str, Any]) -> str:
    parts = [
        f"# {settings['model']}",
        "{engine} on {hardware}; {dtype}, with {kv_dtype} KV read from {tier}.".format(**settings),
    ]
    for name, lines in summary.items():
        parts += [f"## {name}: {lines[0]['questions']} questions", table(lines)]
    return "\n\n".join([*parts, _KEY]) + "\n"
