"""`qcfuse bench index`."""

from typing import Annotated

from typer import Option

from qcfuse.cli import options
from qcfuse.cli.output import print_json, printable
from qcfuse.config import parse_size
from qcfuse.query import check_number

_TINY = "A hub name or a folder.  [default: a tiny random model]"


def index(
    size: Annotated[str, Option("--size", metavar="SIZE", help="The smaller amount of text.")] = "1MB",
    model: Annotated[str | None, Option(help=_TINY)] = None,
    embedder: Annotated[str | None, Option(help=_TINY)] = None,
    as_json: options.Json = False,
) -> None:
    """Time indexing, and take its peak memory, for some text and for ten times as much."""
    smaller = parse_size(size, "size")
    check_number(smaller, "size", 1, whole=True)
    from qcfuse_eval.bench.indexing import describe, measure_indexing

    result = measure_indexing([smaller, 10 * smaller], model, embedder)
    if as_json:
        print_json(result)
    else:
        print(printable(describe(result)))
