"""Where the plugin meets SGLang. Each hook wraps one function, and passes on all that is not a job.

State hangs on SGLang's own objects, as their `qcfuse` attribute, and so lives and dies with them.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from qcfuse.engines.sglang import chats, radix, routers
from qcfuse.engines.sglang.support import KEY, finds, job_text

Original = Callable[..., Any]


async def _complete(original: Original, serving: Any, request: Any, raw_request: Any) -> Any:
    if (text := job_text(request.custom_params)) is None:
        return await original(serving, request, raw_request)
    from qcfuse.engines.sglang.endpoint import endpoint_of

    return await endpoint_of(serving.tokenizer_manager).respond(text, raw_request)


def _validate(original: Original, manager: Any, request: Any, input_ids: Any) -> Any:
    params = request.sampling_params
    if isinstance(params, dict) and job_text(params.get("custom_params")) and not hasattr(request, KEY):
        raise ValueError("QCFuse jobs are taken only on /v1/completions, where they are checked.")
    return original(manager, request, input_ids)


def _arrived(original: Original, manager: Any, request: Any, raw_request: Any = None) -> Any:
    if finds():
        routers.note_request(raw_request)
    return original(manager, request, raw_request)


def _tokenized(original: Original, manager: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    tokenized = original(manager, request, *args, **kwargs)
    if finds() and not hasattr(request, KEY):
        from qcfuse.engines.sglang.finding import attach_job

        attach_job(manager, request, tokenized)
    return tokenized


def _add_meta(
    original: Original, manager: Any, meta: Any, state: Any, info: Any, index: int, *args: Any, **kwargs: Any
) -> Any:
    if KEY in info and (found := getattr(state.obj, "qcfuse_found", None)):
        from qcfuse.engines.sglang.finding import queue_misses

        queue_misses(manager, found, info[KEY][index])
    if not hasattr(state.obj, KEY):  # SGLang pads our reports out to every request of the batch.
        info = {name: values for name, values in info.items() if name != KEY}
    return original(manager, meta, state, info, index, *args, **kwargs)


def _new_batch(original: Original, cls: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    forward_batch = original(cls, batch, *args, **kwargs)
    if forward_batch.forward_mode.is_extend() and any(
        job_text(req.sampling_params.custom_params) for req in batch.reqs
    ):
        forward_batch.qcfuse = list(batch.reqs)
    return forward_batch


def _forward(original: Original, runner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    # A worker that has been given a store gets ready in SGLang's own warm-up pass, before it serves.
    starting = (
        not hasattr(runner, KEY)
        and ("QCFUSE_STORE" in os.environ or finds())
        and batch.forward_mode.is_extend()
    )
    if not hasattr(batch, KEY) and not starting:
        return original(runner, batch, *args, **kwargs)
    from sglang.srt.plugins.hook_registry import HookRegistry

    from qcfuse.engines.sglang.batch import forward

    if missing := HOOKS.keys() - HookRegistry._patched:  # noqa: SLF001
        runner.qcfuse = f"SGLang did not accept the hook on {min(missing)}. Look at its log."
    return forward(runner, batch, getattr(batch, KEY, ()), lambda: original(runner, batch, *args, **kwargs))


def _match(original: Original, req: Any, tree_cache: Any, token_ids: Any = None, **kwargs: Any) -> Any:
    if not job_text(req.sampling_params.custom_params):
        return original(req, tree_cache, token_ids, **kwargs)
    return chats.match(partial(original, req, tree_cache, **kwargs), req, tree_cache, token_ids)


def _publish_prefix(req: Any, tree_cache: Any) -> None:
    """A fused request is barred from the radix cache, but what stands before its passages is exact."""
    task = getattr(req, KEY, None)
    if task and task.fused and req.kv.holds_kv and chats.fork_of(req) is None:
        exact = task.request.prompt.extent.start
        if req.kv.cache_protected_len < exact:
            tree_cache.checkpoint(req, up_to=min(exact, req.extend_end))


def _checkpoint(original: Original, req: Any, tree_cache: Any) -> Any:
    _publish_prefix(req, tree_cache)
    return original(req, tree_cache)


def _release(original: Original, req: Any, tree_cache: Any, *, checkpoint: bool) -> Any:
    if checkpoint:
        _publish_prefix(req, tree_cache)
    if checkpoint and req.kv.holds_kv and req.finished():
        task, left = getattr(req, KEY, None), None
        if task and (task.fused or chats.fork_of(req) is not None):
            exact = task.request.prompt.extent.start
            left = chats.publish(req, tree_cache, exact) or req.origin_input_ids[:exact]
        policy = getattr(getattr(tree_cache, "tree_core", None), "eviction_strategy", None)
        if isinstance(policy, radix.RadixPolicy):
            tokens = [*req.origin_input_ids, *req.output_ids][: req.owned_kv_len()] if left is None else left
            policy.see(
                req, list(tokens), task.request.prompt.roles if task else (), tree_cache.tree_core.root_node
            )
    return original(req, tree_cache, checkpoint=checkpoint)


def _make_policy(original: Original, name: str, *args: Any, **kwargs: Any) -> Any:
    return radix.RadixPolicy() if name == radix.NAME else original(name, *args, **kwargs)


def _choose_tree(original: Original, name: str, params: Any) -> str:
    """The tree that is written in Rust runs only its own policies."""
    return "python" if params.eviction_policy == radix.NAME else original(name, params)


def _weights_changed(original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    scheduler.tp_worker.model_runner.qcfuse = (
        "SGLang's weights were updated while it ran. Restart it to fuse."
    )
    return original(scheduler, *args, **kwargs)


HOOKS: dict[str, Original] = {
    f"sglang.srt.{target}": hook
    for target, hook in (
        ("entrypoints.openai.serving_completions.OpenAIServingCompletion.handle_request", _complete),
        ("managers.tokenizer_manager.TokenizerManager._validate_one_request", _validate),
        ("managers.tokenizer_manager.TokenizerManager._init_req_state", _arrived),
        ("managers.tokenizer_manager.TokenizerManager._create_tokenized_object", _tokenized),
        ("managers.tokenizer_manager.TokenizerManager.update_request_meta_info", _add_meta),
        ("model_executor.forward_batch_info.ForwardBatch.init_new", _new_batch),
        ("model_executor.model_runner.ModelRunner.forward", _forward),
        ("mem_cache.common.match_kv_cache", _match),
        ("mem_cache.common.checkpoint_kv_cache", _checkpoint),
        ("mem_cache.common.release_kv_cache", _release),
        ("mem_cache.utils.get_eviction_strategy", _make_policy),
        ("mem_cache.unified_cache.tree_core_registry.resolve_tree_core_backend", _choose_tree),
        ("managers.scheduler.Scheduler.record_weight_version_change", _weights_changed),
    )
}
