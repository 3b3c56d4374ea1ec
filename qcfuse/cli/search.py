"""`qcfuse search`."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import indent
from typing import Annotated

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import one_line, show
from qcfuse.errors import RequestError
from qcfuse.progress import notice
from qcfuse.prompt.messages import question_of
from qcfuse.prompt.passages import render
from qcfuse.query import DEFAULT_TOP_K, Query
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.walk import absolute_paths
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Source

NOTHING_PASSES = "No chunk passes --filter and --min-score."
_LEAST_SCORE = 0.2
"""With the default embedder, a question and a text on unrelated subjects seldom score more."""

Conditions = Annotated[
    list[str] | None,
    Option("--filter", metavar="FIELD=VALUE", help="Only chunks with this metadata. Repeat it for more."),
]
MinScore = Annotated[float | None, Option("--min-score", help="The least cosine similarity, -1 to 1.")]


def as_filter(conditions: list[str] | None) -> dict[str, list[str]]:
    """A field that is named twice may have either value. A document may be named by a relative path."""
    wanted: dict[str, list[str]] = {}
    for condition in conditions or ():
        field, equals, value = condition.partition("=")
        if not (field and equals):
            raise RequestError(f"--filter is {condition!r}. Give FIELD=VALUE, such as page=3.")
        wanted.setdefault(field, []).append(value)
        if field == "document" and value:
            wanted[field] += map(str, absolute_paths(value, must_exist=False))
    return wanted


def source_line(source: Source) -> str:
    path = Path(source.path or source.metadata["document"])
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    place = "".join(f", {key} {source.metadata[key]}" for key in ("page", "row") if key in source.metadata)
    return one_line(f"  {source.score:5.2f}  {shown}{place}")


def poor_match(query: Query, sources: Sequence[Source]) -> str | None:
    """What to say if no source is about the question. A caller who sets `min_score` decides that alone."""
    from qcfuse.rag.word_index import matches_by_words

    best, asked = max((source.score or 0 for source in sources), default=1), question_of(query.messages)
    if best >= _LEAST_SCORE or query.min_score is not None:
        return None
    if any(matches_by_words(asked, render(source)) for source in sources):
        return None
    return f"Nothing in the store matches the question well: the best score is {best:.2f}."


def search(
    query: Annotated[str, Argument(metavar="QUERY")],
    store: options.Store = options.STORE,
    top_k: Annotated[int, Option(help="How many chunks to find.")] = DEFAULT_TOP_K,
    conditions: Conditions = None,
    min_score: MinScore = None,
    tenant: options.Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Find the chunks that `ask` would answer from. It loads no language model."""
    checked = Query.of(query, top_k=top_k, filter=as_filter(conditions), min_score=min_score, tenant=tenant)
    catalogue = Catalogue(StoreFolder(store).require().catalogue)
    catalogue.require_documents(checked.tenant)

    from qcfuse.rag.corpus import Corpus
    from qcfuse.rag.freshness import warn_of_outdated

    sources = Corpus(catalogue, device="cpu").search(checked)
    warn_of_outdated(catalogue, checked.tenant, sources)
    if doubt := poor_match(checked, sources):
        notice(doubt)
    shown = [f"{source_line(source)}\n{indent(render(source).rstrip(), ' ' * 9)}" for source in sources]
    show(sources, "\n\n".join(shown) or NOTHING_PASSES, as_json)
