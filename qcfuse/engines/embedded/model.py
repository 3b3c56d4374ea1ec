"""The seam, on a Transformers model."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.utils import is_peft_available

from qcfuse.engines.packed import pack_linears, packing_pays
from qcfuse.engines.tailoring import Layers
from qcfuse.errors import ModelError
from qcfuse.fusion.check import Unsupported, check_logits, checking, find_rotations, stored_frequencies
from qcfuse.fusion.seam import KV, Attend, Rotations, Stopped, Tailoring
from qcfuse.models.architecture import declared
from qcfuse.models.spec import ModelSpec

_FEATURES = {"softcap": "a soft cap", "s_aux": "sinks", "attention_mask": "a mask of its own"}
_NOT_FOR_ATTENTION = ("position_ids", "cache_position")


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    qcfuse: tuple["TransformersModel", Attend],
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    (model, attend), layer = qcfuse, module.layer_idx
    for name, given in (others | {"attention_mask": attention_mask}).items():
        if name not in _NOT_FOR_ATTENTION and (isinstance(given, Tensor) or given):
            raise Unsupported(
                f"its attention takes {_FEATURES.get(name, 'an argument')} ({name}), which ours lacks"
            )
    if not (module.is_causal if is_causal is None else is_causal):
        raise Unsupported("its attention is not causal")
    if (scaling or model.scale, sliding_window or None) != (model.scale, model.windows[layer]):
        raise Unsupported(f"layer {layer} has not the scale or the sliding window that its config gives")
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    attended = attend(layer, queries, KV(keys, values))
    if attended is None:
        raise Stopped
    return attended[None], None


AttentionInterface.register("qcfuse", _attention)


def without_cudnn() -> AbstractContextManager[None]:
    """SDPA prefers cuDNN on sm_90, which takes tens of milliseconds to plan for each new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _load(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Any:
    if spec.has_adapter and not is_peft_available():
        raise ModelError(
            f"Model {spec.name!r} has an adapter. Run `pip install peft`, or merge it into the weights."
        )
    spec.weight_files()
    try:
        # Cast by the loader: a later `.to(dtype)` would round the rotary frequencies too.
        module, loading = AutoModelForCausalLM.from_pretrained(
            spec.folder,
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
        )
        module.to(device)
    except Exception as error:  # The loader's errors have no common base.
        raise ModelError(f"Cannot load model {spec.name!r} on {device}: {error}") from error
    if missing := sorted(loading["missing_keys"]):
        raise ModelError(f"The weights of model {spec.name!r} lack {missing[0]}. Fetch them again.")
    return module


class TransformersModel:
    """Every pass, decoding included, goes through `run`, so Transformers' masks and caches are never used."""

    rank, ranks = 0, 1
    rotations: Rotations

    def __init__(self, module: Any, spec: ModelSpec, dtype: torch.dtype) -> None:
        self.module, self._decoder = module, module.get_decoder()
        self._one_pass = threading.Lock()  # Two at once would only fight over the same cores.
        self.geometry = spec.geometry(dtype)
        self.device: torch.device = module.device
        self.windows: Sequence[int | None] = spec.sliding_windows
        self.scale: float = getattr(
            self._decoder.layers[0].self_attn, "scaling", self.geometry.head_size**-0.5
        )
        self._layers = Layers.of(self._decoder, self.geometry.layers, range(self.geometry.layers))
        self._own_attention = self._decoder.config._attn_implementation  # noqa: SLF001

    @classmethod
    def load(
        cls, spec: ModelSpec, device: torch.device, dtype: torch.dtype, module: Any = None
    ) -> "TransformersModel":
        """And check that fusion can serve it. `module` stands in for the model's own weights."""
        module = (module or _load(spec, device, dtype)).eval().requires_grad_(False)
        with checking(spec.name):
            if packing_pays(module.device, dtype):
                pack_linears(module.get_decoder())
            model, vocabulary = cls(module, spec, dtype), spec.config.vocab_size
            model._decoder.set_attn_implementation("qcfuse")
            candidates = stored_frequencies(model._decoder)
            model.rotations = find_rotations(model, candidates, vocabulary, spec.context_window)
            check_logits(model, vocabulary, model.logits, model._own_logits)
        return model

    @torch.inference_mode()
    def run(
        self, tokens: Tensor, positions: Tensor, attend: Attend, tailoring: Tailoring | None = None
    ) -> Tensor | None:
        return self.run_with_gradients(tokens, positions, attend, tailoring)

    def run_with_gradients(
        self, tokens: Tensor, positions: Tensor, attend: Attend, tailoring: Tailoring | None = None
    ) -> Tensor | None:
        with self._one_pass, without_cudnn(), self._layers.tailored(tailoring), suppress(Stopped):
            output = self._decoder(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, qcfuse=(self, attend)
            )
            return output.last_hidden_state[0]
        return None

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        return tensor

    def in_step(self) -> AbstractContextManager[None]:
        return nullcontext()

    @torch.inference_mode()
    def next_logits(self, hidden: Tensor | None) -> Tensor:
        """[vocabulary], float32, from the last of the hidden states of a whole pass."""
        assert hidden is not None
        return self.logits(hidden[-1:])[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], float32."""
        logits = self.module.lm_head(hidden).float() / (declared(self.module.config, "logits_scaling") or 1)
        cap = declared(self.module.config, "final_logit_softcapping")
        return (logits / cap).tanh() * cap if cap else logits

    def _own_logits(self, tokens: Tensor, _: Attend) -> Tensor:
        self._decoder.set_attn_implementation(self._own_attention)
        with without_cudnn():
            logits = self.module(input_ids=tokens[None], use_cache=False).logits[0]
        self._decoder.set_attn_implementation("qcfuse")
        return logits
