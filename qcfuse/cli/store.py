"""`qcfuse store`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal
from typer import Argument, Option

from qcfuse.cli import learned, options
from qcfuse.cli.output import one_line, show
from qcfuse.errors import DocumentError
from qcfuse.kv.disk.files import EntryFiles
from qcfuse.query import check_tenant
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.walk import absolute_paths
from qcfuse.store.folder import FORMAT, LostCatalogue, StoreFolder
from qcfuse.store.janitor import Janitor

if TYPE_CHECKING:
    from qcfuse.rag.corpus import Corpus

_PROBLEMS_SHOWN = 20

app = typer.Typer(help="Look after a store.", no_args_is_help=True)
app.command("learned")(learned.show_learned)
app.command("forget")(learned.forget)


def _corpus(folder: StoreFolder) -> "Corpus":
    from qcfuse.rag.corpus import Corpus  # NumPy and FAISS would slow `--help`.
    from qcfuse.store.forgetting import Forgetter

    return Corpus(Catalogue(folder.catalogue), Forgetter(folder).release)


@app.command()
def info(store: options.Store = options.STORE, as_json: options.Json = False) -> None:
    """Show a store's settings and contents."""
    folder = StoreFolder(store).require()
    catalogue = Catalogue(folder.catalogue)
    tenants = {t.tenant: {"documents": t.documents, "chunks": t.chunks} for t in catalogue.tenants()}
    entries, size = EntryFiles(folder.kv).recover().ledger.usage()
    facts: dict[str, Any] = {
        "path": str(folder.path),
        "format": FORMAT,
        **folder.settings.remembered(),
        "embedder": catalogue.setting("embedder"),
        "documents": sum(tenant["documents"] for tenant in tenants.values()),
        "chunks": sum(tenant["chunks"] for tenant in tenants.values()),
        "kv_entries": entries,
        "kv_bytes": size,
    }
    lines = []
    for name, value in facts.items():
        if name.endswith(("budget", "bytes")):
            value = "auto" if value is None else decimal(value)
        lines.append(f"{name.replace('_', ' '):14} {'none' if value is None else value}")
    for name, tenant in sorted(tenants.items()):
        lines.append(f"{'tenant':14} {name}: {tenant['documents']} documents, {tenant['chunks']} chunks")
    show({**facts, "tenants": tenants}, "\n".join(map(one_line, lines)), as_json)


@app.command()
def remove(
    names: Annotated[list[str], Argument(metavar="PATH_OR_ID...", help="Files, folders or document ids.")],
    store: options.Store = options.STORE,
    tenant: options.Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Remove documents and their KV from a store. Their files are left alone, and need not exist."""
    tenant = check_tenant(tenant)
    corpus = _corpus(folder := StoreFolder(store).require())
    from qcfuse.upkeep import scrub

    ids = []
    for name in names:
        known = corpus.catalogue.document(tenant, name)
        found = [name] if known else corpus.under(absolute_paths(name, must_exist=False), tenant)
        if not found:
            corpus.remove(tenant, [])  # This may be the second try of a removal that was killed.
            raise DocumentError(
                f"Tenant {tenant!r} has no document at or under {name!r}, so nothing was removed. "
                "Give the path or id that it was added with."
            )
        ids += found
    removed = corpus.remove(tenant, ids)
    Janitor.attempt(lambda: scrub(folder))
    learned.show_removal(folder, {"removed": removed}, f"Documents removed: {removed}.", as_json)


@app.command()
def verify(
    store: options.Store = options.STORE,
    repair: Annotated[bool, Option("--repair", help="Mend what can be mended.")] = False,
    as_json: options.Json = False,
) -> None:
    """Check all text, vectors and KV. Exits 1 if damage remains."""
    from qcfuse import upkeep

    try:
        folder = StoreFolder(store).require()
        verdict = upkeep.verify(folder, repair, lambda *chunks: _corpus(folder).embed_again(*chunks), True)
    except LostCatalogue as error:
        verdict = upkeep.Verdict(problems=[upkeep.Problem("catalogue", str(error), False)])
    lines = [f"{'Repaired' if p.repaired else 'Damage'}: {p.detail}" for p in verdict.problems]
    if more := len(lines[_PROBLEMS_SHOWN:]):
        lines[_PROBLEMS_SHOWN:] = [f"And {more} more; --json lists them all."]
    if verdict.sound:
        lines.append(f"The store is sound. Chunks: {verdict.chunks}. KV entries: {verdict.kv_entries}.")
    else:
        lines.append("Damage remains." if repair else "The store is damaged. Run this again with --repair.")
    show({"sound": verdict.sound, **asdict(verdict)}, "\n".join(map(one_line, lines)), as_json)
    raise typer.Exit(0 if verdict.sound else 1)


@app.command()
def gc(
    store: options.Store = options.STORE,
    passages: Annotated[
        bool, Option("--passages", help="Also remove the KV of passages that are in no document.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Remove other models' KV, what was learned, what killed runs left, and the bytes of removed text."""
    from qcfuse.upkeep import collect

    collected = collect(folder := StoreFolder(store).require(), passages)
    text = f"KV entries removed: {collected.kv_entries_removed}. Freed: {decimal(collected.bytes_freed)}."
    learned.show_removal(folder, asdict(collected), text, as_json)
