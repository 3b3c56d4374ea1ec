"""Telling whether a request has come through a router that drops `cache_salt`.

sglang-router 0.3 reads a request into fields of its own, and writes them all out again. So the salt is gone
without a trace, but the request has a set of fields that no client sends.
"""

import logging
from contextvars import ContextVar
from functools import cache
from typing import Any

log = logging.getLogger(__name__)

_ALWAYS_WRITTEN = (
    "no_stop_trim ignore_eos continue_final_message separate_reasoning stream_reasoning return_hidden_states",
    "return_text_in_logprobs log_metrics return_hidden_states background no_logs return_bytes return_entropy",
    "input store stream temperature top_p priority top_k min_p repetition_penalty",
)
"""For a chat, `/generate` and `/v1/responses`. A completion keeps its salt."""

_dropped = ContextVar("salt_was_dropped", default=False)


def note_request(raw_request: Any) -> None:
    """For the task that serves it."""
    body = getattr(raw_request, "_body", b"")
    rewritten = any(all(f'"{name}":'.encode() in body for name in own.split()) for own in _ALWAYS_WRITTEN)
    _dropped.set(rewritten and b'"cache_salt":' not in body)


def salt_was_dropped() -> bool:
    if _dropped.get():
        _warn_once()
    return _dropped.get()


@cache
def _warn_once() -> None:
    log.warning(
        "QCFuse: requests come through a router that drops cache_salt, so nothing is learned from them or "
        "shared between them. Use `smg launch` in place of sglang-router."
    )
