"""What a request must pass before any route sees it: a key, a place in the queue, and a body in time."""

import hashlib
import ipaddress
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from qcfuse.config import DEFAULT_TENANT
from qcfuse.errors import RequestError
from qcfuse.monitoring.metrics import Metrics
from qcfuse.server.intake import read_body, run_while_connected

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
