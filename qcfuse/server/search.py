"""The `/v1/search` route, which retrieves chunks and generates nothing."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from qcfuse.query import DEFAULT_TOP_K, Query
from qcfuse.server.schemas import MAX_PASSAGE_CHARACTERS, MAX_PASSAGES, Body
from qcfuse.server.service import ServiceDep, TenantDep

router = APIRouter()


class Search(Body):
    query: str = Field(max_length=MAX_PASSAGE_CHARACTERS)
    top_k: int = Field(DEFAULT_TOP_K, ge=1, le=MAX_PASSAGES)
    filter: dict[str, object] | None = None
    min_score: float | None = None


@router.post("/v1/search")
async def search(body: Search, service: ServiceDep, tenant: TenantDep) -> Response:
    query = Query.of(
        body.query, top_k=body.top_k, filter=body.filter, min_score=body.min_score, tenant=tenant
    )
    async with service.workers.running(tenant):
        sources = await service.workers.call(tenant, service.runtime.search, query)
    return JSONResponse({"object": "list", "data": [vars(source) for source in sources]})
