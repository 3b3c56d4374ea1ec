"""A whole evaluation: every question with every method, and the files that report it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.methods.registry import settings_of
from qcfuse.progress import track
from qcfuse_eval.data.layouts import Example
from qcfuse_eval.plots import plot_quality
from qcfuse_eval.quality.journal import Row, method_digest
from qcfuse_eval.quality.summary import Line, markdown, summarise
from qcfuse_eval.quality.trials import TrialRunner, Variant


def run_all(
    runner: TrialRunner, tasks: Mapping[str, Sequence[Example]], fused: Sequence[Variant]
) -> list[Row]:
    """The data sets take turns, so that a run that is stopped has covered them evenly."""
    questions = [(n, name, e) for name, examples in tasks.items() for n, e in enumerate(examples, 1)]
    rows: dict[str, list[Row]] = {name: [] for name in tasks}
    for number, name, example in track(sorted(questions, key=lambda q: q[0]), "Asking", enabled=True):
        about = {"data": name, "number": number, "question": example.question, "answers": example.answers}
        try:
            rows[name] += [about | row for row in runner.run(example, fused)]
        except RequestError as error:
            raise RequestError(f"{name}, question {number}: {error}") from error
    return [row for own in rows.values() for row in own]


def report(
    out: Path, rows: Sequence[Row], fused: Sequence[Variant], settings: dict[str, Any]
) -> dict[str, list[Line]]:
    """Write the run's files, and return its summary."""
    summary = summarise(rows)
    methods = {v.name: {**settings_of(v.selector), "code": method_digest(v.selector)} for v in fused}
    files = {
        "results.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "settings.json": json.dumps({**settings, "methods": methods}, indent=2, default=repr),
        "summary.json": json.dumps(summary, indent=2),
        "report.md": markdown(summary, settings),
    }
    for name, text in files.items():
        (out / name).write_text(text, "utf-8", "backslashreplace")
    name, lines = next(iter(summary.items()))
    title = f"{Path(settings['model']).name}, {Path(name).name}, {lines[0]['questions']} questions"
    plot_quality(lines, "ratio", title, out / "quality-by-ratio.png")
    plot_quality(lines, "ttft_ms", title, out / "quality-by-ttft.png")
    return summary
