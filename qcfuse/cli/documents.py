"""The commands that work on documents: `qcfuse index`, `precompute`, `search` and `ask`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import qcfuse
from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_METHOD
from qcfuse.errors import DocumentError, RequestError
from qcfuse.prompt.messages import as_source, question_of, render_passage
from qcfuse.query import DEFAULT_TOP_K, OPTIONS, Query, check_tenant
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.files import absolute_paths, read_records
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Answer, IndexReport, Source
from qcfuse.utils.terminal import notice, one_line, printable, show

if TYPE_CHECKING:
    from qcfuse.runtime import Runtime

NO_MATCHES = "No chunk passes --filter and --min-score."
_POOR_SCORE = 0.2
"""With the default embedder, a question and a text on unrelated subjects seldom score more."""

Conditions = Annotated[
    list[str] | None,
    Option("--filter", metavar="FIELD=VALUE", help="Only chunks with this metadata. Repeat it for more."),
]
MinScore = Annotated[float | None, Option("--min-score", help="The least cosine similarity, -1 to 1.")]


def summarise(report: IndexReport) -> str:
    return (
        f"Documents: {report.added} added, {report.changed} changed, {report.unchanged} unchanged, "
        f"{report.removed} removed, {len(report.skipped)} skipped. "
        f"Chunks: {report.chunks}, of which {report.encoded} got new KV."
    )


def index(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Files and folders.")],
    store: options.Store = options.STORE,
    model: options.Model = None,
    embedder: options.Embedder = None,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    kv_dtype: options.KVDtype = None,
    disk_budget: options.DiskBudget = None,
    memory_budget: options.MemoryBudget = None,
    tenant: options.Tenant = None,
    no_precompute: Annotated[bool, Option("--no-precompute", help="Leave KV until it is asked for.")] = False,
    as_json: options.Json = False,
) -> None:
    """Read, chunk and embed documents, and compute their KV. A second run does only what changed."""
    absolute_paths(paths, must_exist=True)
    check_tenant(tenant)
    with qcfuse.QCFuse(
        model, store, engine, device, dtype, kv_dtype, disk_budget, memory_budget, embedder=embedder
    ) as rag:
        report = rag.add(paths, tenant=tenant, precompute=not no_precompute, progress=True)
    show(asdict(report), summarise(report), as_json)


def precompute(
    file: Annotated[Path, Argument(metavar="PASSAGES.jsonl", help="A string or a {text, title} a line.")],
    store: options.Store = options.STORE,
    model: options.Model = None,
    method: options.Method = DEFAULT_METHOD,
    _plugins: options.Plugins = None,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    kv_dtype: options.KVDtype = None,
    disk_budget: options.DiskBudget = None,
    tenant: options.Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Compute the KV of whole passages, for use with your own retriever."""
    passages = []
    for location, record in read_records(file):
        try:
            passages.append(as_source(record, "The passage"))
        except RequestError as error:
            raise DocumentError(f"{file}, {location}: {error}") from None
    with qcfuse.QCFuse(model, store, engine, device, dtype, kv_dtype, disk_budget) as rag:
        encoded = rag.precompute(passages, tenant=tenant, method=method, progress=True)
    text = f"Passages: {len(passages)}, of which {encoded} got new KV."
    show({"passages": len(passages), "encoded": encoded}, text, as_json)


def as_filter(conditions: list[str] | None) -> dict[str, list[str]]:
    """Parse `--filter` options. A repeated field matches either value, and a path may be relative."""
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
    location = "".join(f", {key} {source.metadata[key]}" for key in ("page", "row") if key in source.metadata)
    return one_line(f"  {source.score:5.2f}  {shown}{location}")


def poor_match_warning(query: Query, sources: Sequence[Source]) -> str | None:
    """A warning if no source seems to be about the question. There is none if the caller set `min_score`."""
    from qcfuse.rag.retriever import matches_by_words

    best, question = max((source.score or 0 for source in sources), default=1), question_of(query.messages)
    if best >= _POOR_SCORE or query.min_score is not None:
        return None
    if any(matches_by_words(question, render_passage(source)) for source in sources):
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

    from qcfuse.rag.corpus import Corpus, warn_of_outdated

    sources = Corpus(catalogue, device="cpu").search(checked)
    warn_of_outdated(catalogue, checked.tenant, sources)
    if warning := poor_match_warning(checked, sources):
        notice(warning)
    shown = [
        f"{source_line(source)}\n{indent(render_passage(source).rstrip(), ' ' * 9)}" for source in sources
    ]
    show(sources, "\n\n".join(shown) or NO_MATCHES, as_json)


def _fresh_sources(runtime: "Runtime", query: Query) -> list[Source]:
    """Retrieve the question's sources, first indexing again any of their files that have been edited."""
    from qcfuse.rag.corpus import CHANGED, outdated_files

    catalogue, tried = runtime.corpus.catalogue, set[str]()
    while True:
        sources = runtime.search(query)
        states = outdated_files(catalogue, query.tenant, sources)
        edited = [path for path, state in states.items() if state == CHANGED and path not in tried]
        if not edited or not catalogue.database.writable:
            return sources
        for path in edited:
            notice(f"{one_line(path)} {CHANGED}, so it is read again.")
        runtime.add(list(map(Path, edited)), query.tenant)
        tried.update(edited)


def _describe(answer: Answer, numbered: bool, matched: bool) -> str:
    lines = ["", "", "Sources" if matched else "The nearest chunks, none of which matches well"]
    lines += map(source_line, answer.sources)
    if numbered:
        lines[3:] = [f"  [{number}]{line}" for number, line in enumerate(lines[3:], 1)]
    if not answer.sources:
        lines.append(f"  {NO_MATCHES}")
    stats = answer.stats
    lines += [
        "",
        f"First token in {stats.ttft_ms:,.0f} ms, then {stats.decode_tokens_per_s:.1f} tokens/s.",
        f"{stats.method_used}: recomputed {stats.recomputed_tokens:,} of {stats.context_tokens:,} passage "
        f"tokens; {stats.chunk_hits} chunk hits, {stats.chunk_misses} misses.",
    ]
    if answer.reasoning:
        lines.append("The model thought before it answered; --json has that as `reasoning`.")
    if stats.fallback_reason:
        lines.append(f"Fell back: {stats.fallback_reason}.")
    if answer.finish_reason == "length":
        lines.append(
            "The answer was cut short by --max-tokens, by the model's window, or for repeating itself."
        )
    return "\n".join(lines)


def ask(
    question: Annotated[str, Argument(metavar="QUESTION")],
    store: options.Store = options.STORE,
    docs: Annotated[list[Path] | None, Option(metavar="PATH", help="Index this first.")] = None,
    method: options.Method = DEFAULT_METHOD,
    ratio: options.Ratio = None,
    _plugins: options.Plugins = None,
    top_k: Annotated[int, Option(help="How many chunks to retrieve.")] = DEFAULT_TOP_K,
    conditions: Conditions = None,
    min_score: MinScore = None,
    max_tokens: Annotated[
        int | None, Option(help="The longest answer.  [default: the model's window]")
    ] = None,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    template: options.Template = None,
    think: Annotated[bool, Option(help="Let a reasoning model think before it answers.")] = False,
    kv_budget: Annotated[int | None, Option(help="Decode with the KV of only this many tokens.")] = None,
    model: options.Model = None,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    kv_dtype: options.KVDtype = None,
    tenant: options.Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question from the store's documents."""
    chosen = {name: value for name, value in locals().items() if name in OPTIONS}
    from qcfuse.prompt.user_template import read_template

    chosen["template"] = read_template(template)
    chosen["chat_template_kwargs"] = {"enable_thinking": think}
    chosen["filter"] = as_filter(conditions)
    tenant = (query := Query.of(question, **chosen)).tenant
    if docs:
        absolute_paths(docs, must_exist=True)
    else:
        Catalogue(StoreFolder(store).require().catalogue).require_documents(tenant)

    from qcfuse.fusion.registry import resolve_method

    resolve_method(method)
    with qcfuse.QCFuse(model, store, engine, device, dtype, kv_dtype) as rag:
        if docs:
            notice(summarise(rag.add(docs, tenant=tenant, progress=True)))
        warning = poor_match_warning(query, _fresh_sources(rag._runtime, query))  # noqa: SLF001
        stream = rag.stream(question, **chosen)
        stream._generation.stop_on_loop = max_tokens is None  # noqa: SLF001
        if warning:
            (notice if as_json else print)(f"{warning} This answer may be invented.\n")
        for piece in stream:
            if not as_json:
                print(printable(piece), end="", flush=True)
    assert stream.answer is not None
    numbered = bool(template and stream.answer.sources)
    show(stream.answer, _describe(stream.answer, numbered, not warning), as_json)
