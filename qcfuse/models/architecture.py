"""Reading a model's attention design from its config, and refusing it before any weights are fetched."""

from statistics import fmean
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# Cached keys can be moved only under RoPE schemes whose frequencies do not depend on the prompt's length.
_MOVABLE_ROPE = ("default", "linear", "llama3", "yarn", "proportional")
_SLIDING, _RECURRENT = "sliding_attention", "linear_attention"
_ATTENDING = ("full_attention", _SLIDING)
_KNOWN = {*_ATTENDING, _RECURRENT, "mlp", "moe"}
# The config's names for the head count, head size, key groups, key size and convolution width. The first
# line is for the gated delta rule, and the others for two kinds of Mamba-2.
_RECURRENT_SETTINGS = (
    "linear_num_value_heads linear_value_head_dim linear_num_key_heads linear_key_head_dim "
    "linear_conv_kernel_dim",
    "mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state mamba_d_conv",
    "mamba_num_heads mamba_head_dim n_groups ssm_state_size conv_kernel",
)


def declared(config: Any, name: str) -> Any:
    """A config setting, or None if the config's class does not declare it, even if the file has it."""
    return getattr(config, name) if hasattr(type(config), name) else None


def rope_schemes(config: Any) -> list[dict[str, Any]]:
    """The config's RoPE parameters: one set, one for each type of layer, or none."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [scheme for scheme in rope.values() if isinstance(scheme, dict)] or ([rope] if rope else [])


def _layer_types(config: Any) -> list[str]:
    kinds = declared(config, "layer_types") or declared(config, "layers_block_type")
    return kinds or [_SLIDING] * config.num_hidden_layers


def attention_layers(config: Any) -> list[int]:
    """The indices of the layers that have attention. Fusion counts only these as layers."""
    return [number for number, kind in enumerate(_layer_types(config)) if kind in _ATTENDING]


def sliding_windows(config: Any) -> tuple[int | None, ...]:
    kinds = (kind for kind in _layer_types(config) if kind in _ATTENDING)
    return tuple(declared(config, "sliding_window") or None if kind == _SLIDING else None for kind in kinds)


def summary_shape(config: Any) -> tuple[int, int]:
    """The value of `KVSpec.summary`. Its length is 0 if the recurrent layers are of an unknown kind."""
    layers = _layer_types(config).count(_RECURRENT)
    for names in _RECURRENT_SETTINGS if layers else ():
        if all(sizes := [declared(config, name) for name in names.split()]):
            heads, size, groups, key_size, width = sizes
            kept = heads * key_size**2 if names is _RECURRENT_SETTINGS[0] else heads
            return layers, (heads * size + 2 * groups * key_size) * width + heads * size * key_size + kept
    return layers, 0


def kv_shape(config: Any) -> tuple[int, int]:
    """The number and size of KV heads as stored, the same at every layer. See `KVLayout`."""
    if rank := declared(config, "kv_lora_rank"):
        return 1, (rank + config.qk_rope_head_dim) // 2
    shapes = [
        (getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads, _head_size(layer))
        for layer in _layer_configs(config)
    ]
    size = min(size for _, size in shapes)
    return max(heads * width // size for heads, width in shapes), size


def query_width(config: Any) -> int:
    """The number of query heads times their size, averaged over the layers."""
    return round(fmean(layer.num_attention_heads * _head_size(layer) for layer in _layer_configs(config)))


def _head_size(config: Any) -> int:
    if declared(config, "kv_lora_rank"):
        return config.qk_nope_head_dim + config.qk_rope_head_dim
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _layer_configs(config: Any) -> list[Any]:
    """A config for each layer if the layers differ, or else just the model's."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def context_window(config: Any) -> int:
    stretched = [
        int(rope["factor"] * rope.get("original_max_position_embeddings", 0))
        for rope in rope_schemes(config)
        if rope.get("rope_type") == "yarn" and rope.get("factor")
    ]
    return max([config.max_position_embeddings, *stretched])


def why_unsupported(whole: Any) -> str | None:
    """Why fusion cannot serve this config, or None. `qcfuse.fusion.compatibility` checks more on loading."""
    config, expected = whole.get_text_config(), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(whole.model_type)
    names = whole.architectures or [expected]
    if not expected or not any(name == expected or name.endswith("ForCausalLM") for name in names):
        return f"it is a {names[0] or whole.model_type}, not a causal language model"
    if declared(config, "index_topk"):
        return "its attention reads only the keys that an indexer picks"
    if others := sorted(set(_layer_types(config)) - _KNOWN):
        return f"it has {others[0]} layers"
    recurrent, numbers = summary_shape(config)
    if recurrent and not numbers:
        return "its recurrent layers are neither Mamba-2 nor the gated delta rule"
    if not attention_layers(config):
        return "it has no attention layer"
    if not (schemes := rope_schemes(config)) and not recurrent:  # A hybrid can do without RoPE.
        return "it has no rotary positions (RoPE)"
    for rope in schemes:
        if (scheme := rope.get("rope_type", "default")) not in _MOVABLE_ROPE:
            return f"keys under {scheme!r} RoPE cannot be moved (supported: {', '.join(_MOVABLE_ROPE)})"
    both_ways = declared(config, "use_bidirectional_attention")
    if not getattr(config, "is_causal", True) or (both_ways and both_ways != "vision"):
        return "its attention is not causal"
    return None
