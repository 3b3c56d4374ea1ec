"""A summary's lines as tables: in Markdown, LaTeX and CSV."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qcfuse_eval.quality.scores import Interval
from qcfuse_eval.quality.summary import Line

Cells = dict[str, str]

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "÷": r"$\div$"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "`": "", "\n": " "}
)


def bounded(interval: Interval | None, style: str, scale: float = 1) -> str:
    if interval is None:
        return ""
    value, *ends = (format(scale * number, style) for number in interval if number is not None)
    return f"{value} [{', '.join(ends)}]" if ends else value


def _score(line: Line, name: str) -> str:
    if line[name] is None:
        return ""
    change = "" if line["method"] == "full" else f" ({bounded(line[f'{name}_change'], '+.1f', 100)})"
    return f"{100 * line[name]:.1f}{change}"


def _label(line: Line) -> Cells:
    return {
        "method": f"`{line['method']}`",
        "encoding": line["encoding"] or "",
        "ratio": f"{line['ratio']:g}",
    }


def fidelity(line: Line) -> Cells:
    return _label(line) | {
        "KL": "0" if line["method"] == "full" else bounded(line["kl"], ".3f"),
        "median KL": f"{line['median_kl']:.3f}",
        "first's KL ÷ this": bounded(line["first_kl_share"], ".2f"),
        "the same, geometric": bounded(line["first_typical_kl_share"], ".2f"),
        "same": f"{line['same']:.0%}",
        "recomputed": f"{line['recomputed_tokens']:,.0f}",
        "rows": f"{line['rows']:,.0f} ({line['cost']:.0%})",
        "TTFT, ms": bounded(line["ttft_interval"], ",.0f"),
        "speed-up": "1" if line["method"] == "full" else bounded(line["speedup_interval"], ".2f"),
    }


def answers(line: Line) -> Cells:
    names = {"F1": "f1", "ROUGE-L": "rouge_l", "EM": "exact_match", "found": "found"}
    scores = {heading: _score(line, name) for heading, name in names.items()}
    return _label(line) | scores | {"cut short": f"{line['cut_short']:.0%}"}


def facts(line: Line) -> Cells:
    return _label(line) | {
        "right": f"{line['right']} of {line['questions']}",
        "lost": str(line["lost"]),
        "won": str(line["won"]),
        "lost - won, %": "0" if line["method"] == "full" else bounded(line["net_lost"], "+.1f", 100),
        "old value": str(line["stale"]),
        "KL": f"{line['kl'].value:.3f}",
        "not fused": f"{line['unfused']:.0%}",
    }


def controls(line: Line) -> Cells:
    """Empty if no control was run."""
    cells = {}
    if "kl_over_shuffled" in line:
        cells["KL ÷ shuffled's, geometric"] = bounded(line["kl_over_shuffled"], ".2f")
        cells["score - shuffled's"] = bounded(line["score_over_shuffled"], "+.1f", 100)
    if "needed_questions" in line:
        cells["score - no-context's"] = bounded(line["score_over_no_context"], "+.1f", 100)
        cells[f"score on the {line['needed_questions']} that need the passages"] = _score(
            line, "needed_score"
        )
    return cells and _label(line) | cells


def side_by_side(line: Line) -> Cells:
    """Quality and time, as a paper would give them."""
    return {
        "Method": f"`{line['method']}`",
        "Ratio": f"{line['ratio']:g}",
        "ROUGE-L": _score(line, "rouge_l"),
        "F1": _score(line, "f1"),
        "KL": "0" if line["method"] == "full" else bounded(line["kl"], ".3f"),
        **({"Names and numbers lost": f"{line['terms_lost']} of {line['terms']}"} if "terms" in line else {}),
        "TTFT (ms)": f"{line['ttft_ms']:,.0f}",
        "Mean speed-up": f"{line['mean_speedup']:.2f}",
    }


def grids(lines: Sequence[Line]) -> list[list[Cells]]:
    kinds = (side_by_side, fidelity, facts, answers, controls)
    return [grid for kind in kinds if (grid := list(map(kind, lines)))[0]]


def markdown(grid: Sequence[Cells]) -> str:
    rows = [list(grid[0]), ["---"] * len(grid[0]), *(list(own.values()) for own in grid)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def latex(caption: str, grid: Sequence[Cells]) -> str:
    """It needs the booktabs package."""
    heading, *rows = (
        " & ".join(cell.translate(_LATEX) for cell in row) + r" \\"
        for row in (grid[0], *(own.values() for own in grid))
    )
    parts = [r"\begin{table}", rf"\caption{{{caption.translate(_LATEX)}}}"]
    parts += [rf"\begin{{tabular}}{{ll{'r' * (len(grid[0]) - 2)}}}", r"\toprule", heading, r"\midrule"]
    return "\n".join([*parts, *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}"])


def _fields(line: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in line.items():
        if isinstance(value, Interval):
            yield from zip((name, f"{name}_low", f"{name}_high"), value, strict=True)
        elif isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")):
            yield name, f"'{value}"  # A spreadsheet would run it as a formula.
        else:
            yield name, value


def as_csv(summary: Mapping[str, Sequence[Line]]) -> str:
    """Every field at full precision. An interval has three columns."""
    rows = [dict(_fields({"data": name, **line})) for name, lines in summary.items() for line in lines]
    writer = csv.DictWriter(text := io.StringIO(), {name: None for row in reversed(rows) for name in row})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
