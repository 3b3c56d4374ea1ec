"""What a request must pass before any route sees it: a key, a size limit and a place in the queue."""

import hashlib
import ipaddress
import json
from collections.abc import Mapping
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qcfuse.config import DEFAULT_TENANT
from qcfuse.errors import RequestError
from qcfuse.server.errors import error_response
from qcfuse.server.metrics import Metrics
from qcfuse.server.schemas import MAX_BODY_BYTES


def read_keys(path: Path) -> dict[str, str]:
    try:
        keys = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read the API keys in {path}: {error}") from error
    if (
        not keys
        or not isinstance(keys, dict)
        or not all(k and t and isinstance(t, str) for k, t in keys.items())
    ):
        raise RequestError(f'{path} must map each key to its tenant, as in {{"KEY": "TENANT"}}.')
    return keys


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _hashed(key: str) -> bytes:
    """Keys are looked up by hash, so that the time taken says nothing about them."""
    return hashlib.sha256(key.encode()).digest()


class Gate:
    """`places` is how many requests may be running or waiting. With no `keys`, everyone is one tenant."""

    def __init__(
        self, app: ASGIApp, keys: Mapping[str, str], places: int, local: bool, metrics: Metrics
    ) -> None:
        self._app, self._places, self._local, self._metrics = app, places, local, metrics
        self._tenants = {_hashed(key): tenant for key, tenant in keys.items()}
        self._inside = 0
        metrics.in_flight.set_function(lambda: self._inside)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        request, received = Request(scope), 0
        queued = request.method != "GET"
        too_large = HTTPException(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less at a time.")

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise too_large
            return message

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start" and queued:
                self._metrics.requests.labels(message["status"]).inc()
            await send(message)

        try:
            request.state.tenant = self._tenant(request)
            if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
                raise too_large
            if queued and self._inside >= self._places:
                raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        except HTTPException as error:
            return await error_response(error)(scope, receive, send_and_count)
        self._inside += queued
        try:
            return await self._app(scope, receive_within_limit, send_and_count)
        finally:
            self._inside -= queued

    def _tenant(self, request: Request) -> str:
        if not self._tenants:
            # A web page can reach loopback by pointing a name of its own there.
            host = request.headers.get("host", "localhost")
            name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if self._local and not is_loopback(name):
                raise HTTPException(403, "Without API keys, this service answers only to localhost.")
            return DEFAULT_TENANT
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or _hashed(key.strip()) not in self._tenants:
            raise HTTPException(
                401, "Send a valid API key as a Bearer token.", {"WWW-Authenticate": "Bearer"}
            )
        return self._tenants[_hashed(key.strip())]
