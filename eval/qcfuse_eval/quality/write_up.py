"""The files that report an evaluation."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.methods.registry import settings_of
from qcfuse_eval.plots import plot_panel, plot_quality
from qcfuse_eval.quality import tables
from qcfuse_eval.quality.journal import Row, method_digest
from qcfuse_eval.quality.scores import LEAST_QUESTIONS
from qcfuse_eval.quality.summary import POOLED, Line, Tolerance, fastest_within, summarise
from qcfuse_eval.quality.variants import Variant

log = logging.getLogger(__name__)

_LEAST_SCORE = 0.2
_SAMPLES = 3
_NO_CHOICE = {"speed-up": "no ratio tried is within it", "ratio": "", "loss": "", "on others like them": ""}
_KEY = f"""\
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
Brackets hold 95% paired bootstrap intervals. Fewer than {LEAST_QUESTIONS} questions get none."""


def _headline(lines: Sequence[Line], tolerance: Tolerance) -> Iterator[str]:
    unit = "nats of KL" if tolerance.metric == "kl" else f"points of {tolerance.metric}"
    best = fastest_within(lines, tolerance)
    grid = [
        {"method": f"`{method}`"} | (_choice(line, tolerance) if line else _NO_CHOICE)
        for method, line in best.items()
    ]
    if grid:
        yield f"The best speed-up with a mean loss of at most {tolerance.most:g} {unit} on these questions:"
        yield tables.markdown(grid)


def _choice(line: Line, tolerance: Tolerance) -> tables.Cells:
    loss = tolerance.loss(line)
    return {
        "speed-up": tables.bounded(line["speedup_interval"], ".2f"),
        "ratio": f"{line['ratio']:g}",
        "loss": tables.bounded(loss, ".3g"),
        "on others like them": "within it"
        if loss.high is not None and loss.high <= tolerance.most
        else "too few to tell",
    }


def _quoted(text: str) -> str:
    """As code, so that no Markdown or HTML in it takes effect."""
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
    if lines[0]["score"] < _LEAST_SCORE and name != POOLED:
        remedy = "Try one-hop data or a larger model" if short else "Try --answers short"
        warning = (
            f"Full prefill scores only {100 * lines[0]['score']:.0f} on {name}, which is too low to compare "
            f"scores on. {remedy}, or go by KL."
        )
        log.warning(warning)
        yield f"**{warning}**"
    yield from map(tables.markdown, tables.grids(lines))
    if own := [row for row in rows if row["data"] == name]:
        yield f"The first answers:\n\n{_samples(own)}"


def write_up(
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
    """The tables and the plots, which need no model."""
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
        "summary.csv": tables.as_csv(summary),
        "summary.tex": "".join(
            tables.latex(f"{model}, {Path(data).name}", grid) + "\n\n"
            for data, own in summary.items()
            for grid in tables.grids(own)
        ),
        "report.md": "\n\n".join([*parts, _KEY]) + "\n",
    }
    for file, text in files.items():
        (out / file).write_text(text, "utf-8", "backslashreplace")
    title = f"{model}, {Path(name).name}, {lines[0]['questions']} questions"
    for against in ("ratio", "cost", "ttft_ms"):
        plot_quality(lines, against, title, out / f"quality-by-{against.removesuffix('_ms')}")
    plot_panel(lines, out / "paper")
    return summary
