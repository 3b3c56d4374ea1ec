"""`qcfuse ask`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import qcfuse
from qcfuse.cli import options
from qcfuse.cli.index import summarise
from qcfuse.cli.output import one_line, printable, show
from qcfuse.cli.search import NOTHING_PASSES, Conditions, MinScore, as_filter, poor_match, source_line
from qcfuse.config import DEFAULT_METHOD
from qcfuse.progress import notice
from qcfuse.query import DEFAULT_TOP_K, OPTIONS, Query
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.walk import absolute_paths
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Answer, Source

if TYPE_CHECKING:
    from qcfuse.runtime import Runtime


def _fresh_sources(runtime: "Runtime", query: Query) -> list[Source]:
    """What the question retrieves, once any of those files that were edited have been read again."""
    from qcfuse.rag.freshness import CHANGED, outdated

    catalogue, tried = runtime.corpus.catalogue, set[str]()
    while True:
        sources = runtime.search(query)
        states = outdated(catalogue, query.tenant, sources)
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
        lines.append(f"  {NOTHING_PASSES}")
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
    from qcfuse.prompt.template import read_template

    chosen["template"] = read_template(template)
    chosen["chat_template_kwargs"] = {"enable_thinking": think}
    chosen["filter"] = as_filter(conditions)
    tenant = (query := Query.of(question, **chosen)).tenant
    if docs:
        absolute_paths(docs, must_exist=True)
    else:
        Catalogue(StoreFolder(store).require().catalogue).require_documents(tenant)

    from qcfuse.methods.registry import resolve_method

    resolve_method(method)
    with qcfuse.QCFuse(model, store, engine, device, dtype, kv_dtype) as rag:
        if docs:
            notice(summarise(rag.add(docs, tenant=tenant, progress=True)))
        doubt = poor_match(query, _fresh_sources(rag._runtime, query))  # noqa: SLF001
        stream = rag.stream(question, **chosen)
        stream._generation.cuts_loops = max_tokens is None  # noqa: SLF001
        if doubt:
            (notice if as_json else print)(f"{doubt} This answer may be invented.\n")
        for piece in stream:
            if not as_json:
                print(printable(piece), end="", flush=True)
    assert stream.answer is not None
    numbered = bool(template and stream.answer.sources)
    show(stream.answer, _describe(stream.answer, numbered, not doubt), as_json)
