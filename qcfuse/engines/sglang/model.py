"""The model interface (`qcfuse.fusion.interface.Model`) on the model that SGLang has loaded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, cast

import torch
import xxhash
from torch import Tensor

from qcfuse.engines.cuda_graphs import CudaGraphs, try_capture_graphs
from qcfuse.engines.forward_hooks import LayerHooks
from qcfuse.engines.packed_linear import PackedLinear, pack
from qcfuse.engines.sglang.attention import FusionAttentionBackend
from qcfuse.engines.sglang.internals import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardContext,
    ForwardMode,
    LogitsProcessor,
    MHATokenToKVPool,
    MLATokenToKVPool,
    ModelRunnerOutput,
    RadixAttention,
    UnquantizedLinearMethod,
    forward_context,
    get_forward,
    get_parallel,
)
from qcfuse.engines.sglang.internals import batch as residual
from qcfuse.engines.sglang.staged_pool import StagedPool
from qcfuse.errors import EngineError
from qcfuse.fusion.attention import LatentLayout
from qcfuse.fusion.compatibility import (
    Unsupported,
    check_logits,
    find_rope_params,
    refuse_model_on_error,
    stored_frequencies,
)
from qcfuse.fusion.interface import (
    KV,
    AttentionFn,
    AttentionOptions,
    ForwardOptions,
    ForwardStopped,
    KVPool,
    KVSpec,
    QuantScales,
    RecurrentState,
    RopeParams,
)
from qcfuse.fusion.recompute import PrefillWindow
from qcfuse.models.spec import ModelSpec

# ruff: noqa: SLF001 (SGLang's own internals)

_SCALING_BACKENDS = ("fa3", "flashinfer", "triton")
"""These attention backends store KV divided by the layer's scales. torch_native ignores the scales."""


class _PackedMethod(UnquantizedLinearMethod):
    def __init__(self, packed: PackedLinear) -> None:
        super().__init__()
        self._packed = packed

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._packed(x) if bias is None else self._packed(x).add_(bias)


class PackedCopies:
    """Prepacked copies of SGLang's CPU weights, which are swapped in only during QCFuse's passes."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._methods = [
            (module, module.quant_method, _PackedMethod(packed))
            for module in modules
            if type(getattr(module, "quant_method", None)) is UnquantizedLinearMethod
            and not getattr(module, "use_intel_amx_backend", False)  # SGLang has packed those itself.
            and (packed := pack(module.weight.data))
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for module, _, packed in self._methods:
            module.quant_method = packed
        try:
            yield
        finally:
            for module, original, _ in self._methods:
                module.quant_method = original


class _OtherRankFailed(EngineError):
    pass


class _ReachedHead(Exception):
    """Ends a pass where the model turns to its logits. Its arguments are the hidden states and the head."""


def _stop_at_head(_: Any, arguments: tuple[Any, ...]) -> None:
    raise _ReachedHead(*arguments[1:3])


def _frequencies(model: Any) -> Iterator[Tensor]:
    """Yield candidate RoPE frequencies, computed afresh since SGLang's tables may be rounded to 16 bits."""
    yield from stored_frequencies(model)
    for rope in model.modules():
        kind = type(rope).__name__
        if kind in ("RotaryEmbedding", "Llama3RotaryEmbedding", "MRotaryEmbedding"):
            yield rope._compute_inv_freq(rope.base)
        elif kind in ("YaRNScalingRotaryEmbedding", "DeepseekScalingRotaryEmbedding"):
            yield rope._compute_inv_freq(rope.scaling_factor)
        elif kind == "LinearScalingRotaryEmbedding":
            yield rope._compute_inv_freq(rope.base) / rope.scaling_factors[0]


def _kv_scales(layers: Sequence[Any], backend: str) -> list[tuple[float, float]]:
    scales = [(layer.k_scale_float or 1.0, layer.v_scale_float or 1.0) for layer in layers]
    if backend == "torch_native":
        return [(1.0, 1.0)] * len(layers)
    if backend not in _SCALING_BACKENDS and set(scales) != {(1.0, 1.0)}:
        raise EngineError(f"Fusion does not know how the attention backend {backend} scales quantised KV.")
    return scales


def _forward_batch(tokens: Tensor, positions: Tensor) -> Any:
    """Wrap rows in a `ForwardBatch` as a single request, since only attention cares where each one ends."""
    return ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=tokens,
        positions=positions,
        req_pool_indices=None,
        seq_lens=torch.tensor([len(tokens)]),
        seq_lens_sum=len(tokens),
        extend_seq_lens_cpu=[len(tokens)],
        extend_prefix_lens_cpu=[0],
        extend_num_tokens=len(tokens),
        capture_hidden_mode=CaptureHiddenMode.NULL,
        # Some models write their KV while they rotate it. SGLang keeps slot 0 for such dummy writes.
        out_cache_loc=torch.zeros_like(positions),
    )


class SGLangModel:
    """SGLang's loaded model as a `Model`. It is ready for use once `check` has passed."""

    rope_params: RopeParams
    quant_scales: QuantScales | None = None
    is_hybrid = False
    initial_states: Sequence[RecurrentState] = ()
    _graphs: CudaGraphs | None = None

    def __init__(self, runner: Any, spec: ModelSpec) -> None:
        pool = runner.token_to_kv_pool
        if spec.kv_spec(runner.dtype).summary_bytes:
            raise EngineError(
                f"Model {spec.name!r} is a hybrid, which only the transformers engine can fuse."
            )
        if type(pool).__name__ == "SWAKVPool":
            raise EngineError("Fusion needs one KV pool for all layers. Give --disable-hybrid-swa-memory.")
        if (
            not (
                type(pool) is MLATokenToKVPool
                or (type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd")
            )
            or not pool.dtype.is_floating_point
        ):
            raise EngineError(f"Fusion needs SGLang's plain KV pool, not this {type(pool).__name__}.")
        if spec.has_adapter:
            raise EngineError(
                f"SGLang ignores the adapter of model {spec.name!r}. Merge it into the weights."
            )
        self._runner, self._spec, self._ranks = runner, spec, get_parallel().tp_group
        self.rank: int = self._ranks.rank_in_group
        self.ranks: int = self._ranks.world_size
        keys, _ = self.pool(0)
        self.kv_spec = KVSpec(spec.config.num_hidden_layers, keys.shape[1], keys.shape[2], runner.dtype)
        self.device: torch.device = keys.device
        modules = list(runner.model.modules())
        # A model that SGLang runs through Transformers keeps its attention apart from its modules.
        layers = list(getattr(runner.model, "attention_instances", {}).values())
        layers = layers or [*{m.layer_id: m for m in modules if isinstance(m, RadixAttention)}.values()]
        self.scale: float = layers[0].scaling
        self.attention_options: list[AttentionOptions] = []
        # SGLang's window does not count the row's own key.
        self.windows: Sequence[int | None] = [layer.sliding_window_size + 1 or None for layer in layers]
        unapplied = [
            declared
            for declared, actual in zip(spec.sliding_windows, self.windows, strict=False)
            if declared != actual
        ]
        # If SGLang does not apply a sliding window of the config, requests must fit within that window.
        self.sliding_limit = min(
            (size for size in unapplied if size and size < spec.context_window), default=None
        )
        self._processor = next(module for module in modules if isinstance(module, LogitsProcessor))
        is_staged = keys.dtype != runner.dtype
        self._scales = _kv_scales(layers, runner.prefill_attention_backend_str) if is_staged else None
        self._loras, self._adapter = runner.lora_manager, cast(str | None, None)
        depth = self.kv_spec.layers  # With several ranks, an MLP's all-reduce may wait for the next layer.
        self._layers = LayerHooks.of(runner.model, depth, range(depth - 1 if self.ranks > 1 else 0, depth))
        self._packed = PackedCopies(modules)

    def check(self) -> None:
        """Find the RoPE parameters, and check our logits against SGLang's. Every rank must call it."""
        vocabulary = self._spec.config.vocab_size

        def reference_logits(tokens: Tensor, attend: AttentionFn) -> Tensor:
            batch = _forward_batch(tokens, torch.arange(len(tokens), device=self.device))
            batch.extend_seq_lens = batch.seq_lens.to(self.device)
            return self._forward(batch, attend).next_token_logits

        with self.sync_errors(), refuse_model_on_error(self._spec.name):
            candidates = _frequencies(self._runner.model)
            self.rope_params = find_rope_params(self, candidates, vocabulary, self._spec.context_window)
            check_logits(self, vocabulary, self.logits, reference_logits)

    def logits(self, hidden: Tensor) -> Tensor:
        rows = torch.arange(len(hidden), device=self.device)
        return self._process(
            replace(_forward_batch(rows, rows), forward_mode=ForwardMode.DECODE), hidden
        ).next_token_logits

    def capture_graphs(self) -> None:
        """Capture CUDA graphs, unless ranks must communicate within a pass or LoRA is set up for each."""
        if self.ranks == 1 and self._loras is None:
            self._graphs = try_capture_graphs(self.run, self.device)

    def pool(self, layer: int) -> KV:
        keys, values = (pool := self._runner.token_to_kv_pool).get_kv_buffer(layer)
        return LatentLayout.keep(keys) if isinstance(pool, MLATokenToKVPool) else KV(keys, values)

    @contextmanager
    def pool_for(
        self, windows: Sequence[PrefillWindow], read_up_to: Sequence[int]
    ) -> Iterator[tuple[KVPool, Sequence[PrefillWindow]]]:
        """Yield a pool in the model's dtype and the windows' slots in it, using a `StagedPool` if needed."""
        if self._scales is None:
            yield self.pool, windows
            return
        with torch.inference_mode():
            staged = StagedPool(self.pool, self._scales, self.kv_spec, windows, read_up_to)
            yield staged, staged.windows
            staged.store()

    def with_lora(self, adapter: str) -> "SGLangModel":
        """Return this model with a LoRA adapter, which SGLang must have fetched for the current batch."""
        adapted = copy(self)
        # SGLang's LoRA layers expect every row of the pass, so no MLP may skip rows.
        adapted._adapter, adapted._layers = adapter, replace(self._layers, row_subset_layers=())
        return adapted

    def fingerprint_of(self, adapter: str) -> str:
        """Hash an adapter's weights, since its name or path may mean other weights after a reload."""
        lora = self._loras.loras[adapter]
        if not hasattr(lora, "qcfuse"):
            state = xxhash.xxh3_128(repr(lora.scaling).encode())
            layers = (layer.weights for layer in lora.layers)
            for weights in (*layers, lora.embedding_layers, lora.added_tokens_embeddings):
                for name, weight in sorted(weights.items()):
                    state.update(name.encode())
                    state.update(weight.contiguous().view(torch.uint8).cpu().numpy())
            lora.qcfuse = state.hexdigest()
        return lora.qcfuse

    def prepare_lora(self, batch: Any) -> None:
        """Tell SGLang's LoRA layers which adapter each row of `batch` has."""
        if self._loras is not None:
            self._loras.prepare_lora_batch(batch)

    def blank_row(self, size: int) -> Tensor:
        return torch.zeros(1, size, dtype=self.kv_spec.dtype, device=self.device)

    def slots(self, req: Any, end: int) -> Tensor:
        """The pool slots of the request's first `end` positions."""
        return self._runner.req_to_token_pool.req_to_token[req.kv.req_pool_idx, :end].long()

    @torch.inference_mode()
    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: AttentionFn,
        forward_options: ForwardOptions | None = None,
    ) -> Tensor | None:
        if self._graphs and self._graphs.can_replay(len(tokens), forward_options):
            return self._graphs.replay(tokens, positions, attend)
        with (
            self._processor.register_forward_pre_hook(_stop_at_head),
            self._layers.apply_options(forward_options),
            self._packed.in_use(),
        ):
            try:
                self._forward(_forward_batch(tokens, positions), attend)
            except ForwardStopped:
                return None
            except _ReachedHead as reached:
                hidden, self._head = reached.args
                return hidden
        raise Unsupported("it makes its logits without SGLang's processor")

    def _forward(self, batch: Any, attend: AttentionFn) -> Any:
        self._sync_failures()
        if self._adapter:
            batch.lora_ids, batch.extend_seq_lens = [self._adapter], batch.seq_lens.to(self.device)
            self.prepare_lora(batch)
        elif self._loras is not None:
            self._loras.reset_lora_batch()
        context = ForwardContext(
            attn_backend=FusionAttentionBackend(self._runner, attend, self.scale, self.attention_options)
        )
        try:
            with (
                self._runner.model_context(),
                get_forward().scoped(forward_batch=batch),
                forward_context(context, forward_batch=batch),
            ):
                return self._runner.model.forward(batch.input_ids, batch.positions, batch)
        finally:
            residual.clear(batch)

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.ranks == 1:
            return tensor
        self._sync_failures()
        total = tensor.to("cpu", copy=True)
        torch.distributed.all_reduce(total, group=self._ranks.cpu_group)
        return (total / self.ranks).to(tensor.device)

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Raise an error of one rank on all. A failed rank meets the others at their next sync."""
        try:
            yield
        except _OtherRankFailed:
            raise
        except Exception:
            self._sync_failures(failed=True)
            raise
        self._sync_failures()

    def _sync_failures(self, failed: bool = False) -> None:
        """Tell all ranks whether any has failed. It precedes each collective call and each forward pass."""
        if self.ranks > 1:
            failures = torch.tensor([int(failed)])
            torch.distributed.all_reduce(failures, group=self._ranks.cpu_group)
            if failures and not failed:
                raise _OtherRankFailed("fusion failed on another rank; its log has the cause")

    def output(self, batch: Any, hidden: list[Tensor]) -> Any:
        """Build SGLang's output for `batch` from each request's final hidden states.

        A fused request has only some of its rows. It asks for log-probabilities, if at all, only from its
        question on, and from there it has every row.
        """
        lengths = [len(rows) for rows in hidden]
        starts = batch.extend_logprob_start_lens_cpu
        left_out = [whole - kept for whole, kept in zip(batch.extend_seq_lens_cpu, lengths, strict=True)]
        pruned = replace(
            batch,
            extend_seq_lens=torch.tensor(lengths, dtype=torch.int32).to(self.device, non_blocking=True),
            extend_seq_lens_cpu=lengths,
            extend_num_tokens=sum(lengths),
            extend_logprob_start_lens_cpu=starts
            and [start - skipped for start, skipped in zip(starts, left_out, strict=True)],
        )
        self.prepare_lora(pruned)
        return ModelRunnerOutput(logits_output=self._process(pruned, torch.cat(hidden)), can_run_graph=False)

    def _process(self, batch: Any, hidden: Tensor) -> Any:
        with self._runner.model_context():
            return self._processor(batch.input_ids, hidden, self._head, batch)
