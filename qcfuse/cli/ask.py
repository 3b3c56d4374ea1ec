"""`qcfuse ask`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qcfuse
from qcfuse.cli import options
from qcfuse.cli.index import summarise
from qcfuse.cli.output import printable, show
from qcfuse.cli.search import NOTHING_PASSES, Conditions, MinScore, as_filter, source_line
from qcfuse.config import DEFAULT_METHOD
from qcfuse.progress import notice
from qcfuse.query import DEFAULT_TOP_K, OPTIONS, Query
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.walk import absolute_paths
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Answer


def _describe(answer: Answer, numbered: bool) -> str:
    lines = ["", "", "Sources"]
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
        lines.append("The answer was cut short by --max-tokens or the model's window.")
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
    tenant = Query.of(question, **chosen).tenant
    if docs:
        absolute_paths(docs, must_exist=True)
    else:
        Catalogue(StoreFolder(store).require().catalogue).require_documents(tenant)

    from qcfuse.methods.registry import resolve_method

    resolve_method(method)
    with qcfuse.QCFuse(model, store, engine, device, dtype, kv_dtype) as rag:
        if docs:
            notice(summarise(rag.add(docs, tenant=tenant, progress=True)))
        stream = rag.stream(question, **chosen)
        for piece in stream:
            if not as_json:
                print(printable(piece), end="", flush=True)
    assert stream.answer is not None
    numbered = bool(template and stream.answer.sources)
    show(stream.answer, _describe(stream.answer, numbered), as_json)
