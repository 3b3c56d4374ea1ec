"""Everything that the plugin needs of SGLang beyond its public interface, and a check that it is there.

Other modules import SGLang's names from here, and each name is loaded when it is first used. Only
`cpu_platform`, which is one of SGLang's extension points, imports SGLang directly.
"""

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import PackageNotFoundError, version
from pkgutil import resolve_name
from typing import Any

from packaging.specifiers import SpecifierSet

from qcfuse.errors import EngineError

VERSIONS = "~=1.0.1"
"""Any other release may give the same names another meaning, which no check would see."""

_MANAGER = "managers.tokenizer_manager.TokenizerManager"
_SCHEDULER = "managers.scheduler.Scheduler"
_ADDER = "managers.scheduler_components.prefill_admission.PrefillAdder"
_RUNNER = "model_executor.model_runner.ModelRunner"
_PLAIN = "layers.attention.torch_native_backend.TorchNativeAttnBackend"
_BATCH = "model_executor.forward_batch_info.ForwardBatch"

# The names that can be imported from here, by their module under `sglang.srt`.
_MODULES = {
    "arg_groups.choices": "add_radix_eviction_policy_choices",
    "arg_groups.model_override_base": "resolving_view",
    "constrained.llguidance_backend": "GuidanceBackend GuidanceGrammar",
    "constrained.xgrammar_backend": "XGrammarGrammarBackend",
    "layers.layer_boundary.residual": "batch",
    "layers.logits_processor": "LogitsProcessor",
    "layers.quantization.unquant": "UnquantizedLinearMethod",
    "layers.radix_attention": "AttentionType RadixAttention",
    "managers.io_struct": """DumperControlReqInput DumperControlReqOutput GenerateReqInput
        TokenizedGenerateReqInput""",
    "mem_cache.memory_pool": "MHATokenToKVPool MLATokenToKVPool",
    "model_executor.forward_batch_info": "CaptureHiddenMode ForwardBatch ForwardMode",
    "model_executor.forward_context": "ForwardContext forward_context",
    "model_executor.model_runner": "ModelRunnerOutput",
    "models.deepseek_common.attention_backend_handler": "AttentionBackendRegistry AttnForwardMethod",
    "plugins.hook_registry": "HookRegistry HookType",
    "runtime_context": "get_forward get_parallel get_schedule get_serving",
}
_NAMES = {name: f"{module}.{name}" for module, names in _MODULES.items() for name in names.split()}

# By the name of a function in `hooks`: the SGLang function that it wraps, and the latter's first parameters.
_HOOKED = {
    "complete": (
        "entrypoints.openai.serving_completions.OpenAIServingCompletion.handle_request",
        "self request raw_request",
    ),
    "validate": (f"{_MANAGER}._validate_one_request", "self obj"),
    "arrived": (f"{_MANAGER}._init_req_state", "self obj request"),
    "tokenized": (f"{_MANAGER}._create_tokenized_object", "self obj"),
    "add_meta": (f"{_MANAGER}.update_request_meta_info", "self meta_info state customized_info index"),
    "responses": (f"{_MANAGER}._wait_one_response", "self obj request state"),
    "load": (f"{_SCHEDULER}.init_model_worker", "self"),
    "grammars": (
        "constrained.base_grammar_backend.create_grammar_backend",
        "server_args tokenizer vocab_size",
    ),
    "size_pools": (f"{_SCHEDULER}.init_memory_pools", "self"),
    "control": (f"{_SCHEDULER}.handle_dumper_control", "self recv_req"),
    "schedule": (f"{_SCHEDULER}.get_new_batch_prefill", "self"),
    "adder_class": (f"{_SCHEDULER}.get_prefill_adder_class", "self"),
    "finish_early": (f"{_SCHEDULER}.should_process_last_batch_early", "self last_batch"),
    "weights_changed": (f"{_SCHEDULER}.record_weight_version_change", "self"),
    "new_batch": (f"{_BATCH}.init_new", "batch"),
    "forward": (f"{_RUNNER}._forward_raw", "self forward_batch"),
    "plain_extend": (f"{_PLAIN}.forward_extend", "self q k v layer forward_batch"),
    "plain_decode": (f"{_PLAIN}.forward_decode", "self q k v layer forward_batch"),
    "match": ("mem_cache.common.match_kv_cache", "req tree_cache token_ids"),
    "checkpoint": ("mem_cache.common.checkpoint_kv_cache", "req tree_cache"),
    "release": ("mem_cache.common.release_kv_cache", "req tree_cache checkpoint"),
    "make_policy": ("mem_cache.utils.get_eviction_strategy", "eviction_policy"),
    "choose_tree": ("mem_cache.unified_cache.tree_core_registry.resolve_tree_core_backend", "name params"),
}

# The methods and attributes that we use, on the objects that the hooks are given.
_MEMBERS = {
    _MANAGER: """abort_request dumper_control generate_request max_req_input_len max_req_len model_config
        num_reserved_tokens rid_to_state server_args""",
    _SCHEDULER: "chunked_req feed_watchdog is_mixed_chunk send_control_output tp_worker waiting_queue",
    _ADDER: """add_chunked_req add_one_req can_run_list ceil_paged_tokens rem_chunk_tokens rem_input_tokens
        should_defer""",
    _RUNNER: """dtype lora_manager model model_config model_context prefill_attention_backend_str
        req_to_token_pool token_to_kv_pool""",
    _BATCH: """extend_logprob_start_lens_cpu extend_num_tokens extend_prefix_lens_cpu extend_seq_lens
        extend_seq_lens_cpu lora_ids return_logprob""",
    "managers.req.Req": """cache_salt cached_tokens customized_info extend_end extra_key finished
        full_untruncated_fill_ids host_hit_length kv lora_id origin_input_ids output_ids owned_kv_len
        prefix_len refresh_fill_ids sampling_params skip_radix_cache_insert""",
    _PLAIN: "_run_sdpa_forward_decode _run_sdpa_forward_extend",
    "managers.req.ReqKvInfo": "cache_protected_len holds_kv req_pool_idx",
    "mem_cache.base_prefix_cache.BasePrefixCache": "checkpoint",
    "mem_cache.memory_pool.MHATokenToKVPool": "get_kv_buffer kv_cache_layout",
    "layers.radix_attention.RadixAttention": """attn_type is_cross_attention k_scale_float layer_id logit_cap
        logit_capping_method pos_encoding_mode qk_head_dim scaling sliding_window_size use_irope v_scale_float
        xai_temperature_len""",
    "lora.lora_manager.LoRAManager": "loras prepare_lora_batch reset_lora_batch",
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    globals()[name] = found = _find(_NAMES[name])
    return found


def _find(path: str) -> Any:
    try:
        return resolve_name(f"sglang.srt.{path}")
    except (ImportError, AttributeError) as error:
        raise _changed(f"has no {path} ({error})") from error


def _changed(how: str) -> EngineError:
    return EngineError(f"This build of SGLang {how}. Install a release of SGLang{VERSIONS}.")


def _members(cls: type) -> Iterator[str]:
    """Yield a class's attribute names, including the instance attributes that its methods set."""
    for base in cls.__mro__:
        yield from (*vars(base), *inspect.get_annotations(base))
        for method in filter(inspect.isfunction, vars(base).values()):
            steps = dis.get_instructions(inspect.unwrap(method))
            yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def check_version() -> None:
    try:
        found = version("sglang")
    except PackageNotFoundError:
        found = None
    if not found or not SpecifierSet(VERSIONS).contains(found, prereleases=True):
        raise EngineError(
            f"The sglang engine needs SGLang{VERSIONS}, and {found or 'none'} is installed. "
            "Run `scripts/setup sglang` in the QCFuse checkout."
        )


def check() -> None:
    """Raise `EngineError`, naming the first part of SGLang that is not as the plugin expects."""
    check_version()
    for path in _NAMES.values():
        _find(path)
    for path, parameters in _HOOKED.values():
        expected = parameters.split()
        if (found := list(inspect.signature(_find(path)).parameters))[: len(expected)] != expected:
            raise _changed(f"has changed the parameters of {path} to ({', '.join(found)})")
    for path, names in _MEMBERS.items():
        if missing := set(names.split()).difference(_members(_find(path))):
            raise _changed(f"has no {path}.{min(missing)}")


def register(hooks: Mapping[str, Callable[..., Any]]) -> None:
    for name, (path, _) in _HOOKED.items():
        __getattr__("HookRegistry").register(
            f"sglang.srt.{path}", hooks[name], __getattr__("HookType").AROUND
        )


def require_hooks() -> None:
    """Raise `EngineError` if a hook was not applied, which SGLang itself would only log."""
    for path, _ in _HOOKED.values():
        if f"sglang.srt.{path}" not in __getattr__("HookRegistry")._patched:  # noqa: SLF001
            raise EngineError(f"SGLang did not accept the hook on {path}. Look at its log.")
