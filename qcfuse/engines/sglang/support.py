"""Which SGLang, set up how, fusion runs in."""

import os
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from qcfuse.errors import EngineError

SGLANG_VERSION = "0.5.23"
"""The plugin hooks functions that are internal to SGLang, and may change in any release."""
KEY = "qcfuse"
"""Names our field in SGLang's requests, and our attribute on its objects."""

# Server arguments that change the weights, the model's code, the pool or the batch in ways that the
# plugin does not follow, each with the values that it may have.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "speculative_algorithm": (None,),
    "dllm_algorithm": (None,),
    "moe_a2a_backend": ("none",),
    "radix_cache_backend": (None,),
    "disaggregation_mode": (None, "null"),
    "kv_cache_dtype": ("auto",),
    "json_model_override_args": (None, "{}"),
    "load_format": ("auto", "safetensors"),
    "model_impl": ("auto", "sglang"),
    **dict.fromkeys(
        ("pp_size", "dp_size", "attn_dp_size", "attn_cp_size", "dcp_size", "tokenizer_worker_num"), (None, 1)
    ),
    **dict.fromkeys(
        (
            *("allow_auto_truncate", "cpu_offload_gb", "is_embedding", "lora_paths", "skip_tokenizer_init"),
            *("enable_attn_tp_input_scattered", "enable_dp_attention", "enable_flexkv", "enable_hisparse"),
            *("enable_hierarchical_cache", "enable_layernorm_sp", "enable_lmcache", "enable_lora"),
            *("enable_page_major_kv_layout", "enable_pdmux", "enable_prefill_cp", "enable_torch_compile"),
            *("enable_two_batch_overlap", "enable_unified_cache_external_linker", "enable_unified_memory"),
        ),
        (None, False, []),
    ),
}


def check_version() -> None:
    try:
        found = version("sglang")
    except PackageNotFoundError:
        found = None
    if found != SGLANG_VERSION:
        raise EngineError(
            f"The sglang engine needs SGLang {SGLANG_VERSION}, and {found or 'none'} is installed. "
            'Run `pip install ".[sglang]"` or `scripts/setup sglang` in the QCFuse checkout.'
        )


def check_arguments(server_args: Any) -> None:
    for name, allowed in _ALLOWED.items():
        if (value := getattr(server_args, name)) not in allowed:
            raise EngineError(
                f"Fusion does not work with SGLang's --{name.replace('_', '-')} ({value}). Start it without."
            )


def disk_deadline_s() -> float:
    return float(os.environ.get("QCFUSE_DISK_DEADLINE", 2))


def finds() -> bool:
    """Whether SGLang's own routes are to find passages."""
    return os.environ.get("QCFUSE_FIND", "").lower() in ("1", "true", "yes", "on")


def job_text(custom_params: Any) -> Any:
    return custom_params.get(KEY) if isinstance(custom_params, dict) else None
