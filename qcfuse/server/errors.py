"""Errors in OpenAI's shape."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from qcfuse.errors import CallError, DocumentError, EngineError, QCFuseError, RequestError, TooLongError
from qcfuse.server.unsupported import refuse_field

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 600
_OVERFLOW = "This model's maximum context length is {} tokens, so the prompt is too long."
"""LiteLLM knows an overflow by the first half of this, and LangChain by the second."""
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "queue_full"}


def _describe_field(problem: dict[str, Any]) -> tuple[str, str | None]:
    if problem["type"] == "json_invalid":
        return "The body is not valid JSON.", None
    # Pydantic also names the branches of a union in a location, in forms such as `list[Document]`.
    field = ".".join(f"{part!s:.80}" for part in problem["loc"][1:] if "[" not in str(part))
    if not field and problem["type"] == "value_error":
        return f"The body cannot be taken: {problem['ctx']['error']}.", None
    if not field:
        return f"The body must be a JSON object, sent as application/json: {problem['msg']}.", None
    if problem["type"] == "extra_forbidden":
        return refuse_field(field), field
    return f"`{field}`: {problem['msg'].removeprefix('Value error, ').rstrip('.')}.", field


def _quotable(text: str) -> str:
    """It may quote what the caller sent, which may be long, or hold half a surrogate pair."""
    if len(text) > _LONGEST_MESSAGE:
        text = f"{text[: _LONGEST_MESSAGE // 2]} ... {text[-_LONGEST_MESSAGE // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """An HTTP status and a body."""
    field = code = None
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        status, (message, field) = 400, _describe_field(max(error.errors(), key=lambda p: len(p["loc"])))
    elif isinstance(error, TooLongError):
        status, code = 400, "context_length_exceeded"
        message = f"{error} {_OVERFLOW.format(error.tokens)}"
    elif isinstance(error, CallError):  # Clients retry a 500, and the model would write the same again.
        status, code, message = 422, "malformed_tool_call", str(error)
    elif isinstance(error, RequestError | DocumentError):
        status, message = 400, str(error)
    elif isinstance(error, QCFuseError):
        log.error("%s", error)
        status, message = 503 if isinstance(error, EngineError) else 500, str(error)
    else:
        log.error("A request failed", exc_info=error)
        status, message = 500, "The service failed. Its log has the cause."
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    body = {"message": _quotable(message), "type": kind, "param": field and _quotable(field)}
    return status, {"error": {**body, "code": code or _CODES.get(status)}}


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, getattr(error, "headers", None))
