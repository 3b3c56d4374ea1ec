"""QCFuse's attention in place of SGLang's: in our passes, and where torch_native lacks a feature."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.engines.sglang.internals import AttentionType
from qcfuse.fusion.attention import LatentLayout
from qcfuse.fusion.compatibility import Unsupported
from qcfuse.fusion.interface import KV, AttentionFn, AttentionOptions, ForwardStopped
from qcfuse_kernels import RowLayout, sparse_attention


def _unsupported_features(layer: Any, arguments: dict[str, Any]) -> list[str]:
    """List what SGLang's backends would do for this call that our attention does not."""
    asked = {
        "a cap of another kind": layer.logit_cap and layer.logit_capping_method != "tanh",
        "a mask that is not causal": layer.is_cross_attention or layer.attn_type != AttentionType.DECODER,
        "chunks": layer.use_irope,
        "positions of its own": layer.pos_encoding_mode != "NONE",
        "a temperature": layer.xai_temperature_len > 0,
    }
    return [name for name, on in asked.items() if on] + [
        n for n, given in arguments.items() if given is not None
    ]


def _latent_of(layer: Any, like: Tensor) -> LatentLayout:
    """Find how an MLA layer expands its latent into keys and values, by projecting unit vectors."""
    rank, rope_size = layer.kv_lora_rank, layer.qk_rope_head_dim
    units = torch.eye(rank + rope_size, dtype=like.dtype, device=like.device)
    expanded = pad(layer.kv_b_proj(units[:rank, :rank].contiguous())[0], (0, 0, 0, rope_size))
    keys, values = expanded.unflatten(1, (layer.num_local_heads, -1)).split(
        [layer.qk_nope_head_dim, layer.v_head_dim], -1
    )
    return LatentLayout.of(torch.cat([keys, units[:, None, rank:].expand(-1, keys.shape[1], -1)], -1), values)


class FusionAttentionBackend:
    """Stands in for SGLang's attention backend during one pass, and calls that pass's `AttentionFn`."""

    # With this backend name, an MLA layer takes the path that calls `prepare_prefill_qkv`.
    prefill_attention_backend_str = decode_attention_backend_str = "triton"

    def __init__(
        self, runner: Any, attend: AttentionFn, scale: float, attention_options: list[AttentionOptions]
    ) -> None:
        self.token_to_kv_pool, self.req_to_token_pool = runner.token_to_kv_pool, runner.req_to_token_pool
        self._attend, self._scale, self._attention_options = attend, scale, attention_options
        self._latent: KV | None = None

    def resolve(self, _mode: Any) -> "FusionAttentionBackend":
        return self

    def prepare_prefill_qkv(
        self, *, q: Tensor, q_pe: Tensor, kv_a: Tensor, k_pe: Tensor, positions: Tensor, layer: Any, **_: Any
    ) -> tuple[Tensor, None, None]:
        """Keep an MLA layer's latent for `forward`, before SGLang would expand it."""
        if layer.attn_mha.layer_id == len(self._attention_options):
            self._attention_options.append(AttentionOptions(kv_layout=_latent_of(layer, kv_a)))
        if layer.rotary_emb is not None:
            q_pe, k_pe = layer.rotary_emb(positions, q_pe, k_pe)
        q[..., layer.qk_nope_head_dim :] = q_pe
        self._latent = LatentLayout.keep(torch.cat([kv_a[:, None], k_pe], dim=-1))
        return q, None, None

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        _batch: Any,
        _save: bool,
        sinks: Tensor | None = None,
        **arguments: Any,
    ) -> Tensor:
        if features := _unsupported_features(layer, arguments):
            raise Unsupported(f"its attention takes {features[0]}, which ours lacks")
        if layer.scaling != self._scale:
            raise Unsupported(f"layer {layer.layer_id} scales its attention unlike the first")
        if layer.layer_id == len(self._attention_options):  # The first pass shows what each layer does.
            self._attention_options.append(
                AttentionOptions(layer.logit_cap or None, None if sinks is None else sinks.float())
            )
        attended = self._attend(
            layer.layer_id, q.reshape(len(q), -1, layer.qk_head_dim), self._latent or KV(k, v)
        )
        if attended is None:
            raise ForwardStopped
        return attended[..., : layer.v_head_dim].flatten(1)


def with_cap_and_sinks(
    backend: Any, layer: Any, batch: Any, sinks: Tensor | None, run: Callable[[], Tensor]
) -> Tensor:
    """Call `run`, a step of the torch_native backend, with attention that applies a soft cap and sinks."""
    ends = batch.seq_lens.tolist()
    lengths = batch.extend_seq_lens.tolist() if batch.forward_mode.is_extend() else [1] * len(ends)
    rows = [torch.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)]

    def attend(
        queries: Tensor, output: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any
    ) -> None:
        layout = RowLayout(rows, slots[batch.req_pool_indices, : max(ends)].long().unbind())
        kv = (half[layout.flat_slots].to(queries.dtype) for half in (keys, values))
        window, sinks32 = layer.sliding_window_size + 1 or None, None if sinks is None else sinks.float()
        output[:] = sparse_attention(
            queries, next(kv), next(kv), layout.gathered, layer.scaling, window, layer.logit_cap, sinks32
        )

    vars(backend).update(
        dict.fromkeys(names := ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"), attend)
    )
    try:
        return run()
    finally:
        for name in names:
            delattr(backend, name)
