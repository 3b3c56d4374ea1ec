"""Building the FastAPI app, with its health, metrics and model routes, and running it on Uvicorn."""

import asyncio
import signal
import socket
import time
from functools import partial
from http import HTTPStatus
from typing import Any

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.h11_impl import H11Protocol

from qcfuse.errors import EngineError, QCFuseError
from qcfuse.server import chat, documents, search
from qcfuse.server.errors import error_response, unknown_route_message
from qcfuse.server.middleware import AdmissionMiddleware, ApiKeys, RequestLogMiddleware
from qcfuse.server.service import Service, ServiceDep

_DRAIN_S = 30
_ERROR_RESPONSES: dict[int | str, Any] = {"4XX": {"description": "An error in OpenAI's shape."}}

router = APIRouter()


class TimeoutProtocol(H11Protocol):
    """Aborts a connection whose client takes over `timeout_s` to send its headers or to read a reply.

    No route can see those two waits. Aborting the connection cancels its request.
    """

    def __init__(self, *args: Any, timeout_s: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout_s = timeout_s
        self._header_timer: asyncio.TimerHandle | None = None
        self._read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # Even a few unread bytes then call `pause_writing`.
        self._start_header_timer()

    def on_response_complete(self) -> None:
        self._start_header_timer()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._read_timer = self.loop.call_later(self._timeout_s, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._read_timer:
            self._read_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._header_timer, self._read_timer)):
            timer.cancel()

    def _start_header_timer(self) -> None:
        def drop_unless_answering() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.abort()

        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = self.loop.call_later(self._timeout_s, drop_unless_answering)


@router.get("/live")
async def live() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/ready")
@router.get("/health")
def ready(service: ServiceDep) -> dict[str, str]:
    service.runtime.engine.check()
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(service: ServiceDep) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
@router.get("/v1/models/")
async def models(request: Request, service: ServiceDep) -> dict[str, Any]:
    return {"object": "list", "data": [await model(name, request, service) for name in service.names]}


@router.get("/v1/models/{name:path}")
async def model(name: str, request: Request, service: ServiceDep) -> dict[str, Any]:
    return {
        "id": service.model_name(name),
        "object": "model",
        "created": request.app.state.started,
        "owned_by": "qcfuse",
        "max_model_len": service.runtime.engine.window.tokens,
    }


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.detail == HTTPStatus.NOT_FOUND.phrase:
        error = HTTPException(404, unknown_route_message(request.scope["path"]))
    return error_response(error)


def create_app(service: Service, keys: ApiKeys, places: int, local: bool, timeout_s: float = 60) -> FastAPI:
    """Build the app. `timeout_s` is the longest wait on a client. See `AdmissionMiddleware` too."""
    app = FastAPI(title="QCFuse", docs_url=None, redoc_url=None, responses=_ERROR_RESPONSES)
    app.state.service, app.state.timeout_s, app.state.started = service, timeout_s, int(time.time())
    for routes in (router, chat.router, documents.router, search.router):
        app.include_router(routes)
    for kind in (HTTPException, RequestValidationError, QCFuseError):
        app.add_exception_handler(kind, _handle_error)
    app.add_middleware(AdmissionMiddleware, keys, places, local, timeout_s, service.metrics)
    app.add_middleware(RequestLogMiddleware, service.metrics)
    return app


def create_server(app: FastAPI) -> uvicorn.Server:
    """Build a Uvicorn server that stops by itself if the engine has died."""

    async def supervise() -> None:
        try:
            app.state.service.runtime.engine.require_alive()
        except EngineError:
            server.should_exit = True

    config = uvicorn.Config(
        app,
        http=partial(TimeoutProtocol, timeout_s=app.state.timeout_s),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=_DRAIN_S,
        callback_notify=supervise,
        timeout_notify=0,
    )
    server = uvicorn.Server(config)
    return server


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM, then let the running requests finish. Raises if the engine has died."""
    # Uvicorn raises the signal again once it has drained, which would skip our own clean-up.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)
    create_server(app).run([listener])
    app.state.service.runtime.engine.require_alive()
