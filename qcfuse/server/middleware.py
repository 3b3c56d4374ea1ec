"""An id and one log line for each request. The line holds nothing that the caller wrote, but for the id."""

import hashlib
import ipaddress
import json
import logging
import re
import uuid
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

import anyio
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qcfuse.config import DEFAULT_TENANT
from qcfuse.errors import RequestError
from qcfuse.generation import Generation
from qcfuse.monitoring.metrics import Metrics, method_label
from qcfuse.server.errors import error_response
from qcfuse.server.schemas import MAX_BODY_BYTES, MAX_BODY_VALUES

log = logging.getLogger(__name__)


# Reading a request's body within its limits, and working on it only while its client stays.


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less at a time.")


def _check_values(body: bytes) -> None:
    """Counted without parsing, since parsing millions of them would hold up every other request."""
    parts = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_BODY_VALUES)
    outside_strings = b"".join(parts[::2])
    if sum(map(outside_strings.count, b",[{")) > MAX_BODY_VALUES:
        raise HTTPException(413, f"The body has over {MAX_BODY_VALUES:,} JSON values. Send less at a time.")


async def read_body(request: Request, timeout_s: float) -> bytes:
    """Raises `ClientDisconnect` if the client leaves first."""
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        with anyio.fail_after(timeout_s):
            async for piece in request.stream():
                body += piece
                _check_size(len(body))
    except TimeoutError:
        message = f"The body did not arrive within {timeout_s:g} seconds. Send less at a time."
        raise HTTPException(408, message, {"Connection": "close"}) from None
    _check_values(whole := bytes(body))
    return whole


async def run_while_connected(app: ASGIApp, request: Request, body: bytes, send: Send) -> None:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        if not unread:
            await anyio.sleep_forever()
        return unread.pop()

    async def watch() -> None:
        await request.receive()  # After the body, all that can come is the end of the connection.
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        await app(request.scope, receive, send)
        tasks.cancel_scope.cancel()


# What a request must pass before any route sees it: a key, a place in the queue, and a body in time.

PROBES = ("/live", "/ready", "/health")
"""These need no key."""

Keys = Mapping[str, str | None]
"""Each key's tenant. A key with none can only read the metrics."""


def read_keys(path: Path) -> Keys:
    try:
        keys = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read the API keys in {path}: {error}") from error
    if (
        not isinstance(keys, dict)
        or not all(key and (own is None or (own and isinstance(own, str))) for key, own in keys.items())
        or not any(keys.values())
    ):
        raise RequestError(f'{path} must map each key to its tenant, as in {{"KEY": "TENANT"}}.')
    return keys


def count_tenants(keys: Keys) -> int:
    return len(set(keys.values()) - {None}) or 1


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _hashed(key: str) -> bytes:
    """Keys are looked up by hash, so that the time taken says nothing about them."""
    return hashlib.sha256(key.encode()).digest()


class Gate:
    """`places` is how many requests may be running or waiting. With no `keys`, everyone is one tenant.

    When all are taken, a tenant that holds less than its equal share of them is still let in.
    """

    def __init__(
        self, app: ASGIApp, keys: Keys, places: int, local: bool, timeout_s: float, metrics: Metrics
    ) -> None:
        self._app, self._places, self._local, self._timeout_s = app, places, local, timeout_s
        self._tenants = {_hashed(key): tenant for key, tenant in keys.items()}
        self._share = max(places // count_tenants(keys), 1)
        self._inside: Counter[str] = Counter()
        metrics.in_flight.set_function(self._inside.total)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBES:
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        tenant = request.state.tenant = self._tenant(request)
        if tenant is None and (request.method, scope["path"]) != ("GET", "/metrics"):
            raise HTTPException(403, "This key can only read /metrics.")
        if tenant is None or request.method == "GET":
            return await self._app(scope, receive, send)
        if self._inside.total() >= self._places and self._inside[tenant] >= self._share:
            raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        self._inside[tenant] += 1
        try:
            body = await read_body(request, self._timeout_s)
            return await run_while_connected(self._app, request, body, send)
        finally:
            self._inside[tenant] -= 1

    def _tenant(self, request: Request) -> str | None:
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


# An id and one log line for each request. The line holds nothing that the caller wrote, but for the id.


_HEADER = "X-Request-ID"
_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_CLIENT_LEFT = 499


def answer_fields(stream: Generation) -> dict[str, Any]:
    """For the log line. An answer that was cut off has them too."""
    stats = stream.stats()
    return {
        "method": method_label(stats.method_used),
        **({} if stats.ratio is None else {"ratio": round(stats.ratio, 3)}),
        **({"look_alike_tokens": stats.look_alike_tokens} if stats.look_alike_tokens else {}),
        "prompt_tokens": stats.prompt_tokens,
        "cached_tokens": stream.cached_tokens,
        "recomputed_tokens": stats.recomputed_tokens,
        "completion_tokens": len(stream.taken),
        "chunk_hits": stats.chunk_hits,
        "chunk_misses": stats.chunk_misses,
        "queue_ms": round(stats.phases_ms["queue"]),
        "ttft_ms": round(stats.ttft_ms),
    }


class RequestLog:
    """The outermost layer, which answers for whatever is raised. Others add to `request.state.logged`."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given, started = Headers(scope=scope).get(_HEADER, ""), perf_counter()
        name = given if _ID.fullmatch(given) else uuid.uuid4().hex
        logged: dict[str, Any] = {}
        scope.setdefault("state", {})["logged"] = logged
        status, complete = 0, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[_HEADER] = name
            else:
                complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status:
                raise
            alone = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            await error_response(alone)(scope, receive, send_with_id)
        finally:
            # The route's pattern, since a path may hold a document's id.
            route = f"{scope['method']:.8} {getattr(scope.get('route'), 'path_format', '-')}"
            head = {"id": name, "tenant": scope["state"].get("tenant"), "route": route}
            head["status"] = status if complete else _CLIENT_LEFT
            self._record(scope, head | logged | {"total_ms": round(1000 * (perf_counter() - started))})

    def _record(self, scope: Scope, fields: dict[str, Any]) -> None:
        if scope["method"] != "GET":
            self._metrics.requests.labels(fields["status"]).inc()
        routine = scope["path"] in (*PROBES, "/metrics") and fields["status"] == 200
        log.log(logging.DEBUG if routine else logging.INFO, "request", extra={"fields": fields})
