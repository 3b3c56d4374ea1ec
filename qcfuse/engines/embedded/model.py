"""The seam, on a Transformers model."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any
from weakref import proxy

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.utils import is_peft_available

from qcfuse.engines.embedded.mixers import Mixer, find_mixers
from qcfuse.engines.embedded.norms import fuse_norms
from qcfuse.engines.graphs import Graphs, capture
from qcfuse.engines.packed import pack_linears
from qcfuse.engines.tailoring import Layers
from qcfuse.errors import ModelError
from qcfuse.fusion.check import (
    Unsupported,
    check_logits,
    check_summaries,
    check_tokens,
    checking,
    find_rotations,
    stored_frequencies,
)
from qcfuse.fusion.packing import Folded, Latent
from qcfuse.fusion.seam import (
    KV,
    Attend,
    Geometry,
    Levels,
    Recur,
    Rotations,
    State,
    Stopped,
    Tailoring,
    Traits,
)
from qcfuse.models.architecture import attention_layers, declared
from qcfuse.models.spec import ModelSpec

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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    model, attend = qcfuse
    layer = model.numbers[module.layer_idx]
    for name, given in (others | {"attention_mask": attention_mask}).items():
        if name not in _NOT_FOR_ATTENTION and (isinstance(given, Tensor) or given):
            raise Unsupported(f"its attention takes an argument that ours lacks ({name})")
    if not (module.is_causal if is_causal is None else is_causal):
        raise Unsupported("its attention is not causal")
    if (scaling or model.scale, sliding_window or None) != (model.scale, model.windows[layer]):
        raise Unsupported(f"layer {layer} has not the scale or the sliding window that its config gives")
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    fresh, latent = KV(keys, values), getattr(module, "qcfuse_latent", None)
    if layer == len(model.traits):  # The first pass shows what each layer does.
        sinks = None if s_aux is None else s_aux.detach().float()
        model.traits.append(Traits(softcap, sinks, latent or _folding(fresh, model.geometry)))
    if isinstance(packing := model.traits[layer].packing, Folded):
        fresh = packing.keep(fresh, model.geometry)
    if (attended := attend(layer, queries, fresh)) is None:
        raise Stopped
    return (attended[..., : module.v_head_dim] if latent else attended)[None], None


def _mix(model: "TransformersModel", layer: int, mixer: Mixer, hidden_states: Tensor, **_: Any) -> Tensor:
    if model.recur:
        return model.recur(layer, hidden_states[0], mixer)[None]
    return mixer(hidden_states[0], model.blank[layer])[0][None]


def _folding(fresh: KV, geometry: Geometry) -> Folded | None:
    _, heads, size = fresh.keys.shape
    if (heads, size) == (geometry.kv_heads, geometry.head_size):
        return None
    cuts, rest = divmod(size, geometry.head_size)
    if rest or heads * cuts > geometry.kv_heads or fresh.values.shape != fresh.keys.shape:
        raise Unsupported("its KV has not the shape that its config gives")
    return Folded(heads, cuts)


@torch.no_grad()
def _keep_latent(module: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Have a layer of latent attention hand over its latent, and learn how it would have expanded that."""
    sizes = module.kv_lora_rank, module.qk_rope_head_dim
    units = torch.eye(sum(sizes), device=device, dtype=dtype)[None, None]
    expanded = module.expand_kv(*units.split(sizes, dim=-1))
    module.qcfuse_latent = Latent.of(*(half[0].transpose(0, 1) for half in expanded))
    module.expand_kv = lambda *parts: Latent.keep(torch.cat(parts, dim=-1))


AttentionInterface.register("qcfuse", _attention)


def without_cudnn() -> AbstractContextManager[None]:
    """SDPA prefers cuDNN on sm_90, which takes tens of milliseconds to plan for each new length."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _from_pretrained(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    # Cast by the loader: a later `.to(dtype)` would round the rotary frequencies too.
    options = {"dtype": dtype, "output_loading_info": True}
    config = AutoConfig.from_pretrained(spec.folder, trust_remote_code=False)
    if device.type != "cpu" or spec.has_adapter or getattr(config, "quantization_config", None):
        return AutoModelForCausalLM.from_pretrained(
            spec.folder, use_safetensors=True, device_map=device, **options
        )
    # Given a folder, the loader maps its files, which then stay in memory beside the weights that are cast
    # or packed from them. So where it needs no folder, it gets tensors that are read when their turn comes.
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in spec.weight_files()]
        weights = {name: file.get_slice(name) for file in files for name in file.offset_keys()}
        return kind.from_pretrained(None, config=config, state_dict=weights, **options)


def _load(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Any:
    if spec.has_adapter and not is_peft_available():
        raise ModelError(
            f"Model {spec.name!r} has an adapter. Run `pip install peft`, or merge it into the weights."
        )
    spec.weight_files()
    try:
        module, loading = _from_pretrained(spec, device, dtype)
    except Exception as error:  # The loader's errors have no common base.
        raise ModelError(f"Cannot load model {spec.name!r} on {device}: {error}") from error
    if missing := sorted(loading["missing_keys"]):
        raise ModelError(f"The weights of model {spec.name!r} lack {missing[0]}. Fetch them again.")
    return module


class TransformersModel:
    """Every pass, decoding included, goes through `run`, so Transformers' masks and caches are never used."""

    rank, ranks = 0, 1
    rotations: Rotations
    levels: Levels | None = None
    graphs: Graphs | None = None

    def __init__(self, module: Any, spec: ModelSpec, dtype: torch.dtype) -> None:
        self.module, self._decoder = module, module.get_decoder()
        self._one_pass = threading.Lock()  # Two at once would only fight over the same cores.
        self.geometry = spec.geometry(dtype)
        self.device: torch.device = module.device
        self.windows: Sequence[int | None] = spec.sliding_windows
        self.traits: list[Traits] = []
        self.numbers = {own: number for number, own in enumerate(attention_layers(spec.config))}
        scales = (
            own.scaling
            for own in self._decoder.modules()
            if hasattr(own, "is_causal") and hasattr(own, "scaling")
        )
        self.scale: float = next(scales, self.geometry.head_size**-0.5)
        self.blank: Sequence[State] = ()
        self.recur: Recur | None = None
        """That of the pass in hand."""
        depth = spec.config.num_hidden_layers
        self._layers = Layers.of(self._decoder, depth, range(depth) if depth == self.geometry.layers else ())

    @classmethod
    def load(
        cls, spec: ModelSpec, device: torch.device, dtype: torch.dtype, module: Any = None
    ) -> "TransformersModel":
        """And check that fusion can serve it. `module` stands in for the model's own weights."""
        module = (module or _load(spec, device, dtype)).eval().requires_grad_(False)
        with checking(spec.name):
            pack_linears(module.get_decoder())
            if device.type == "cuda":
                fuse_norms(module.get_decoder())
            model, vocabulary = cls(module, spec, dtype), spec.config.vocab_size
            expected = model._own_logits(check_tokens(vocabulary, model.device))
            model._take_over()
            candidates = stored_frequencies(model._decoder)
            model.rotations = find_rotations(model, candidates, vocabulary, spec.context_window)
            check_logits(model, vocabulary, model.logits, lambda *_: expected)
            if model.blank:
                check_summaries(model, vocabulary)
        if not model.blank:  # A hybrid runs each stretch of its rows apart, which no graph can follow.
            model.graphs = capture(model.run, model.device)
        return model

    @torch.inference_mode()
    def run(
        self, tokens: Tensor, positions: Tensor, attend: Attend, tailoring: Tailoring | None = None
    ) -> Tensor | None:
        if self.graphs and self.graphs.serve(len(tokens), tailoring):
            with self._one_pass, without_cudnn():
                return self.graphs.replay(tokens, positions, attend)
        return self.run_with_gradients(tokens, positions, attend, tailoring)

    def run_with_gradients(
        self, tokens: Tensor, positions: Tensor, attend: Attend, tailoring: Tailoring | None = None
    ) -> Tensor | None:
        with self._one_pass, without_cudnn(), self._layers.tailored(tailoring), suppress(Stopped):
            self.recur = tailoring.recur if tailoring else None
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

    @torch.inference_mode()
    def _own_logits(self, tokens: Tensor) -> Tensor:
        self._decoder.set_attn_implementation("eager")  # SDPA would leave out a soft cap.
        return self.module(input_ids=tokens[None], use_cache=False).logits[0]

    def _take_over(self) -> None:
        self._decoder.set_attn_implementation("qcfuse")
        for module in self._decoder.modules():
            if hasattr(module, "expand_kv"):
                _keep_latent(module, self.device, self.geometry.dtype)
        row = torch.zeros(1, self._decoder.config.hidden_size, device=self.device, dtype=self.geometry.dtype)
        for layer, mixer in enumerate(mixers := find_mixers(self._decoder)):
            mixer.module.forward = partial(_mix, proxy(self), layer, mixer)
        self.blank = [mixer.blank(row) for mixer in mixers]
        if len(self.blank) != self.geometry.summary[0]:
            raise Unsupported("not each of its recurrent layers has a state that we can reach")
