"""The layers around the routes: the request log outermost, and then API keys and backpressure."""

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

HEALTH_ROUTES = ("/live", "/ready", "/health")
"""The health routes, which need no API key."""
ApiKeys = Mapping[str, str | None]
"""Maps each API key to its tenant. A key with no tenant can only read the metrics."""

_ID_HEADER = "X-Request-ID"
_VALID_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_CLIENT_CLOSED_STATUS = 499


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less at a time.")


def _check_values(body: bytes) -> None:
    """Limit the number of JSON values without parsing, since parsing millions would stall other requests."""
    parts = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * MAX_BODY_VALUES)
    outside_strings = b"".join(parts[::2])
    if sum(map(outside_strings.count, b",[{")) > MAX_BODY_VALUES:
        raise HTTPException(413, f"The body has over {MAX_BODY_VALUES:,} JSON values. Send less at a time.")


async def read_body(request: Request, timeout_s: float) -> bytes:
    """Read a body within the limits on size and time. Raises `ClientDisconnect` if the client leaves."""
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
    """Run `app` on a body that has been read already, and cancel it if the client disconnects."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        if not unread:
            await anyio.sleep_forever()
        return unread.pop()

    async def watch() -> None:
        await request.receive()  # After the body, the only possible message is a disconnect.
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        await app(request.scope, receive, send)
        tasks.cancel_scope.cancel()


def read_keys(path: Path) -> ApiKeys:
    try:
        keys = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read the API keys in {path}: {error}") from error
    if (
        not isinstance(keys, dict)
        or not all(key and (name is None or (name and isinstance(name, str))) for key, name in keys.items())
        or not any(keys.values())
    ):
        raise RequestError(f'{path} must map each key to its tenant, as in {{"KEY": "TENANT"}}.')
    return keys


def count_tenants(keys: ApiKeys) -> int:
    return len(set(keys.values()) - {None}) or 1


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _hashed(key: str) -> bytes:
    """Hash a key for look-up, so that the look-up's timing reveals nothing about the keys."""
    return hashlib.sha256(key.encode()).digest()


class AdmissionMiddleware:
    """Checks a request's API key, admits it or answers 429, and reads its body before any route runs.

    `places` requests may be running or waiting. Beyond that, a tenant is admitted only if it has less than
    its equal share of them. With no `keys`, all callers are one tenant, and `local` requires a loopback Host
    header.
    """

    def __init__(
        self, app: ASGIApp, keys: ApiKeys, places: int, local: bool, timeout_s: float, metrics: Metrics
    ) -> None:
        self._app, self._capacity, self._local, self._timeout_s = app, places, local, timeout_s
        self._tenants = {_hashed(key): tenant for key, tenant in keys.items()}
        self._fair_share = max(places // count_tenants(keys), 1)
        self._in_flight: Counter[str] = Counter()
        metrics.in_flight.set_function(self._in_flight.total)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in HEALTH_ROUTES:
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        tenant = request.state.tenant = self._authenticate(request)
        if tenant is None and (request.method, scope["path"]) != ("GET", "/metrics"):
            raise HTTPException(403, "This key can only read /metrics.")
        if tenant is None or request.method == "GET":
            return await self._app(scope, receive, send)
        if self._in_flight.total() >= self._capacity and self._in_flight[tenant] >= self._fair_share:
            raise HTTPException(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})
        self._in_flight[tenant] += 1
        try:
            body = await read_body(request, self._timeout_s)
            return await run_while_connected(self._app, request, body, send)
        finally:
            self._in_flight[tenant] -= 1

    def _authenticate(self, request: Request) -> str | None:
        if not self._tenants:
            # Prevent DNS rebinding, where a web page points its own host name at loopback.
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


def answer_fields(stream: Generation) -> dict[str, Any]:
    """An answer's fields for the request's log line. They are there even if the answer was cut off."""
    stats = stream.stats()
    return {
        "method": method_label(stats.method_used),
        **({} if stats.ratio is None else {"ratio": round(stats.ratio, 3)}),
        **({"look_alike_tokens": stats.look_alike_tokens} if stats.look_alike_tokens else {}),
        "prompt_tokens": stats.prompt_tokens,
        "cached_tokens": stream.cached_tokens,
        "recomputed_tokens": stats.recomputed_tokens,
        "completion_tokens": len(stream.generated),
        "chunk_hits": stats.chunk_hits,
        "chunk_misses": stats.chunk_misses,
        "queue_ms": round(stats.phases_ms["queue"]),
        "ttft_ms": round(stats.ttft_ms),
    }


class RequestLogMiddleware:
    """Gives each request an id and one log line, and turns any uncaught error into a response.

    Routes add fields to `request.state.logged`. Apart from the id, the line holds nothing that the caller
    wrote.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given, started = Headers(scope=scope).get(_ID_HEADER, ""), perf_counter()
        request_id = given if _VALID_ID.fullmatch(given) else uuid.uuid4().hex
        logged: dict[str, Any] = {}
        scope.setdefault("state", {})["logged"] = logged
        status, complete = 0, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, complete
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[_ID_HEADER] = request_id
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
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            await error_response(cause)(scope, receive, send_with_id)
        finally:
            # Log the route's pattern, since a path may hold a document's id.
            route = f"{scope['method']:.8} {getattr(scope.get('route'), 'path_format', '-')}"
            head = {"id": request_id, "tenant": scope["state"].get("tenant"), "route": route}
            head["status"] = status if complete else _CLIENT_CLOSED_STATUS
            self._record(scope, head | logged | {"total_ms": round(1000 * (perf_counter() - started))})

    def _record(self, scope: Scope, fields: dict[str, Any]) -> None:
        if scope["method"] != "GET":
            self._metrics.requests.labels(fields["status"]).inc()
        routine = scope["path"] in (*HEALTH_ROUTES, "/metrics") and fields["status"] == 200
        log.log(logging.DEBUG if routine else logging.INFO, "request", extra={"fields": fields})
