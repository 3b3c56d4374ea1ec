"""The `qcfuse` command. Torch is imported only once a command's arguments have been checked.

The registrations below show which file holds each command. Shared options are in qcfuse/cli_options.py.
"""

import os
import sys

import typer

from qcfuse.cli import bench, calibrate, documents, evaluate, plan, serve, store
from qcfuse.errors import QCFuseError
from qcfuse.utils.terminal import one_line, show_warnings

app = typer.Typer(
    help="Answer questions over documents, with a first token made fast by KV cache fusion.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(documents.index)
app.command()(documents.precompute)
app.command()(documents.ask)
app.command()(documents.search)
app.command(context_settings={"auto_envvar_prefix": "QCFUSE"})(serve.serve)
app.command()(serve.rollout)
app.command()(serve.demo)
app.command("eval")(evaluate.evaluate)
app.command()(evaluate.report)
app.command()(evaluate.explain)
app.command()(evaluate.trust)
app.command()(calibrate.calibrate)
app.command()(plan.plan)
app.command()(plan.estimate)
app.add_typer(store.app, name="store")
app.add_typer(bench.app, name="bench")


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)


def main() -> None:
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    show_warnings()
    try:
        app(prog_name="qcfuse")
    except QCFuseError as error:
        _fail(one_line(error))
    except ModuleNotFoundError as error:  # An SGLang worker may have only the plugin's libraries.
        _fail(f"{one_line(error)}. Run `pip install .` in QCFuse's checkout, which brings all that it needs.")
