"""What the plugin's processes share: environment variables, the store, and the supported SGLang options."""

import logging
import os
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from qcfuse.config import DEFAULT_STORE
from qcfuse.engines.sglang import internals
from qcfuse.store.folder import StoreFolder

log = logging.getLogger(__name__)

KEY = "qcfuse"
"""The name of QCFuse's field in SGLang's requests, and of its attribute on SGLang's objects."""
GRAMMAR_PREFIX = "// qcfuse "
"""The prefix that marks a grammar as that of a QCFuse request."""
CPU_POOL_TOKENS = 32768
DECODE_RECOMPUTERS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""The `DecodeRecomputer` of each SGLang request whose method recomputes while decoding."""

# Server arguments that change the weights, the model's code, the pool or the batch in ways that the
# plugin does not follow, each with the values that it may have.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "disaggregation_mode": (None, "null"),
    "json_model_override_args": (None, "{}"),
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"),
    "kv_canary": (None, "none"),
    "load_format": ("auto", "safetensors"),
    "model_impl": ("auto", "sglang"),
    "moe_a2a_backend": (None, "none"),
    "offload_group_size": (-1,),
    **dict.fromkeys(
        ("pp_size", "attn_dp_size", "attn_cp_size", "dcp_size", "dwdp_size", "tokenizer_worker_num"),
        (None, 1),
    ),
}
_MUST_BE_OFF = """
    speculative_algorithm dllm_algorithm radix_cache_backend allow_auto_truncate cpu_offload_gb grpc_mode
    is_embedding skip_tokenizer_init training_free_loop return_hidden_states_mode enable_amd_monokernel
    enable_attn_tp_input_scattered enable_flexkv enable_hisparse enable_kv_cache_sharding
    enable_layernorm_sp enable_lmcache enable_mis enable_nvidia_megakernel enable_page_major_kv_layout
    enable_paged_experts enable_prefill_cp enable_return_aux_hidden_states enable_return_hidden_states
    enable_return_routed_experts enable_torch_compile enable_two_batch_overlap
    enable_unified_cache_external_linker enable_unified_memory
"""
_ALLOWED |= dict.fromkeys(_MUST_BE_OFF.split(), (None, False))


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def why_unfused(server_args: Any) -> str | None:
    """If a server option rules fusion out, return a message that names it."""
    resolved = internals.resolving_view(server_args)
    for name, allowed in _ALLOWED.items():
        if (value := getattr(resolved, name, allowed[0])) not in allowed:
            return f"fusion does not work with SGLang's --{name.replace('_', '-')} ({value})"
    return "fusion does not work with SGLANG_RUST_SERVER" if _is_on("SGLANG_RUST_SERVER") else None


def disk_deadline_s() -> float:
    return float(os.environ.get("QCFUSE_DISK_DEADLINE", 2))


def find_mode_enabled() -> bool:
    """Whether find mode is on, in which cached passages are found in requests to SGLang's own routes."""
    return _is_on("QCFUSE_FIND")


def starts_early() -> bool:
    """Whether to start fusion before SGLang serves. Otherwise it starts when the first job comes."""
    return find_mode_enabled() or "QCFUSE_STORE" in os.environ


def job_text(custom_params: Any) -> Any:
    return custom_params.get(KEY) if isinstance(custom_params, dict) else None


def has_job(req: Any) -> bool:
    return bool(job_text(req.sampling_params.custom_params))


_ROUTER_FIELDS = (
    "no_stop_trim ignore_eos continue_final_message separate_reasoning stream_reasoning return_hidden_states",
    "return_text_in_logprobs log_metrics return_hidden_states background no_logs return_bytes return_entropy",
    "input store stream temperature top_p priority top_k min_p repetition_penalty",
)
"""What sglang-router always writes for a chat, `/generate` and `/v1/responses`. Completions keep the salt."""

_salt_dropped = ContextVar("salt_was_dropped", default=False)


def note_dropped_salt(raw_request: Any) -> None:
    """Note, for the current asyncio task, whether the request came through a router that drops its salt.

    sglang-router 0.3 parses a request into its own fields and writes them all out again. `cache_salt` is lost
    without a trace, but the request then has a set of fields that no client sends.
    """
    body = getattr(raw_request, "_body", b"")
    rewritten = any(all(f'"{name}":'.encode() in body for name in names.split()) for names in _ROUTER_FIELDS)
    _salt_dropped.set(rewritten and b'"cache_salt":' not in body)


def salt_was_dropped() -> bool:
    if _salt_dropped.get():
        _warn_once()
    return _salt_dropped.get()


@cache
def _warn_once() -> None:
    log.warning(
        "QCFuse: requests come through a router that drops cache_salt, so nothing is learned from them or "
        "shared between them. Use `smg launch` in place of sglang-router."
    )


def open_store(model: str | None = None) -> StoreFolder:
    """Open the worker's store, with the environment's settings. Given a `model`, create it if need be."""
    folder = StoreFolder(os.environ.get("QCFUSE_STORE", DEFAULT_STORE))
    settings = folder.settings.with_environment(os.environ)
    if model and not folder.exists():
        folder.save(settings.overridden(model=model))
    folder.settings = folder.settings.with_environment(os.environ)
    return folder
