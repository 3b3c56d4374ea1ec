"""The seam, on a Transformers model."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AutoModelForCausalLM

from qcfuse.engines.last_layer import only_rows
from qcfuse.errors import ModelError
from qcfuse.fusion.seam import KV, Attend, Stopped
from qcfuse.models.spec import ModelSpec


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, qcfuse_attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    attended = qcfuse_attend(module.layer_idx, queries, KV(keys, values))
    if attended is None:
        raise Stopped
    return attended[None], None


AttentionInterface.register("qcfuse", _attention)


def without_cudnn() -> AbstractContextManager[None]:
    """SDPA prefers cuDNN on sm_90, which takes tens of milliseconds to plan for each new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _load(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Any:
    spec.weight_files()
    try:
        # Cast by the loader: a later `.to(dtype)` would round the rotary frequencies too.
        module, loading = AutoModelForCausalLM.from_pretrained(
            spec.folder,
            dtype=dtype,
            attn_implementation="qcfuse",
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

    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, module: Any = None) -> None:
        """`module` stands in for the model's own weights."""
        self.module = (module or _load(spec, device, dtype)).eval().requires_grad_(False)
        self._one_pass = threading.Lock()  # Two at once would only fight over the same cores.
        self.geometry = spec.geometry(dtype)
        self.device: torch.device = self.module.device
        self.scale: float = self.module.model.layers[0].self_attn.scaling
        self.frequencies: Tensor = self.module.model.rotary_emb.inv_freq.float()

    @torch.inference_mode()
    def run(
        self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None
    ) -> Tensor | None:
        try:
            with self._one_pass, without_cudnn(), only_rows(self.module.model.layers[-1].mlp, wanted):
                output = self.module.model(
                    input_ids=tokens[None],
                    position_ids=positions[None],
                    use_cache=False,
                    qcfuse_attend=attend,
                )
        except Stopped:
            return None
        return output.last_hidden_state[0]

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        return tensor

    def in_step(self) -> AbstractContextManager[None]:
        return nullcontext()

    @torch.inference_mode()
    def next_logits(self, hidden: Tensor | None) -> Tensor:
        """[vocabulary], float32, from the last of the hidden states of a whole pass."""
        assert hidden is not None
        return self.module.lm_head(hidden[-1:])[0].float()
