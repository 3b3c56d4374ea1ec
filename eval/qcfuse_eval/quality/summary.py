"""Aggregating the rows of single questions into a line for each method, with means and intervals."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from qcfuse_eval.quality.journal import Row
from qcfuse_eval.quality.scores import Facts, Interval, bootstrap, geometric_mean, quotient, score_change
from qcfuse_eval.quality.variants import NO_CONTEXT, SHUFFLED

POOLED = "pooled"
SCORES = ("f1", "exact_match", "rouge_l", "found", "score")
RIGHT = 0.5
"""The score from which an answer counts as right."""

Line = dict[str, Any]
"""The summary of one method at one ratio, over a set of questions."""
_Columns = Mapping[str, Sequence[Any]]


class Tolerance(NamedTuple):
    """The largest mean loss in one metric that the user accepts."""

    metric: str
    most: float
    """In nats for KL, and in points for a score."""

    def loss(self, line: Line) -> Interval:
        if self.metric in ("kl", "typical_kl"):
            return line["kl"] if self.metric == "kl" else Interval(line["typical_kl"])
        value, low, high = line[f"{self.metric}_change"]
        return Interval(*(0.0 - 100 * change for change in (value, high, low) if change is not None))

    def allows(self, line: Line) -> bool:
        return self.loss(line).value <= self.most


def fused_facts(line: Line) -> Facts:
    return Facts(*(line[f"fused_{name}"] for name in Facts._fields))


def _against_full(method: _Columns, full: _Columns) -> Line:
    right = [score >= RIGHT for score in method["score"]]
    right_in_full = right if method is full else [score >= RIGHT for score in full["score"]]
    pairs = list(zip(right, right_in_full, strict=True))
    fused = [pair for pair, unfused in zip(pairs, method["unfused"], strict=True) if not unfused]
    outcomes = map(fused.count, [(True, True), (False, True), (True, False)])
    stale = sum(old for old, unfused in zip(method["stale"], method["unfused"], strict=True) if not unfused)
    return {
        "right": sum(right),
        "lost": pairs.count((False, True)),
        "won": pairs.count((True, False)),
        "net_lost": score_change(right_in_full, right),
        **{
            f"fused_{name}": n
            for name, n in zip(Facts._fields, [len(fused), *outcomes, round(stale)], strict=True)
        },
        "stale": round(sum(method["stale"])),
        "unfused": fmean(method["unfused"]),
        "encoding": method["encoding"][0],
        "questions": len(method["kl"]),
        **{name: fmean(method[name]) for name in (*SCORES, "same", "recomputed_tokens", "rows")},
        **{f"{name}_change": score_change(method[name], full[name]) for name in SCORES},
        "cut_short": fmean(reason == "length" for reason in method["finish_reason"]),
        "cost": sum(method["rows"]) / sum(full["rows"]),
        "kl": bootstrap(method["kl"]),
        "typical_kl": float(geometric_mean(method["kl"])),
        "median_kl": median(method["kl"]),
        "ttft_ms": median(method["ttft_ms"]),
        "ttft_interval": bootstrap(method["ttft_ms"], np.median),
        "mean_speedup": sum(full["ttft_ms"]) / sum(method["ttft_ms"]),
        "speedup": median(full["ttft_ms"]) / median(method["ttft_ms"]),
        "speedup_interval": quotient(full["ttft_ms"], method["ttft_ms"], np.median),
    }


def _against_shuffled(method: _Columns, shuffled: _Columns) -> Line:
    return {
        "kl_over_shuffled": quotient(method["kl"], shuffled["kl"], geometric_mean),
        "score_over_shuffled": score_change(method["score"], shuffled["score"]),
    }


def _against_no_context(method: _Columns, full: _Columns, no_context: _Columns) -> Line:
    needed = [n for n, score in enumerate(full["score"]) if score >= RIGHT > no_context["score"][n]]
    scores, full_scores = ([columns["score"][n] for n in needed] for columns in (method, full))
    return {
        "score_over_no_context": score_change(method["score"], no_context["score"]),
        "needed_questions": len(needed),
        "needed_score": fmean(scores) if needed else None,
        "needed_score_change": score_change(scores, full_scores) if needed else None,
    }


def _lines(rows: Sequence[Row]) -> list[Line]:
    groups: dict[tuple[str, float], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row["method"], row["ratio"]].append(row)
    columns = {
        key: {name: [row[name] for row in group] for name in group[0]} for key, group in groups.items()
    }
    full, *others = columns.values()
    shuffled, no_context = (columns.get((control.name, control.ratio)) for control in (SHUFFLED, NO_CONTEXT))
    lines = []
    for (method, ratio), variant in columns.items():
        line = {"method": method, "ratio": ratio, **_against_full(variant, full)}
        if "terms" in variant:
            line |= {"terms": sum(variant["terms"]), "terms_lost": sum(map(len, variant["terms_lost"]))}
        compared = variant is not full and variant is not others[0]
        line["first_kl_share"] = quotient(others[0]["kl"], variant["kl"]) if compared else None
        line["first_typical_kl_share"] = (
            quotient(others[0]["kl"], variant["kl"], geometric_mean) if compared else None
        )
        line |= _against_shuffled(variant, shuffled) if shuffled else {}
        line |= _against_no_context(variant, full, no_context) if no_context else {}
        lines.append(line)
    return lines


def summarise(rows: Sequence[Row]) -> dict[str, list[Line]]:
    """Summarise each data set, and all pooled if there are several. Each list begins with full prefill."""
    names = dict.fromkeys(row["data"] for row in rows)
    summary = {POOLED: _lines(rows)} if len(names) > 1 else {}
    return summary | {name: _lines([row for row in rows if row["data"] == name]) for name in names}


def fastest_within(lines: Sequence[Line], tolerance: Tolerance) -> dict[str, Line | None]:
    """For each fusion method, its line with the best speed-up among those whose loss is allowed."""
    allowed = sorted(filter(tolerance.allows, lines), key=lambda line: line["speedup"])
    best = {line["method"]: line for line in allowed}
    return {line["method"]: best.get(line["method"]) for line in lines if line["encoding"]}
