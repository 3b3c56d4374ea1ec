"""The plugin's hooks. Each wraps a function of SGLang's, which it is given as `original`.

`internals._HOOKED` refers to the hooks by name, and SGLang passes some of their arguments by keyword. The
plugin keeps its state in `qcfuse*` attributes of SGLang's objects, so it lives as long as they do. The rest
of the plugin is imported only once there is work for it.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from qcfuse.engines.sglang import internals, radix_cache, support
from qcfuse.engines.sglang.support import (
    DECODE_RECOMPUTERS,
    GRAMMAR_PREFIX,
    KEY,
    find_mode_enabled,
    has_job,
    job_text,
    starts_early,
)

Original = Callable[..., Any]

_opted_out = ContextVar("opted_out", default=False)


# In the HTTP server.


async def complete(original: Original, serving: Any, request: Any, raw_request: Any) -> Any:
    """Hand a `/v1/completions` request to our endpoint if it carries a job."""
    if (text := job_text(request.custom_params)) is None:
        return await original(serving, request, raw_request)
    from qcfuse.engines.sglang.endpoint import endpoint_of

    return await endpoint_of(serving.tokenizer_manager).respond(text, raw_request)


def validate(original: Original, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    params = request.sampling_params
    if isinstance(params, dict) and job_text(params.get("custom_params")) and not hasattr(request, KEY):
        raise ValueError("QCFuse jobs are taken only on /v1/completions, where they are checked.")
    return original(manager, request, *args, **kwargs)


def arrived(original: Original, manager: Any, obj: Any, request: Any = None, **kwargs: Any) -> Any:
    """In find mode, note what the HTTP request shows: a dropped salt, or an opt-out header."""
    if find_mode_enabled():
        from qcfuse.monitoring.rollout import opts_out

        support.note_dropped_salt(request)
        _opted_out.set(opts_out(getattr(request, "headers", {})))
    return original(manager, obj, request, **kwargs)


def tokenized(original: Original, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """In find mode, look for cached passages in one of SGLang's ordinary requests."""
    result = original(manager, request, *args, **kwargs)
    if find_mode_enabled() and not hasattr(request, KEY):
        from qcfuse.engines.sglang.finding import attach_job

        attach_job(manager, request, result, opted_out=_opted_out.get())
    return result


def add_meta(
    original: Original, manager: Any, meta: Any, state: Any, info: Any, index: int, *args: Any, **kwargs: Any
) -> Any:
    """Pass the scheduler's report to the request's observer, and keep it out of ordinary replies."""
    if KEY in info and (watched := getattr(state.obj, "qcfuse_watched", None)):
        watched.take(info[KEY][index])
    if not hasattr(state.obj, KEY):  # SGLang pads our reports out to every request of the batch.
        info = {name: values for name, values in info.items() if name != KEY}
    return original(manager, meta, state, info, index, *args, **kwargs)


def responses(original: Original, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    outputs = original(manager, obj, *args, **kwargs)
    if watched := getattr(obj, "qcfuse_watched", None):
        return watched.follow(outputs, kwargs.get("state") or manager.rid_to_state[obj.rid])
    return outputs


# In the scheduler.


def load(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """Once the model has loaded, start the worker if fusion is to be ready before SGLang serves."""
    # The torch_native backend fails on latent attention, except on the MLA path, which expands no KV.
    internals.AttentionBackendRegistry.register("torch_native", lambda *_: internals.AttnForwardMethod.MLA)
    result = original(scheduler, *args, **kwargs)
    scheduler.tp_worker.model_runner.qcfuse_scheduler = scheduler
    if starts_early():
        from qcfuse.engines.sglang.scheduler import start_early

        start_early(scheduler.tp_worker.model_runner)
    return result


def grammars(
    original: Original, server_args: Any, tokenizer: Any, vocabulary: int, *args: Any, **kwargs: Any
) -> Any:
    """Route the grammars of QCFuse's requests to llguidance, and leave the others to SGLang's backend."""
    if (backend := original(server_args, tokenizer, vocabulary, *args, **kwargs)) is not None:
        from qcfuse.engines.sglang.grammars import grammar_compiler

        inner: Any = getattr(backend, "grammar_backend", backend)  # Reasoning models have a wrapper.
        guidance, default = grammar_compiler(tokenizer, vocabulary), inner.dispatch_ebnf
        inner.dispatch_ebnf = lambda text: (guidance if text.startswith(GRAMMAR_PREFIX) else default)(text)
    return backend


def size_pools(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    if starts_early():
        from qcfuse.engines.sglang.scheduler import reserve_device_memory

        reserve_device_memory(scheduler.tp_worker.model_runner)
    return original(scheduler, *args, **kwargs)


def control(original: Original, scheduler: Any, message: Any) -> Any:
    """Run a control job. It travels as a dumper message, the only kind that takes any body to every rank."""
    if message.method != KEY:
        return original(scheduler, message)
    from qcfuse.engines.sglang.scheduler import run_control_job

    report = run_control_job(scheduler.tp_worker.model_runner, message.body.get(KEY))
    reply = internals.DumperControlReqOutput(success=True, response=[{KEY: report.model_dump_json()}])
    return scheduler.send_control_output(reply, message)


def schedule(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """Form a batch, and then restore `is_mixed_chunk`, which admitting a fused request turns off."""
    was_mixed = scheduler.is_mixed_chunk
    try:
        return original(scheduler, *args, **kwargs)
    finally:
        scheduler.is_mixed_chunk = was_mixed


def _has_waiting_job(scheduler: Any) -> bool:
    return any(has_job(req) for req in (scheduler.chunked_req, *scheduler.waiting_queue) if req)


def adder_class(original: Original, scheduler: Any) -> Any:
    if not _has_waiting_job(scheduler):
        return original(scheduler)
    from qcfuse.engines.sglang.scheduler import adder_for

    return adder_for(scheduler, original(scheduler))


def finish_early(original: Original, scheduler: Any, last_batch: Any) -> bool:
    """Send the last prefill's token before a fused pass, whose probe would hold up the scheduler."""
    if original(scheduler, last_batch):
        return True
    is_active = last_batch is not None and hasattr(scheduler.tp_worker.model_runner, KEY)
    return is_active and last_batch.forward_mode.is_extend() and _has_waiting_job(scheduler)


def weights_changed(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    scheduler.tp_worker.model_runner.qcfuse = (
        "SGLang's weights were updated while it ran. Restart it to fuse."
    )
    return original(scheduler, *args, **kwargs)


def new_batch(original: Original, cls: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Attach the batch's requests to its `ForwardBatch` if `forward` will need them."""
    forward_batch = original(cls, batch, *args, **kwargs)
    if forward_batch.forward_mode.is_extend() and any(map(has_job, batch.reqs)):
        forward_batch.qcfuse = list(batch.reqs)
    if DECODE_RECOMPUTERS and any(req in DECODE_RECOMPUTERS for req in batch.reqs):
        forward_batch.qcfuse_refreshed = list(batch.reqs)
    return forward_batch


def forward(original: Original, runner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Run any refreshers, and pass a prefill batch to `scheduler.prefill` once fusion is in use."""
    if reqs := getattr(batch, "qcfuse_refreshed", None):
        from qcfuse.engines.sglang.scheduler import recompute_while_decoding

        recompute_while_decoding(runner, batch, reqs)
    if not batch.forward_mode.is_extend() or not (hasattr(batch, KEY) or hasattr(runner, KEY)):
        return original(runner, batch, *args, **kwargs)
    from qcfuse.engines.sglang.scheduler import prefill

    return prefill(runner, batch, getattr(batch, KEY, ()), partial(original, runner, batch, *args, **kwargs))


def plain_extend(
    original: Original,
    backend: Any,
    q: Any,
    k: Any,
    v: Any,
    layer: Any,
    forward_batch: Any,
    *args: Any,
    sinks: Any = None,
    **kwargs: Any,
) -> Any:
    """Add the soft cap and the attention sinks that SGLang's torch_native backend lacks."""
    run = partial(original, backend, q, k, v, layer, forward_batch, *args, **kwargs)
    if not layer.logit_cap and sinks is None:
        return run()
    from qcfuse.engines.sglang.attention import with_cap_and_sinks

    return with_cap_and_sinks(backend, layer, forward_batch, sinks, run)


plain_decode = plain_extend


# In the scheduler's radix cache.


def match(original: Original, req: Any, tree_cache: Any, token_ids: Any = None, **kwargs: Any) -> Any:
    if not has_job(req):
        return original(req, tree_cache, token_ids, **kwargs)
    return radix_cache.match(partial(original, req, tree_cache, **kwargs), req, tree_cache, token_ids)


def _publish_prefix(req: Any, tree_cache: Any) -> None:
    """Cache the exact KV before a fused request's passages, since SGLang inserts none of that request."""
    task = getattr(req, KEY, None)
    if task and task.fused and req.kv.holds_kv and radix_cache.fork_of(req) is None:
        exact = task.prompt.extent.start
        if req.kv.cache_protected_len < exact:
            tree_cache.checkpoint(req, up_to=min(exact, req.extend_end))


def checkpoint(original: Original, req: Any, tree_cache: Any) -> Any:
    _publish_prefix(req, tree_cache)
    return original(req, tree_cache)


def release(original: Original, req: Any, tree_cache: Any, *, checkpoint: bool) -> Any:
    """Before a request's KV is freed, cache what may be kept, and tell the eviction policy."""
    if checkpoint:
        _publish_prefix(req, tree_cache)
    if checkpoint and req.kv.holds_kv and req.finished():
        task, cached = getattr(req, KEY, None), None
        if task and (task.fused or radix_cache.fork_of(req) is not None):
            exact = task.prompt.extent.start
            cached = radix_cache.publish(req, tree_cache, exact) or req.origin_input_ids[:exact]
        policy = getattr(getattr(tree_cache, "tree_core", None), "eviction_strategy", None)
        if isinstance(policy, radix_cache.RadixPolicy):
            tokens = (
                [*req.origin_input_ids, *req.output_ids][: req.owned_kv_len()] if cached is None else cached
            )
            policy.see(req, list(tokens), task.prompt.roles if task else (), tree_cache.tree_core.root_node)
    return original(req, tree_cache, checkpoint=checkpoint)


def make_policy(original: Original, name: str, *args: Any, **kwargs: Any) -> Any:
    return radix_cache.RadixPolicy() if name == radix_cache.POLICY_NAME else original(name, *args, **kwargs)


def choose_tree(original: Original, name: str, params: Any) -> str:
    """Choose the Python radix tree for our eviction policy, since the Rust one runs only built-in ones."""
    return "python" if params.eviction_policy == radix_cache.POLICY_NAME else original(name, params)
