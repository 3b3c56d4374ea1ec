"""`qcfuse bench search` and `qcfuse bench recall`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import show
from qcfuse.query import DEFAULT_TOP_K


def search(
    chunks: Annotated[int, Option(min=1, help="The size of the store.")] = 200_000,
    limit: Annotated[int, Option(min=1, max=100, help="How many questions for each case.")] = 15,
    embedder: options.Embedder = None,
    as_json: options.Json = False,
) -> None:
    """Time a search of a large store, also with filters and just after a removal."""
    from qcfuse_eval.bench import scratch_folder
    from qcfuse_eval.bench.search import describe, measure_search

    with scratch_folder() as scratch:
        result = measure_search(Path(scratch), chunks, limit, embedder)
    show(result, describe(result), as_json)


def recall(
    data: Annotated[Path, Argument(metavar="FILE", help="Questions in the layout of HotpotQA or SQuAD.")],
    top_k: Annotated[int, Option(min=1, help="How many chunks to retrieve.")] = DEFAULT_TOP_K,
    embedder: options.Embedder = None,
    as_json: options.Json = False,
) -> None:
    """Pool a data set's passages, and compare the recall of hybrid search with that of embeddings alone."""
    from qcfuse_eval.bench import scratch_folder
    from qcfuse_eval.bench.recall import describe, measure_recall

    with scratch_folder() as scratch:
        result = measure_recall(Path(scratch), data, top_k, embedder)
    show(result, describe(result), as_json)
