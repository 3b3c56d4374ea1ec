"""The model interface (`qcfuse.fusion.interface.Model`) on a Transformers model.

The model keeps its own code. QCFuse registers an attention implementation that calls the pass's
`AttentionFn`, and replaces the `forward` of each recurrent layer of a hybrid model.
"""

import inspect
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any
from weakref import proxy

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    Cache,
)
from transformers.cache_utils import LinearAttentionCacheLayerMixin
from transformers.utils import is_peft_available

from qcfuse.engines.cuda_graphs import CudaGraphs, try_capture_graphs
from qcfuse.engines.forward_hooks import LayerHooks
from qcfuse.engines.packed_linear import pack_linears
from qcfuse.errors import ModelError
from qcfuse.fusion.attention import FoldedLayout, LatentLayout
from qcfuse.fusion.compatibility import (
    Unsupported,
    check_logits,
    check_summaries,
    find_rope_params,
    refuse_model_on_error,
    sample_tokens,
    stored_frequencies,
)
from qcfuse.fusion.interface import (
    KV,
    AttentionFn,
    AttentionOptions,
    ForwardOptions,
    ForwardStopped,
    KVSpec,
    QuantScales,
    RecurrentFn,
    RecurrentState,
    RopeParams,
)
from qcfuse.models.architecture import attention_layers, declared
from qcfuse.models.spec import ModelSpec

_MIN_SCAN_BLOCK, _MAX_SCAN_BLOCK = 8, 64
_IGNORED_ARGUMENTS = ("position_ids", "cache_position")


def _as_torch_norm(module: nn.Module) -> nn.RMSNorm | None:
    """Return an equivalent `nn.RMSNorm`, or None. Some norms add one to their weight, or take a gate."""
    weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
    if weight is None or epsilon is None or len(inspect.signature(module.forward).parameters) != 1:
        return None
    norm = nn.RMSNorm(weight.shape, epsilon, device="meta")
    norm.weight = weight
    rows = torch.linspace(-1, 3, 2 * weight.numel()).view(2, *weight.shape).to(weight)
    return norm if torch.allclose(norm(rows), module(rows), rtol=4 * torch.finfo(weight.dtype).eps) else None


def fuse_norms(module: nn.Module) -> None:
    """Replace Transformers' RMS norms, which take eight kernels on a GPU, with PyTorch's."""
    for name, child in list(module.named_modules()):
        if norm := _as_torch_norm(child):
            module.set_submodule(name, norm)


class _CacheLayer(LinearAttentionCacheLayerMixin):
    """Holds a recurrent layer's state for one call. Transformers' cache would overwrite it in place."""

    def __init__(self, state: RecurrentState | None) -> None:
        super().__init__()
        if state:
            self.conv_states[0], self.recurrent_states[0] = (part[None] for part in state)
            self.has_previous_state[0] = True

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """There is nothing to allocate, since each update makes a new tensor."""

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        if (before := self.conv_states[0]) is None:
            before = inputs.new_zeros((*inputs.shape[:2], conv_kernel_size))
        whole = torch.cat([before, inputs], dim=-1)
        self.conv_states[0] = whole[..., -conv_kernel_size:].clone()
        return whole

    def update_recurrent_state(self, memory: Tensor, *_: Any, **__: Any) -> Tensor:
        self.recurrent_states[0] = memory
        return memory


class Mixer:
    """A recurrent layer as a `MixerFn`. It saves the module's `forward`, which is then replaced."""

    def __init__(self, module: Any) -> None:
        self.module, self._forward = module, module.forward

    def __call__(self, rows: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState]:
        if state and (len(rows) == 1 or torch.is_grad_enabled()):  # The one-token step works in place.
            state = RecurrentState(state.tail.clone(), state.memory.clone())
        layer, options = _CacheLayer(state), dict[str, int]()
        if not rows.is_cuda:  # The scan pads the rows to whole blocks, whose cost is quadratic in size.
            block = min(max(_MIN_SCAN_BLOCK, len(rows)), _MAX_SCAN_BLOCK)
            (vars(self.module) if hasattr(self.module, "chunk_size") else options)["chunk_size"] = block
        cache = Cache(layers=[layer] * (self.module.layer_idx + 1))
        output = self._forward(rows[None], cache, **options)  # The cache's keyword differs by release.
        return output[0], RecurrentState(layer.conv_states[0][0], layer.recurrent_states[0][0])

    def initial_state(self, row: Tensor) -> RecurrentState:
        return RecurrentState(*map(torch.zeros_like, self(row, None)[1]))


def find_mixers(decoder: nn.Module) -> list[Mixer]:
    """Find the recurrent layers by their short convolution, which Mamba-2 and the gated delta rule have."""
    return [Mixer(module) for module in decoder.modules() if hasattr(module, "conv1d")]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    qcfuse: tuple["TransformersModel", AttentionFn],
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The attention that Transformers calls. It refuses what fusion lacks, and calls the `AttentionFn`."""
    model, attend = qcfuse
    layer = model.layer_numbers[module.layer_idx]
    for name, given in (others | {"attention_mask": attention_mask}).items():
        if name not in _IGNORED_ARGUMENTS and (isinstance(given, Tensor) or given):
            raise Unsupported(f"its attention takes an argument that ours lacks ({name})")
    if not (module.is_causal if is_causal is None else is_causal):
        raise Unsupported("its attention is not causal")
    if (scaling or model.scale, sliding_window or None) != (model.scale, model.windows[layer]):
        raise Unsupported(f"layer {layer} has not the scale or the sliding window that its config gives")
    queries, keys, values = (part[0].transpose(0, 1) for part in (query, key, value))
    fresh, latent = KV(keys, values), getattr(module, "qcfuse_latent", None)
    if layer == len(model.attention_options):  # The first pass shows what each layer does.
        sinks = None if s_aux is None else s_aux.detach().float()
        model.attention_options.append(
            AttentionOptions(softcap, sinks, latent or _folding(fresh, model.kv_spec))
        )
    if isinstance(kv_layout := model.attention_options[layer].kv_layout, FoldedLayout):
        fresh = kv_layout.keep(fresh, model.kv_spec)
    if (attended := attend(layer, queries, fresh)) is None:
        raise ForwardStopped
    return (attended[..., : module.v_head_dim] if latent else attended)[None], None


def _recurrent_forward(
    model: "TransformersModel", layer: int, mixer: Mixer, hidden_states: Tensor, **_: Any
) -> Tensor:
    if model.recur:
        return model.recur(layer, hidden_states[0], mixer)[None]
    return mixer(hidden_states[0], model.initial_states[layer])[0][None]


def _folding(fresh: KV, kv_spec: KVSpec) -> FoldedLayout | None:
    """Say how to fold a layer's KV heads into the shape of `kv_spec`, or return None if they have it."""
    _, heads, size = fresh.keys.shape
    if (heads, size) == (kv_spec.kv_heads, kv_spec.head_size):
        return None
    cuts, rest = divmod(size, kv_spec.head_size)
    if rest or heads * cuts > kv_spec.kv_heads or fresh.values.shape != fresh.keys.shape:
        raise Unsupported("its KV has not the shape that its config gives")
    return FoldedLayout(heads, cuts)


@torch.no_grad()
def _keep_latent(module: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Make a latent attention (MLA) layer pass on its latent unexpanded, and record how it would expand."""
    sizes = module.kv_lora_rank, module.qk_rope_head_dim
    units = torch.eye(sum(sizes), device=device, dtype=dtype)[None, None]
    expanded = module.expand_kv(*units.split(sizes, dim=-1))
    module.qcfuse_latent = LatentLayout.of(*(half[0].transpose(0, 1) for half in expanded))
    module.expand_kv = lambda *parts: LatentLayout.keep(torch.cat(parts, dim=-1))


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
    # or packed from them. So where it needs no folder, it gets lazy tensors that are read one at a time.
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config = config if isinstance(config, model_class.config_class) else config.get_text_config()
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in spec.weight_files()]
        weights = {name: file.get_slice(name) for file in files for name in file.offset_keys()}
        return model_class.from_pretrained(None, config=config, state_dict=weights, **options)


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
    """A Transformers model as a `Model`. Even decoding uses `run`, and not Transformers' masks or caches."""

    rank, ranks = 0, 1
    rope_params: RopeParams
    quant_scales: QuantScales | None = None
    graphs: CudaGraphs | None = None

    def __init__(self, module: Any, spec: ModelSpec, dtype: torch.dtype) -> None:
        self.module, self._decoder = module, module.get_decoder()
        self._pass_lock = threading.Lock()  # Two passes at once would only compete for the same cores.
        self.kv_spec = spec.kv_spec(dtype)
        self.device: torch.device = module.device
        self.windows: Sequence[int | None] = spec.sliding_windows
        self.attention_options: list[AttentionOptions] = []
        self.layer_numbers = {layer_idx: n for n, layer_idx in enumerate(attention_layers(spec.config))}
        """Maps Transformers' `layer_idx` to the layer's number among the attention layers."""
        scales = (
            m.scaling for m in self._decoder.modules() if hasattr(m, "is_causal") and hasattr(m, "scaling")
        )
        self.scale: float = next(scales, self.kv_spec.head_size**-0.5)
        self.initial_states: Sequence[RecurrentState] = ()
        self.is_hybrid = False
        self.recur: RecurrentFn | None = None
        """The `RecurrentFn` of the pass that is running."""
        depth = spec.config.num_hidden_layers
        self._layers = LayerHooks.of(
            self._decoder, depth, range(depth) if depth == self.kv_spec.layers else ()
        )

    @classmethod
    def load(
        cls, spec: ModelSpec, device: torch.device, dtype: torch.dtype, module: Any = None
    ) -> "TransformersModel":
        """Load the model, and check that fusion can serve it. A given `module` is used instead of loading."""
        module = (module or _load(spec, device, dtype)).eval().requires_grad_(False)
        with refuse_model_on_error(spec.name):
            pack_linears(module.get_decoder())
            if device.type == "cuda":
                fuse_norms(module.get_decoder())
            model, vocabulary = cls(module, spec, dtype), spec.config.vocab_size
            expected = model._reference_logits(sample_tokens(vocabulary, model.device))
            model._patch_layers()
            candidates = stored_frequencies(model._decoder)
            model.rope_params = find_rope_params(model, candidates, vocabulary, spec.context_window)
            check_logits(model, vocabulary, model.logits, lambda *_: expected)
            if model.is_hybrid:
                check_summaries(model, vocabulary)
        if not model.is_hybrid:  # A hybrid runs its rows in varying segments, which a graph cannot replay.
            model.graphs = try_capture_graphs(model.run, model.device)
        return model

    @torch.inference_mode()
    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: AttentionFn,
        forward_options: ForwardOptions | None = None,
    ) -> Tensor | None:
        if self.graphs and self.graphs.can_replay(len(tokens), forward_options):
            with self._pass_lock, without_cudnn():
                return self.graphs.replay(tokens, positions, attend)
        return self.run_with_gradients(tokens, positions, attend, forward_options)

    def run_with_gradients(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: AttentionFn,
        forward_options: ForwardOptions | None = None,
    ) -> Tensor | None:
        with (
            self._pass_lock,
            without_cudnn(),
            self._layers.apply_options(forward_options),
            suppress(ForwardStopped),
        ):
            self.recur = forward_options.recur if forward_options else None
            output = self._decoder(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, qcfuse=(self, attend)
            )
            return output.last_hidden_state[0]
        return None

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        return tensor

    def sync_errors(self) -> AbstractContextManager[None]:
        return nullcontext()

    @torch.inference_mode()
    def next_logits(self, hidden: Tensor | None) -> Tensor:
        """Return the next token's logits, [vocabulary] in float32, from a pass's final hidden states."""
        assert hidden is not None
        return self.logits(hidden[-1:])[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of final hidden states, [rows, vocabulary] in float32."""
        logits = self.module.lm_head(hidden).float() / (declared(self.module.config, "logits_scaling") or 1)
        cap = declared(self.module.config, "final_logit_softcapping")
        return (logits / cap).tanh() * cap if cap else logits

    @torch.inference_mode()
    def _reference_logits(self, tokens: Tensor) -> Tensor:
        self._decoder.set_attn_implementation("eager")  # SDPA would leave out a soft cap.
        return self.module(input_ids=tokens[None], use_cache=False).logits[0]

    def _patch_layers(self) -> None:
        self._decoder.set_attn_implementation("qcfuse")
        for module in self._decoder.modules():
            if hasattr(module, "expand_kv"):
                _keep_latent(module, self.device, self.kv_spec.dtype)
        row = torch.zeros(1, self._decoder.config.hidden_size, device=self.device, dtype=self.kv_spec.dtype)
        for layer, mixer in enumerate(mixers := find_mixers(self._decoder)):
            mixer.module.forward = partial(_recurrent_forward, proxy(self), layer, mixer)
        self.initial_states = [mixer.initial_state(row) for mixer in mixers]
        self.is_hybrid = bool(mixers)
        if len(self.initial_states) != self.kv_spec.summary[0]:
            raise Unsupported("not each of its recurrent layers has a state that we can reach")
