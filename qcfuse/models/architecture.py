"""What a model's config says about its attention, and what rules fusion out before any weight is fetched."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# The schemes whose frequencies do not depend on the prompt's length.
_MOVABLE_ROPE = ("default", "linear", "llama3", "yarn")
_SLIDING = "sliding_attention"


def declared(config: Any, name: str) -> Any:
    """A setting, or None if the model's code knows none of that name. A file may hold it all the same."""
    return getattr(config, name) if hasattr(type(config), name) else None


def rope_schemes(config: Any) -> list[dict[str, Any]]:
    """One, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [own for own in rope.values() if isinstance(own, dict)] or ([rope] if rope else [])


def sliding_windows(config: Any) -> tuple[int | None, ...]:
    kinds = declared(config, "layer_types") or [_SLIDING] * config.num_hidden_layers
    return tuple(declared(config, "sliding_window") or None if kind == _SLIDING else None for kind in kinds)


def context_window(config: Any) -> int:
    stretched = [
        int(rope["factor"] * rope.get("original_max_position_embeddings", 0))
        for rope in rope_schemes(config)
        if rope.get("rope_type") == "yarn" and rope.get("factor")
    ]
    return max([config.max_position_embeddings, *stretched])


def why_unsupported(whole: Any) -> str | None:
    """A model that passes may still fail `qcfuse.fusion.check` once it is loaded."""
    config, expected = whole.get_text_config(), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(whole.model_type)
    names = whole.architectures or [expected]
    if not expected or not any(name == expected or name.endswith("ForCausalLM") for name in names):
        return f"it is a {names[0] or whole.model_type}, not a causal language model"
    if declared(config, "kv_lora_rank"):
        return "it has multi-head latent attention (MLA)"
    if others := sorted(set(declared(config, "layer_types") or ()) - {"full_attention", _SLIDING}):
        return f"it is a hybrid, with {others[0]} layers"
    if not (schemes := rope_schemes(config)):
        return "it has no rotary positions (RoPE)"
    for rope in schemes:
        if (scheme := rope.get("rope_type", "default")) not in _MOVABLE_ROPE:
            return f"keys under {scheme!r} RoPE cannot be moved (supported: {', '.join(_MOVABLE_ROPE)})"
        if (rope.get("partial_rotary_factor") or 1) != 1:
            return "its RoPE is partial (partial_rotary_factor)"
    if getattr(config, "rope_interleaved", False) or not getattr(config, "rope_is_neox_style", True):
        return "its RoPE is interleaved"
    if not getattr(config, "is_causal", True) or declared(config, "use_bidirectional_attention"):
        return "its attention is not causal"
    return None
