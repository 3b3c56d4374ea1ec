"""Errors in OpenAI's format, and which unsupported fields and routes are ignored or refused."""

import logging
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from qcfuse.errors import CallError, DocumentError, EngineError, QCFuseError, RequestError, TooLongError

log = logging.getLogger(__name__)


SGLANG_HINT = "SGLang's own server can do that, and QCFuse runs inside it: see docs/sglang.md."

_LABELS = {
    *("cache_prompt", "chat_id", "id", "keep_alive", "metadata", "prediction", "priority", "request_id"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
    *("service_tier", "session_id", "store", "user"),
    *("max_tool_calls", "summary", "generate_summary"),
}
"""Fields that are labels or hints. No value of theirs changes the answer."""
_STREAM_SWITCHES = {"include_obfuscation", "continuous_usage_stats"}
"""Switches that change only how an answer is sent. An unsupported one that is on is reported as ignored."""

# Unsupported fields that would change the answer, each with its no-op value. SGLang supports the first group.
_SGLANG_ONLY = {
    **dict.fromkeys(["min_p", "min_tokens"], 0),
    **dict.fromkeys(["echo", "ignore_eos", "no_stop_trim", "return_hidden_states"], False),
    **dict.fromkeys(["ebnf", "logit_bias", "lora_path", "regex", "stop_regex", "stop_token_ids"], None),
    **dict.fromkeys(["custom_logit_processor", "custom_params", "session_params"], None),
    "skip_special_tokens": True,
}
_UNSUPPORTED = {
    **dict.fromkeys(["best_of", "length_penalty", "n", "repeat_penalty", "tfs_z", "typical_p"], 1),
    **dict.fromkeys(["background", "enable_search", "include_stop_str_in_output", "use_beam_search"], False),
    **dict.fromkeys(["dry_multiplier", "dynatemp_range", "mirostat", "top_a", "xtc_probability"], 0),
    **dict.fromkeys(["separate_reasoning", "spaces_between_special_tokens", "stream_reasoning"], True),
    **dict.fromkeys(["kv_budget", "tenant"]),
    **{"function_call": "none", "modalities": ["text"], "truncation": "disabled", "verbosity": "medium"},
    **dict.fromkeys(
        """allowed_token_ids audio bad_words chat_template context_management conversation data_sources
        files format functions grammar guided_choice guided_grammar guided_json guided_regex images input
        instructions json_schema logits_processors max_new_tokens max_output_tokens messages moderation
        n_predict num_predict options passages previous_response_id prompt prompt_logprobs reasoning
        response_format search_parameters structural_tag structured_outputs suffix system text think
        thinking_budget tool_choice tools truncate_prompt_tokens web_search_options""".split()  # noqa: SIM905
    ),
}
_REMEDIES = {
    **dict.fromkeys(_SGLANG_ONLY, f"Leave it out. {SGLANG_HINT}"),
    **dict.fromkeys(["functions", "function_call"], "Send `tools` and `tool_choice`."),
    **dict.fromkeys(
        ["previous_response_id", "conversation"], "Nothing is stored, so send all earlier items."
    ),
    **dict.fromkeys(["guided_json", "json_schema", "structured_outputs"], "Send `response_format`."),
    "tenant": "The API key fixes the tenant.",
    "passages": "Send `documents`.",
}

_ROUTE_REMEDIES = {
    "/v1/responses/": "No response is stored. Keep its `output`, and send that in the next `input`.",
    "/v1/messages": f"Use /v1/chat/completions. For this route, {SGLANG_HINT}",
    "/generate": f"Use /v1/completions. For this route, {SGLANG_HINT}",
    "/v1/embeddings": "Keep your embedding service, or add text with /v1/documents and retrieve it here.",
    "/v1/rerank": "Keep your reranker, and send its passages as a chat's `documents`.",
    "/v1/files": "Add text with /v1/documents.",
    "/v1/vector_stores": "Add text with /v1/documents.",
    "/api/": "Set the client to an OpenAI-compatible server, with a base URL that ends in /v1.",
    **dict.fromkeys(
        ["/chat/", "/completions", "/models", "/responses", "/v1/v1/"], "End the base URL in one /v1."
    ),
}

_MAX_MESSAGE_CHARS = 600
_OVERFLOW = "This model's maximum context length is {} tokens, so the prompt is too long."
"""LiteLLM recognises a context overflow by the first half of this text, and LangChain by the second."""
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "queue_full"}


def is_no_op(field: str, value: Any) -> bool:
    """Whether an unsupported field can be dropped silently, because it is a label or has a no-op value."""
    no_op = (_SGLANG_ONLY | _UNSUPPORTED).get(field)
    no_op = False if field in _STREAM_SWITCHES else no_op
    # An empty `web_search_options` turns searching on.
    return field in _LABELS or value in (no_op, "", []) or (value == {} and field != "web_search_options")


def would_change_the_answer(field: str, known: Collection[str]) -> bool:
    """Whether an unsupported field is known to change the answer, or looks like a typo for a `known` one."""
    return field in _SGLANG_ONLY | _UNSUPPORTED or bool(
        get_close_matches(field[:80].lower(), known, 1, cutoff=0.85)
    )


def unsupported_field_message(field: str) -> str:
    name = field.rpartition(".")[2]
    no_op = (_SGLANG_ONLY | _UNSUPPORTED).get(name)
    remedy = _REMEDIES.get(
        name, "Leave it out." if name in _UNSUPPORTED else "Check its spelling, or leave it out."
    )
    return f"`{field[:80]}` is not supported{'' if no_op is None else ' with this value'}. {remedy}"


def unknown_route_message(path: str) -> str:
    remedies = (remedy for start, remedy in _ROUTE_REMEDIES.items() if path.startswith(start))
    usual = "Text is generated by /v1/chat/completions, /v1/responses and /v1/completions."
    return f"There is no route {path[:80]!r}. {next(remedies, usual)}"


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
        return unsupported_field_message(field), field
    return f"`{field}`: {problem['msg'].removeprefix('Value error, ').rstrip('.')}.", field


def _sanitise(text: str) -> str:
    """Shorten and escape a message, which may quote a long input or half a surrogate pair."""
    if len(text) > _MAX_MESSAGE_CHARS:
        text = f"{text[: _MAX_MESSAGE_CHARS // 2]} ... {text[-_MAX_MESSAGE_CHARS // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def error_status_and_body(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the JSON body for an error."""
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
    body = {"message": _sanitise(message), "type": kind, "param": field and _sanitise(field)}
    return status, {"error": {**body, "code": code or _CODES.get(status)}}


def error_response(error: Exception) -> JSONResponse:
    status, body = error_status_and_body(error)
    return JSONResponse(body, status, getattr(error, "headers", None))
