"""The seam, on the model that SGLang has loaded."""

# ruff: noqa: SLF001 (SGLang's own internals)

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.layer_boundary.residual import batch as residual
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from qcfuse.engines.last_layer import only_rows
from qcfuse.errors import EngineError
from qcfuse.fusion.seam import KV, Attend, Geometry, Stopped
from qcfuse.models.spec import ModelSpec


class _OtherRankFailed(EngineError):
    pass


class _Backend:
    """Stands in for SGLang's attention backend during one pass."""

    def __init__(self, runner: Any, attend: Attend) -> None:
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self._attend = attend

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: Any, *_: Any, **__: Any) -> Tensor:
        attended = self._attend(layer.layer_id, q.reshape(len(q), -1, layer.qk_head_dim), KV(k, v))
        if attended is None:
            raise Stopped
        return attended.flatten(1)


def _frequencies(rope: Any) -> Tensor:
    """As the model's own rotary module computes them. Its table will not do: it may be rounded to 16 bits."""
    kind = type(rope).__name__
    if kind in ("RotaryEmbedding", "Llama3RotaryEmbedding"):
        return rope._compute_inv_freq(rope.base)
    if kind == "YaRNScalingRotaryEmbedding":
        return rope._compute_inv_freq(rope.scaling_factor)
    if kind == "LinearScalingRotaryEmbedding":
        return rope._compute_inv_freq(rope.base) / rope.scaling_factors[0]
    raise EngineError(f"Fusion cannot move keys under SGLang's {kind}. Choose another model.")


class SGLangModel:
    def __init__(self, runner: Any, spec: ModelSpec) -> None:
        pool = runner.token_to_kv_pool
        if type(pool) is not MHATokenToKVPool or pool.kv_cache_layout != "nhd" or pool.dtype != runner.dtype:
            raise EngineError(
                f"Fusion needs SGLang's plain KV pool in the model's dtype, not this {type(pool).__name__}."
            )
        if runner.model_config.quantization:
            raise EngineError(
                f"Fusion does not support {runner.model_config.quantization} weights in SGLang."
            )
        self._runner, self._ranks = runner, get_parallel().tp_group
        self.rank: int = self._ranks.rank_in_group
        self.ranks: int = self._ranks.world_size
        attention = runner.model.model.layers[0].self_attn
        keys = pool.get_key_buffer(0)
        self.geometry = Geometry(spec.config.num_hidden_layers, keys.shape[1], keys.shape[2], keys.dtype)
        self.device: torch.device = keys.device
        self.scale: float = attention.attn.scaling
        self.frequencies = _frequencies(attention.rotary_emb).to(self.device, torch.float32)

    def pool(self, layer: int) -> KV:
        return KV(*self._runner.token_to_kv_pool.get_kv_buffer(layer))

    def slots(self, req: Any, end: int) -> Tensor:
        return self._runner.req_to_token_pool.req_to_token[req.kv.req_pool_idx, :end].long()

    @torch.inference_mode()
    def run(
        self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None
    ) -> Tensor | None:
        self._check_in()
        # Only attention cares where one request ends, so to the rest of the model the rows are one.
        length = torch.tensor([len(tokens)])
        batch = ForwardBatch(
            forward_mode=ForwardMode.EXTEND,
            batch_size=1,
            input_ids=tokens,
            positions=positions,
            req_pool_indices=None,
            seq_lens=length,
            seq_lens_sum=len(tokens),
            out_cache_loc=None,
        )
        context = ForwardContext(attn_backend=_Backend(self._runner, attend))
        try:
            with (
                self._runner.eager_runner.model_context(),
                forward_context(context, forward_batch=batch),
                only_rows(self._runner.model.model.layers[-1].mlp, wanted),
            ):
                return self._runner.model.model(tokens, positions, batch)
        except Stopped:
            return None
        finally:
            residual.clear(batch)

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        if self.ranks == 1:
            return tensor
        self._check_in()
        total = tensor.to("cpu", copy=True)
        torch.distributed.all_reduce(total, group=self._ranks.cpu_group)
        return (total / self.ranks).to(tensor.device)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A rank that fails checks in once more, and so meets the others at their next check-in."""
        try:
            yield
        except _OtherRankFailed:
            raise
        except Exception:
            self._check_in(failed=True)
            raise
        self._check_in()

    def _check_in(self, failed: bool = False) -> None:
        """Comes before each of our collective calls, and each pass with SGLang's own."""
        if self.ranks > 1:
            failures = torch.tensor([int(failed)])
            torch.distributed.all_reduce(failures, group=self._ranks.cpu_group)
            if failures and not failed:
                raise _OtherRankFailed("fusion failed on another rank; its log has the cause")

    def logits(self, batch: Any, hidden: list[Tensor]) -> Any:
        """SGLang's output for `batch`, from each request's hidden states.

        A fused request has only some of its rows. It asks for log-probabilities, if at all, only from its
        question on, and from there it has them all.
        """
        model, lengths = self._runner.model, [len(rows) for rows in hidden]
        starts = batch.extend_logprob_start_lens_cpu
        left_out = [whole - kept for whole, kept in zip(batch.extend_seq_lens_cpu, lengths, strict=True)]
        pruned = replace(
            batch,
            extend_seq_lens=batch.extend_seq_lens.new_tensor(lengths),
            extend_seq_lens_cpu=lengths,
            extend_logprob_start_lens_cpu=starts
            and [start - gone for start, gone in zip(starts, left_out, strict=True)],
        )
        with self._runner.eager_runner.model_context():
            return model.logits_processor(batch.input_ids, torch.cat(hidden), model.lm_head, pruned)
