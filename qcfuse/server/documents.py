"""`/v1/documents`, `/v1/precompute` and `/v1/forget`. They take text, and never a path."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query

from qcfuse.errors import RequestError
from qcfuse.hashing import digest
from qcfuse.methods.registry import resolve_method
from qcfuse.prompt.passages import as_sources
from qcfuse.query import DEFAULT_METHOD
from qcfuse.server.schemas import AddDocuments, Forget, Precompute
from qcfuse.server.service import Service, Shared, Tenant
from qcfuse.store.catalogue import Document
from qcfuse.types import Passage

router = APIRouter(prefix="/v1")

Json = dict[str, Any]

_PASSAGES_A_TURN = 4


async def _precompute(
    service: Service, passages: Sequence[Passage], method: str | None, tenant: str, salt: str
) -> int:
    """A few at a time, so that answers go on meanwhile."""
    if method is None:
        method = service.defaults.method if resolve_method(service.defaults.method) else DEFAULT_METHOD
    encoded = 0
    for start in range(0, len(passages), _PASSAGES_A_TURN):
        part = passages[start : start + _PASSAGES_A_TURN]
        encoded += await service.call(service.runtime.precompute, part, lambda p: p, method, tenant, salt)
    return encoded


def _summary(document: Document) -> Json:
    return {"id": document.id, "object": "document", "path": document.path, "chunks": len(document.chunks)}


@router.post("/documents")
async def add_documents(body: AddDocuments, service: Shared, tenant: Tenant) -> Json:
    corpus = service.runtime.corpus

    def chunk() -> list[tuple[Document, list[Passage]]]:
        documents = []
        for number, source in enumerate(as_sources(body.documents), 1):
            chunks = corpus.chunks([Passage(source.text, source.title, metadata=source.metadata)])
            if not chunks:
                raise RequestError(f"Document {number} holds no text.")
            content = digest(source.title or "", source.text, json.dumps(source.metadata, sort_keys=True))
            documents.append((Document(source.id or f"doc-{content}", None, content), chunks))
        return documents

    async with service.running:
        documents = await service.call(chunk)
        await service.call(corpus.put, tenant, documents)
        chunks = [chunk for _, own in documents for chunk in own]
        encoded = await _precompute(service, chunks, None, tenant, "")
    stored = (corpus.catalogue.document(tenant, document.id) for document, _ in documents)
    return {"object": "list", "data": [_summary(d) for d in stored if d], "encoded": encoded}


@router.get("/documents")
def list_documents(
    service: Shared,
    tenant: Tenant,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: str | None = None,
) -> Json:
    found = service.runtime.corpus.catalogue.documents(tenant, after, limit + 1)
    page = [_summary(document) for document in found[:limit]]
    last = page[-1]["id"] if page else None
    return {"object": "list", "data": page, "has_more": len(found) > limit, "last_id": last}


@router.delete("/documents/{name:path}")
async def remove_document(name: str, service: Shared, tenant: Tenant) -> Json:
    corpus = service.runtime.corpus
    async with service.running:
        if await service.call(corpus.catalogue.document, tenant, name) is None:
            raise HTTPException(404, f"There is no document {name!r}.")
        await service.call(corpus.remove, tenant, [name])
    return {"id": name, "object": "document", "deleted": True}


@router.post("/precompute")
async def precompute(body: Precompute, service: Shared, tenant: Tenant) -> Json:
    passages = as_sources(body.documents)
    async with service.running:
        encoded = await _precompute(service, passages, body.method, tenant, body.cache_salt or "")
    return {"passages": len(passages), "encoded": encoded}


@router.post("/forget")
async def forget(body: Forget, service: Shared, tenant: Tenant) -> Json:
    passages = as_sources(body.documents)
    async with service.running:
        removed = await service.call(service.runtime.forget, passages, tenant)
    return {"passages": len(passages), "removed": removed}
