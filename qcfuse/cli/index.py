"""`qcfuse index` and `qcfuse precompute`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qcfuse
from qcfuse.cli import options
from qcfuse.cli.output import show
from qcfuse.config import DEFAULT_METHOD
from qcfuse.errors import DocumentError, RequestError
from qcfuse.prompt.passages import as_source
from qcfuse.query import check_tenant
from qcfuse.rag.records import read_records
from qcfuse.rag.walk import absolute_paths
from qcfuse.types import IndexReport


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
    for place, record in read_records(file):
        try:
            passages.append(as_source(record, "The passage"))
        except RequestError as error:
            raise DocumentError(f"{file}, {place}: {error}") from None
    with qcfuse.QCFuse(model, store, engine, device, dtype, kv_dtype, disk_budget) as rag:
        encoded = rag.precompute(passages, tenant=tenant, method=method, progress=True)
    text = f"Passages: {len(passages)}, of which {encoded} got new KV."
    show({"passages": len(passages), "encoded": encoded}, text, as_json)
