"""The page's routes for the store: what it holds, and adding to it."""

import json
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path

from fastapi import APIRouter, Response
from pydantic import Base64Bytes, Field

from qcfuse import DocumentError, QueryAttention
from qcfuse.config import DEFAULT_METHOD
from qcfuse.hashing import digest
from qcfuse.kv.disk.ledger import Ledger
from qcfuse.methods.registry import methods, resolve_method
from qcfuse.query import DEFAULT_TOP_K
from qcfuse.rag.catalogue import Document
from qcfuse.rag.readers import READERS, reader_for
from qcfuse.server.schemas import MAX_BODY_BYTES, Body, Name
from qcfuse.server.service import Shared, Tenant
from qcfuse_demo import CORPUS, QUESTIONS
from qcfuse_demo.events import Json, respond

router = APIRouter(prefix="/demo")


class Upload(Body):
    name: Name | None = None
    """The document's id, whose extension chooses a reader. No file is opened. Pasted text has none."""
    content: Base64Bytes = Field(strict=False)


@router.get("/state")
def state(service: Shared, tenant: Tenant) -> Json:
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
        "layers": runtime.engine.stored_geometry.layers,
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
def learned(service: Shared, tenant: Tenant) -> Json:
    return {"learned": list(map(vars, service.runtime.finder.learned(tenant)))}


@router.post("/unlearn")
async def unlearn(body: Unlearn, service: Shared, tenant: Tenant) -> Json:
    await service.workers.index(tenant, service.runtime.finder.unlearn, body.ids, tenant)
    await service.workers.index(tenant, service.runtime.catch_up)
    return {}


@router.post("/documents")
async def add(upload: Upload, service: Shared, tenant: Tenant) -> Response:
    """What became of the document, and then progress, a chunk at a time."""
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
        workers, load = service.workers, partial(runtime.corpus.catalogue.source, tenant)
        async with workers.running(tenant):
            chunks = await workers.call(tenant, index)
        yield {"notes": notes}
        for done, chunk in enumerate(chunks):
            yield {"done": done, "total": len(chunks)}
            async with workers.running(tenant):
                await workers.call(tenant, runtime.precompute, [chunk], load, DEFAULT_METHOD, tenant)
        yield {"done": len(chunks), "total": len(chunks)}

    return respond(events())
