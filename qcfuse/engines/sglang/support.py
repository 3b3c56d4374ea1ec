"""How SGLang must be set up for fusion to run in it."""

import os
from typing import Any
from weakref import WeakKeyDictionary

from qcfuse.engines.sglang import internals

KEY = "qcfuse"
"""Names our field in SGLang's requests, and our attribute on its objects."""
GRAMMAR_MARK = "// qcfuse "
"""Opens the grammar of one of our requests."""
CPU_POOL_TOKENS = 32768
REFRESHERS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""By SGLang's request, if its method recomputes while decoding. Other requests decode as without us."""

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
    """The option, if there is one, under which SGLang is left to serve every request by itself."""
    resolved = internals.resolving_view(server_args)
    for name, allowed in _ALLOWED.items():
        if (value := getattr(resolved, name, allowed[0])) not in allowed:
            return f"fusion does not work with SGLang's --{name.replace('_', '-')} ({value})"
    return "fusion does not work with SGLANG_RUST_SERVER" if _is_on("SGLANG_RUST_SERVER") else None


def disk_deadline_s() -> float:
    return float(os.environ.get("QCFUSE_DISK_DEADLINE", 2))


def finds() -> bool:
    """Whether SGLang's own routes are to find passages."""
    return _is_on("QCFUSE_FIND")


def is_wanted() -> bool:
    """Whether fusion gets ready before SGLang serves. Otherwise it does so when the first job comes."""
    return finds() or "QCFUSE_STORE" in os.environ


def job_text(custom_params: Any) -> Any:
    return custom_params.get(KEY) if isinstance(custom_params, dict) else None


def has_job(req: Any) -> bool:
    return bool(job_text(req.sampling_params.custom_params))
