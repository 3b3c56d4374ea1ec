"""The page's routes for the store: what it holds, adding to it and removing from it."""

import json
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path

from fastapi import APIRouter, Response
from pydantic import Base64Bytes, Field

from qcfuse import DocumentError, QueryAttention
from qcfuse.config import DEFAULT_METHOD
from qcfuse.fusion.registry import methods, resolve_method
from qcfuse.prompt.messages import render_passage
from qcfuse.query import DEFAULT_TOP_K
from qcfuse.rag.catalogue import Document
from qcfuse.rag.readers import READERS, reader_for
from qcfuse.server.documents import remove_document
from qcfuse.server.schemas import MAX_BODY_BYTES, Body, Label, Name
from qcfuse.server.service import ServiceDep, TenantDep
from qcfuse.store.kv_ledger import Ledger
from qcfuse.utils.hashing import digest
from qcfuse_demo import CORPUS, QUESTIONS
from qcfuse_demo.events import Json, respond
from qcfuse_demo.interrupting import call
from qcfuse_demo.pasted import Recent

router = APIRouter(prefix="/demo")


class Upload(Body):
    name: Name | None = None
    """The document's id, whose extension chooses a reader. No file is opened. Pasted text has none."""
    content: Base64Bytes = Field(strict=False)


@router.get("/state")
def state(service: ServiceDep, tenant: TenantDep) -> Json:
    runtime, chunks = service.runtime, service.runtime.engine.chunks
    catalogue = runtime.corpus.catalogue
    totals, (hits, misses) = catalogue.totals(tenant), service.metrics.chunk_counts()
    samples = [
        sample["question"]
        for sample in json.loads(QUESTIONS.read_bytes())
        if all(catalogue.document(tenant, str((CORPUS / name).resolve())) for name in sample["documents"])
    ]
    return {
        "model": runtime.spec.name,
        "device": str(runtime.device),
        "layers": runtime.engine.stored_kv_spec.layers,
        "methods": {
            name: {"probes": isinstance(method, QueryAttention)} for name, method in methods().items()
        },
        "defaults": {
            "method": DEFAULT_METHOD,
            "ratio": runtime.profile.ratio_for(resolve_method(DEFAULT_METHOD)),
            "top_k": DEFAULT_TOP_K,
        },
        "samples": samples,
        "uploads": {"types": list(READERS), "bytes": MAX_BODY_BYTES * 2 // 3},
        "store": {
            "documents": totals.documents,
            "chunks": totals.chunks,
            "disk_bytes": Ledger(runtime.folder.kv).usage()[1],
            "anchor_bytes": chunks.cache.anchor_bytes if chunks else 0,
            "hits": hits,
            "misses": misses,
        },
    }


class Unlearn(Body):
    ids: list[Name]


@router.get("/learned")
def learned(service: ServiceDep, tenant: TenantDep) -> Json:
    return {"learned": list(map(vars, service.runtime.finder.learned(tenant)))}


@router.post("/unlearn")
async def unlearn(body: Unlearn, service: ServiceDep, tenant: TenantDep, pasted: Recent) -> Json:
    async with pasted.keeping_unrelated():
        await service.workers.index(tenant, service.runtime.finder.unlearn, body.ids, tenant)
        await service.workers.index(tenant, service.runtime.drop_removed_text)
    return {}


class Remove(Body):
    id: Label


@router.post("/remove")
async def remove(body: Remove, service: ServiceDep, tenant: TenantDep, pasted: Recent) -> Json:
    def texts() -> list[str]:
        document = (catalogue := service.runtime.corpus.catalogue).document(tenant, body.id)
        chunks = (catalogue.source(tenant, number) for number in (document.chunks if document else ()))
        return [text for chunk in chunks if chunk for text in {chunk.text, render_passage(chunk)}]

    async with pasted.keeping_unrelated(await call(service, tenant, texts)):
        return await remove_document(body.id, service, tenant)


@router.post("/documents")
async def add(upload: Upload, service: ServiceDep, tenant: TenantDep) -> Response:
    """Add a document. Streams notes on how it was read, and then progress for each chunk."""
    runtime, fingerprint = service.runtime, digest(upload.content)
    name = upload.name or f"pasted-{fingerprint[:8]}.md"
    notes: list[str] = []

    def index() -> list[int]:
        try:
            read = reader_for(Path(name), lambda warning: notes.append(f"{name}: {warning}."))
            if not (chunks := runtime.corpus.chunks(read(upload.content))):
                raise DocumentError("it holds no text")
        except DocumentError as error:
            raise DocumentError(f"{name} was not added: {error}.") from None
        if earlier := runtime.corpus.catalogue.document(tenant, name):
            same = earlier.fingerprint == fingerprint
            notes.append(f"{name} {'was already there' if same else 'replaced the document of that name'}.")
        runtime.corpus.put(tenant, [(Document(name, None, fingerprint), chunks)])
        stored = runtime.corpus.catalogue.document(tenant, name)
        return stored.chunks if stored else []

    async def events() -> AsyncGenerator[Json, None]:
        load, chunks = partial(runtime.corpus.catalogue.source, tenant), await call(service, tenant, index)
        yield {"notes": notes}
        for done, chunk in enumerate(chunks):
            yield {"done": done, "total": len(chunks)}
            await call(service, tenant, runtime.precompute, [chunk], load, DEFAULT_METHOD, tenant)
        yield {"done": len(chunks), "total": len(chunks)}

    return respond(events())
