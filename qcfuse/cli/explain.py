"""`qcfuse report` and `qcfuse explain`, which work on a finished evaluation."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import show, writing

Results = Annotated[Path, Argument(help="The folder of a finished `qcfuse eval`.")]


def report(results: Results, as_json: options.Json = False) -> None:
    """Make an evaluation's tables and plots again from its stored answers, with no model."""
    from qcfuse_eval.quality.write_up import read_results, write_report

    with writing(results):
        lines = write_report(results, *read_results(results))
    show(lines, (results / "report.md").read_text("utf-8"), as_json)


def explain(
    results: Results,
    question: Annotated[int, Option(min=1, metavar="N", help="Its `number` in results.jsonl.")],
    data: Annotated[str | None, Option(help="As it was given to `eval`.  [default: the first]")] = None,
    method: Annotated[str | None, Option(help="As the report names it.  [default: the first]")] = None,
    store: Annotated[Path | None, Option(metavar="DIR", help="The store that `eval` was given.")] = None,
    _plugins: options.Plugins = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Show where one answer parts from full prefill's, and which cached tokens may have caused that."""
    from qcfuse_eval.quality import explain

    result = explain.explain(results, question, data, method, store, device)
    show(result, explain.describe(result), as_json)
