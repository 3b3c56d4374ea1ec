"""`/v1/documents`, `/v1/precompute` and `/v1/forget`. They take text, and never a path."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from starlette.convertors import PathConvertor, register_url_convertor

from qcfuse.prompt.passages import as_sources
from qcfuse.rag.catalogue import Document
from qcfuse.server.schemas import MAX_LABEL_CHARACTERS, AddDocuments, Forget, Precompute
from qcfuse.server.service import Shared, Tenant
from qcfuse.server.uploads import Change


class _AnyId(PathConvertor):
    regex = "(?s:.*)"  # A path's own pattern stops at a newline.


register_url_convertor("any_id", _AnyId())
router = APIRouter(prefix="/v1")

Json = dict[str, Any]


def _summary(document: Document) -> Json:
    return {"id": document.id, "object": "document", "path": document.path, "chunks": len(document.chunks)}


def _reply(change: Change, body: Json) -> Json:
    return {**body, "warning": change.warning} if change.warning else body


@router.post("/documents")
async def add_documents(body: AddDocuments, service: Shared, tenant: Tenant) -> Json:
    change = Change(service, tenant)
    await change.add(as_sources(body.documents))
    data = list(map(_summary, change.stored))
    return _reply(change, {"object": "list", "data": data, "encoded": change.encoded})


@router.get("/documents")
def list_documents(
    service: Shared,
    tenant: Tenant,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[str | None, Query(max_length=MAX_LABEL_CHARACTERS)] = None,
) -> Json:
    found = service.runtime.corpus.catalogue.documents(tenant, after, limit + 1)
    page = [_summary(document) for document in found[:limit]]
    last = page[-1]["id"] if page else None
    return {"object": "list", "data": page, "has_more": len(found) > limit, "last_id": last}


@router.delete("/documents/{name:any_id}")
async def remove_document(name: str, service: Shared, tenant: Tenant) -> Json:
    change = Change(service, tenant)
    if not await change.remove(name):
        raise HTTPException(404, f"There is no document {name!r:.80}.")
    return _reply(change, {"id": name, "object": "document", "deleted": True})


@router.post("/precompute")
async def precompute(body: Precompute, service: Shared, tenant: Tenant) -> Json:
    passages, change = as_sources(body.documents), Change(service, tenant)
    await change.precompute(passages, lambda passage: passage, body.method, body.cache_salt or "")
    return {"passages": len(passages), "encoded": change.encoded}


@router.post("/forget")
async def forget(body: Forget, service: Shared, tenant: Tenant) -> Json:
    passages, change = as_sources(body.documents), Change(service, tenant)
    return _reply(change, {"passages": len(passages), "removed": await change.forget(passages)})
