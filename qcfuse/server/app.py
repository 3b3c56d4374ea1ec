"""Putting the service together, and running it."""

import signal
import socket
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from qcfuse.errors import QCFuseError
from qcfuse.server import chat, documents, search
from qcfuse.server.errors import error_response
from qcfuse.server.gate import Gate
from qcfuse.server.service import Service, Shared
from qcfuse.server.unsupported import refuse_route

_DRAIN_S = 30

router = APIRouter()


@router.get("/health")
def health(service: Shared) -> dict[str, str]:
    service.runtime.engine.check()
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(service: Shared) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
@router.get("/v1/models/")
async def models(request: Request, service: Shared) -> dict[str, Any]:
    return {"object": "list", "data": [await model(name, request, service) for name in service.names]}


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request, service: Shared) -> dict[str, Any]:
    return {
        "id": service.model_name(name),
        "object": "model",
        "created": request.app.state.started,
        "owned_by": "qcfuse",
        "max_model_len": service.runtime.spec.window[0],
    }


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.detail == HTTPStatus.NOT_FOUND.phrase:
        error = HTTPException(404, refuse_route(request.url.path))
    return error_response(error)


def create_app(service: Service, keys: Mapping[str, str], places: int, local: bool) -> FastAPI:
    app = FastAPI(title="QCFuse", openapi_url=None)
    app.state.service, app.state.started = service, int(time.time())
    for routes in (router, chat.router, documents.router, search.router):
        app.include_router(routes)
    for kind in (HTTPException, RequestValidationError, QCFuseError, Exception):
        app.add_exception_handler(kind, _handle)
    app.add_middleware(Gate, keys=keys, places=places, local=local, metrics=service.metrics)
    return app


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM, then let the running requests finish."""
    # Uvicorn raises the signal again once it has drained, which would skip our own clean-up.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)
    config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=_DRAIN_S)
    uvicorn.Server(config).run([listener])
