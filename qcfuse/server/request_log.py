"""An id and one log line for each request. The line holds nothing that the caller wrote, but for the id."""

import logging
import re
import uuid
from time import perf_counter
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qcfuse.generation import Generation
from qcfuse.monitoring.metrics import Metrics, method_label
from qcfuse.server.errors import error_response
from qcfuse.server.gate import PROBES

log = logging.getLogger(__name__)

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
