"""`qcfuse bench scale`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from qcfuse.cli import options
from qcfuse.cli.output import print_json


def scale(
    chunks: Annotated[int, Option(min=1, help="The size of the small store.")] = 1000,
    largest: Annotated[int, Option(min=1, help="The size of the store that has little KV.")] = 200_000,
    limit: Annotated[int, Option(min=1, help="How many questions.")] = 200,
    embedder: options.Embedder = None,
    as_json: options.Json = False,
) -> None:
    """Time retrieval and the first token on a tiny model, as the store grows."""
    from qcfuse_eval.bench.scale import describe, measure_scale

    with TemporaryDirectory(prefix=".qcfuse-bench-", dir=".") as scratch:
        result = measure_scale(Path(scratch), chunks, largest, limit, embedder)
    if as_json:
        print_json(result)
    else:
        print(describe(result))
