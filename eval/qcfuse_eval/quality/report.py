"""Writing an evaluation's files: its results and plots, and its tables in Markdown, LaTeX and CSV."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.fusion.registry import settings_of
from qcfuse_eval.plots import plot_panel, plot_quality
from qcfuse_eval.quality.journal import Row, method_digest
from qcfuse_eval.quality.scores import MIN_QUESTIONS, Interval
from qcfuse_eval.quality.summary import POOLED, Line, Tolerance, fastest_within, summarise
from qcfuse_eval.quality.variants import Variant

log = logging.getLogger(__name__)


Cells = dict[str, str]
"""One row of a table: the text under each heading."""

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "÷": r"$\div$"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "`": "", "\n": " "}
)
_MIN_SCORE = 0.2
_SAMPLES = 3
_NO_CHOICE = {"speed-up": "no ratio tried is within it", "ratio": "", "loss": "", "on others like them": ""}
_LEGEND = f"""\
KL is from full prefill, in nats, summed over the gold answer's tokens. With long answers it is the mean
over the first 128 of them. "First" is the line after full prefill's.
"Geometric" compares paired geometric means, which a few bad questions sway less than they do a mean.
"Same" is the share of answers identical to full prefill's. "Recomputed" counts passage tokens, and "rows"
all that ran after the system prompt and before the first token, selection included. Scores are out of 100,
with their change from full prefill. "Found" is the share of gold answers, or of a generated task's facts,
that the answer contains. "Score" is F1, or "found" for a generated task. A question needs the passages if
full prefill scores 50 or more on it, and no-context less. TTFT is a median, and the rest are means.
An answer is right if it scores 50 or more. A fact is lost if full prefill's answer is right and the method's
is not, and won the other way round. "Old value" counts answers with what a passage said before its edit.
"Not fused" is the share of the questions that got an ordinary prefill.
Brackets hold 95% paired bootstrap intervals. Fewer than {MIN_QUESTIONS} questions get none."""


def format_interval(interval: Interval | None, style: str, scale: float = 1) -> str:
    """Format a value with its interval, as in "1.2 [1.0, 1.4]"."""
    if interval is None:
        return ""
    value, *ends = (format(scale * number, style) for number in interval if number is not None)
    return f"{value} [{', '.join(ends)}]" if ends else value


def _score(line: Line, name: str) -> str:
    if line[name] is None:
        return ""
    change = "" if line["method"] == "full" else f" ({format_interval(line[f'{name}_change'], '+.1f', 100)})"
    return f"{100 * line[name]:.1f}{change}"


def _label(line: Line) -> Cells:
    return {
        "method": f"`{line['method']}`",
        "encoding": line["encoding"] or "",
        "ratio": f"{line['ratio']:g}",
    }


def fidelity(line: Line) -> Cells:
    return _label(line) | {
        "KL": "0" if line["method"] == "full" else format_interval(line["kl"], ".3f"),
        "median KL": f"{line['median_kl']:.3f}",
        "first's KL ÷ this": format_interval(line["first_kl_share"], ".2f"),
        "the same, geometric": format_interval(line["first_typical_kl_share"], ".2f"),
        "same": f"{line['same']:.0%}",
        "recomputed": f"{line['recomputed_tokens']:,.0f}",
        "rows": f"{line['rows']:,.0f} ({line['cost']:.0%})",
        "TTFT, ms": format_interval(line["ttft_interval"], ",.0f"),
        "speed-up": "1" if line["method"] == "full" else format_interval(line["speedup_interval"], ".2f"),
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
        "lost - won, %": "0" if line["method"] == "full" else format_interval(line["net_lost"], "+.1f", 100),
        "old value": str(line["stale"]),
        "KL": f"{line['kl'].value:.3f}",
        "not fused": f"{line['unfused']:.0%}",
    }


def controls(line: Line) -> Cells:
    """A line's comparison with the controls. It is empty if no control was run."""
    cells = {}
    if "kl_over_shuffled" in line:
        cells["KL ÷ shuffled's, geometric"] = format_interval(line["kl_over_shuffled"], ".2f")
        cells["score - shuffled's"] = format_interval(line["score_over_shuffled"], "+.1f", 100)
    if "needed_questions" in line:
        cells["score - no-context's"] = format_interval(line["score_over_no_context"], "+.1f", 100)
        cells[f"score on the {line['needed_questions']} that need the passages"] = _score(
            line, "needed_score"
        )
    return cells and _label(line) | cells


def side_by_side(line: Line) -> Cells:
    """A line's quality and time in one row, as a paper would give them."""
    return {
        "Method": f"`{line['method']}`",
        "Ratio": f"{line['ratio']:g}",
        "ROUGE-L": _score(line, "rouge_l"),
        "F1": _score(line, "f1"),
        "KL": "0" if line["method"] == "full" else format_interval(line["kl"], ".3f"),
        **({"Names and numbers lost": f"{line['terms_lost']} of {line['terms']}"} if "terms" in line else {}),
        "TTFT (ms)": f"{line['ttft_ms']:,.0f}",
        "Mean speed-up": f"{line['mean_speedup']:.2f}",
    }


def grids(lines: Sequence[Line]) -> list[list[Cells]]:
    kinds = (side_by_side, fidelity, facts, answers, controls)
    return [grid for kind in kinds if (grid := list(map(kind, lines)))[0]]


def markdown(grid: Sequence[Cells]) -> str:
    rows = [list(grid[0]), ["---"] * len(grid[0]), *(list(cells.values()) for cells in grid)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def latex(caption: str, grid: Sequence[Cells]) -> str:
    """Render a table in LaTeX, which needs the booktabs package."""
    heading, *rows = (
        " & ".join(cell.translate(_LATEX) for cell in row) + r" \\"
        for row in (grid[0], *(cells.values() for cells in grid))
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
    """Render every field at full precision. An interval takes three columns."""
    rows = [dict(_fields({"data": name, **line})) for name, lines in summary.items() for line in lines]
    writer = csv.DictWriter(text := io.StringIO(), {name: None for row in reversed(rows) for name in row})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _headline(lines: Sequence[Line], tolerance: Tolerance) -> Iterator[str]:
    unit = "nats of KL" if tolerance.metric == "kl" else f"points of {tolerance.metric}"
    best = fastest_within(lines, tolerance)
    grid = [
        {"method": f"`{method}`"} | (_choice(line, tolerance) if line else _NO_CHOICE)
        for method, line in best.items()
    ]
    if grid:
        yield f"The best speed-up with a mean loss of at most {tolerance.most:g} {unit} on these questions:"
        yield markdown(grid)


def _choice(line: Line, tolerance: Tolerance) -> Cells:
    loss = tolerance.loss(line)
    return {
        "speed-up": format_interval(line["speedup_interval"], ".2f"),
        "ratio": f"{line['ratio']:g}",
        "loss": format_interval(loss, ".3g"),
        "on others like them": "within it"
        if loss.high is not None and loss.high <= tolerance.most
        else "too few to tell",
    }


def _quoted(text: str) -> str:
    """Quote text as code, so that no Markdown or HTML in it takes effect."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {json.dumps(text, ensure_ascii=False)} {fence}"


def _samples(rows: Sequence[Row]) -> str:
    items = []
    for row in (row for row in rows if row["number"] <= _SAMPLES):
        if row["method"] == "full":
            items.append(f"- {_quoted(row['question'])} The gold answer is {_quoted(row['answers'][0])}.")
        items.append(f"  - `{row['method']}` at {row['ratio']:g}: {_quoted(row['text'])}")
    return "\n".join(items)


def _section(name: str, lines: Sequence[Line], rows: Sequence[Row], short: bool) -> Iterator[str]:
    yield f"## {name}: {lines[0]['questions']} questions"
    if lines[0]["score"] < _MIN_SCORE and name != POOLED:
        remedy = "Try one-hop data or a larger model" if short else "Try --answers short"
        warning = (
            f"Full prefill scores only {100 * lines[0]['score']:.0f} on {name}, which is too low to compare "
            f"scores on. {remedy}, or go by KL."
        )
        log.warning(warning)
        yield f"**{warning}**"
    yield from map(markdown, grids(lines))
    if task_rows := [row for row in rows if row["data"] == name]:
        yield f"The first answers:\n\n{_samples(task_rows)}"


def write_results(
    out: Path,
    rows: Sequence[Row],
    compared: Sequence[Variant],
    settings: dict[str, Any],
    tolerance: Tolerance,
) -> dict[str, list[Line]]:
    """Write the run's files, and return its summary."""
    methods = {
        v.name: {**settings_of(v.selector), "code": method_digest(v.selector)} for v in compared if v.selector
    }
    for method in methods.values():
        if method.get("critical_layers", ()) is None:
            method["critical_layers"] = settings["profile"]["critical_layers"]
    described = {**settings, "tolerance": tolerance._asdict(), "methods": methods}
    (out / "results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (out / "settings.json").write_text(json.dumps(described, indent=2, default=repr))
    return write_report(out, rows, described)


def read_results(out: Path) -> tuple[list[Row], dict[str, Any]]:
    """The rows and the settings of a finished run."""
    try:
        rows = [json.loads(line) for line in (out / "results.jsonl").read_bytes().splitlines()]
        return rows, json.loads((out / "settings.json").read_bytes())
    except (OSError, ValueError) as error:
        raise RequestError(f"{out} has no finished run of `qcfuse eval`: {error}") from None


def write_report(out: Path, rows: Sequence[Row], settings: dict[str, Any]) -> dict[str, list[Line]]:
    """Write the tables and the plots, which need no model, and return the summary."""
    tolerance = Tolerance(**settings["tolerance"])
    summary, model = summarise(rows), Path(settings["model"]).name
    for lines in summary.values():
        best = fastest_within(lines, tolerance)
        for line in lines:
            line["fastest_within_tolerance"] = best.get(line["method"]) is line
    name, lines = next(iter(summary.items()))
    parts = [
        f"# {settings['model']}",
        "{engine} on {hardware}; {dtype}, with {kv_dtype} KV read from {tier}; {answers} answers; "
        "methods at equal {equal}.".format(**settings),
        *_headline(lines, tolerance),
        *(part for item in summary.items() for part in _section(*item, rows, settings["answers"] != "free")),
    ]
    files = {
        "summary.json": json.dumps(summary, indent=2),
        "summary.csv": as_csv(summary),
        "summary.tex": "".join(
            latex(f"{model}, {Path(data).name}", grid) + "\n\n"
            for data, task_lines in summary.items()
            for grid in grids(task_lines)
        ),
        "report.md": "\n\n".join([*parts, _LEGEND]) + "\n",
    }
    for file, text in files.items():
        (out / file).write_text(text, "utf-8", "backslashreplace")
    title = f"{model}, {Path(name).name}, {lines[0]['questions']} questions"
    for against in ("ratio", "cost", "ttft_ms"):
        plot_quality(lines, against, title, out / f"quality-by-{against.removesuffix('_ms')}")
    plot_panel(lines, out / "paper")
    return summary
