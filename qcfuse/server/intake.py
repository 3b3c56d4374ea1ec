"""Reading a request's body within its limits, and working on it only while its client stays."""

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Send

from qcfuse.server.schemas import MAX_BODY_BYTES, MAX_BODY_VALUES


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
