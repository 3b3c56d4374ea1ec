"""Following up a request that a rollout answered with full prefill: learning from it, and shadow prefill."""

import asyncio
import json
import logging
from dataclasses import replace
from functools import partial
from time import perf_counter

from qcfuse.generation import Generation
from qcfuse.monitoring.audits import ShadowPrefill
from qcfuse.outputs import TokenOutput
from qcfuse.query import Query
from qcfuse.request import Request
from qcfuse.server.service import Service
from qcfuse.utils.hashing import digest
from qcfuse.utils.trace import Trace

log = logging.getLogger(__name__)

_tasks: set[asyncio.Task[None]] = set()
"""The running tasks. The event loop holds only weak references to them."""


def conversation_hash(query: Query) -> str:
    """Identify a conversation by a hash of its raw prompt, or of its messages up to the user's first."""
    first = next((index for index, message in enumerate(query.messages) if message["role"] == "user"), 0)
    opening = query.messages[: first + 1] if query.raw is None else query.raw
    return digest(query.tenant, query.salt, json.dumps(opening, sort_keys=True, default=str))


def learn_from_exact(service: Service, query: Query, exact: Generation) -> None:
    """Let the cache learn from the request, and in shadow mode offer it to be fused in spare time."""
    _tasks.add(task := asyncio.create_task(_learn_and_shadow(service, query, exact)))
    task.add_done_callback(_on_done)


def _on_done(task: asyncio.Task[None]) -> None:
    _tasks.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.warning("Nothing was learned from an exact request: %s", error)


async def _learn_and_shadow(service: Service, query: Query, exact: Generation) -> None:
    runtime, tenant = service.runtime, query.tenant

    def learn() -> Request | None:
        if runtime.remover.epoch(tenant) != exact.request.epoch:
            return None
        passages = exact.sources if query.context == "retrieve" else None
        request, _ = runtime.request(replace(query, passages=passages, on_miss="background"), Trace())
        runtime.finder.learn()
        if request.selector and not request.prompt.find_mode and request.epoch == exact.request.epoch:
            runtime.engine.encode_later(request.prompt.chunks, request.encode_params)
        return request

    def shadow_prefill(request: Request) -> ShadowPrefill | None:
        if runtime.remover.epoch(tenant) != request.epoch:
            return None
        started, steps = perf_counter(), runtime.engine.generate(request, Trace())
        first, seconds = next(steps), perf_counter() - started
        steps.close()
        assert isinstance(first, TokenOutput) and first.prefill
        return ShadowPrefill(first.prefill, seconds)

    if (request := await service.workers.call(tenant, learn)) and service.rollout.shadows:
        assert exact.answer
        timed = partial(service.workers.audit, tenant, shadow_prefill)
        service.auditor.shadow(request, exact.answer.token_ids, timed, partial(service.compare, tenant))
