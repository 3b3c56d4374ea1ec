"""The `qcfuse store` commands, which inspect, clean and repair a store."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal
from typer import Argument, Option

from qcfuse import cli_options as options
from qcfuse.errors import DocumentError, RequestError
from qcfuse.prompt.messages import as_sources
from qcfuse.query import check_tenant
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.files import absolute_paths
from qcfuse.store.folder import FORMAT, LostCatalogue, StoreFolder
from qcfuse.store.janitor import Janitor
from qcfuse.store.kv_files import EntryFiles
from qcfuse.utils.terminal import one_line, show

if TYPE_CHECKING:
    from qcfuse.finding.finder import Finder
    from qcfuse.rag.corpus import Corpus


_PASSED_ON_S, _POLL_S = 2.0, 0.02  # The timeout and the interval of the wait in `show_removal`.
_PROBLEMS_SHOWN = 20


def show_removal(folder: StoreFolder, facts: dict[str, Any], text: str, as_json: bool) -> None:
    """Print a removal's result, with a warning if it has not reached the shared store.

    Only a service on this store can pass the removal on, so the command waits a moment for that.
    """
    from qcfuse.store.removal import UNSHARED_WARNING, PassageRemover

    remover, deadline = PassageRemover(folder), time.monotonic() + _PASSED_ON_S
    while (is_unshared := remover.is_unshared()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    if is_unshared:
        facts, text = facts | {"warning": UNSHARED_WARNING}, f"{text} {UNSHARED_WARNING}"
    show(facts, text, as_json)


@contextmanager
def _open_finder(store: Path) -> Iterator["Finder"]:
    """Open the store's `Finder`. This loads the model's tokenizer, and no weights."""
    folder = StoreFolder(store).require()
    from qcfuse.finding.finder import Finder
    from qcfuse.maintenance import scrub
    from qcfuse.models.spec import ModelSpec
    from qcfuse.prompt.builder import PromptBuilder
    from qcfuse.store.removal import PassageRemover

    prompts = PromptBuilder(ModelSpec.find(folder.settings.model))
    with closing(Finder(folder, prompts, PassageRemover(folder), Catalogue(folder.catalogue))) as finder:
        try:
            yield finder
        finally:  # Even a listing removes what has expired.
            Janitor.attempt(lambda: scrub(folder))


def show_learned(
    store: options.Store = options.STORE, tenant: options.Tenant = None, as_json: options.Json = False
) -> None:
    """List the text that has been learned from a tenant's prompts."""
    with _open_finder(store) as finder:
        learned = finder.learned(check_tenant(tenant))
    lines = [f"{entry.id}  expires {entry.expires}  {one_line(entry.text)}" for entry in learned]
    show({"learned": learned}, "\n".join([*lines, f"Learned passages: {len(learned)}."]), as_json)


def forget(
    given: Annotated[
        list[str] | None, Argument(metavar="[ID_OR_TEXT]...", help="Ids from `store learned`, or any text.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="All that the tenant's prompts have taught.")] = False,
    store: options.Store = options.STORE,
    tenant: options.Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Remove learned passages and their KV: by id, or all that contain some text, such as a name."""
    tenant = check_tenant(tenant)
    if bool(given) == everything:
        raise RequestError("Give ids or text to forget, or else --all.")
    Catalogue(StoreFolder(store).require().catalogue).database.require_writable()
    with _open_finder(store) as finder:
        before = {entry.id for entry in finder.learned(tenant)}
        finder.unlearn(None if everything else before.intersection(given or ()), tenant)
        finder.forget(as_sources([text for text in given or () if text not in before]), tenant)
        removed = len(before - {entry.id for entry in finder.learned(tenant)})
    show_removal(StoreFolder(store), {"removed": removed}, f"Learned passages removed: {removed}.", as_json)


app = typer.Typer(help="Look after a store.", no_args_is_help=True)
app.command("learned")(show_learned)
app.command("forget")(forget)


def _open_corpus(folder: StoreFolder) -> "Corpus":
    from qcfuse.rag.corpus import Corpus  # NumPy and FAISS would slow `--help`.
    from qcfuse.store.removal import PassageRemover

    return Corpus(Catalogue(folder.catalogue), PassageRemover(folder).release)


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
    corpus = _open_corpus(folder := StoreFolder(store).require())
    from qcfuse.maintenance import scrub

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
    show_removal(folder, {"removed": removed}, f"Documents removed: {removed}.", as_json)


@app.command()
def verify(
    store: options.Store = options.STORE,
    repair: Annotated[bool, Option("--repair", help="Mend what can be mended.")] = False,
    as_json: options.Json = False,
) -> None:
    """Check all text, vectors and KV. Exits 1 if damage remains."""
    from qcfuse import maintenance

    try:
        folder = StoreFolder(store).require()
        verdict = maintenance.verify(
            folder, repair, lambda *chunks: _open_corpus(folder).reembed(*chunks), True
        )
    except LostCatalogue as error:
        verdict = maintenance.VerifyReport(problems=[maintenance.Problem("catalogue", str(error), False)])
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
    """Remove other models' KV, learned text, files left by killed runs, and the bytes of removed text."""
    from qcfuse.maintenance import collect_garbage

    collected = collect_garbage(folder := StoreFolder(store).require(), passages)
    text = f"KV entries removed: {collected.kv_entries_removed}. Freed: {decimal(collected.bytes_freed)}."
    show_removal(folder, asdict(collected), text, as_json)
