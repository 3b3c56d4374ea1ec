"""`qcfuse store`."""

from dataclasses import asdict

import typer
from rich.filesize import decimal

from qcfuse.cli import options
from qcfuse.cli.output import print_json, printable
from qcfuse.store.catalogue import Catalogue
from qcfuse.store.folder import FORMAT, StoreFolder
from qcfuse.store.ledger import Ledger

app = typer.Typer(help="Look after a store.", no_args_is_help=True)


@app.command()
def info(store: options.Store = options.STORE, as_json: options.Json = False) -> None:
    """Show a store's settings and contents."""
    folder = StoreFolder(store).require()
    catalogue = Catalogue(folder.catalogue)
    tenants = {t.tenant: {"documents": t.documents, "chunks": t.chunks} for t in catalogue.tenants()}
    entries, size = Ledger(folder.kv).usage()
    facts = {
        "path": str(folder.path),
        "format": FORMAT,
        **asdict(folder.settings),
        "embedder": catalogue.setting("embedder"),
        "documents": sum(tenant["documents"] for tenant in tenants.values()),
        "chunks": sum(tenant["chunks"] for tenant in tenants.values()),
        "kv_entries": entries,
        "kv_bytes": size,
    }
    if as_json:
        print_json({**facts, "tenants": tenants})
        return
    for name, value in facts.items():
        shown = decimal(value) if name.endswith(("budget", "bytes")) else value
        print(printable(f"{name.replace('_', ' '):14} {'none' if shown is None else shown}"))
    for name, tenant in sorted(tenants.items()):
        print(printable(f"{'tenant':14} {name}: {tenant['documents']} documents, {tenant['chunks']} chunks"))
