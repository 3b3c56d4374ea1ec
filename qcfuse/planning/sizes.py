"""A model's bytes and arithmetic, from its config alone."""

from dataclasses import dataclass

import torch

from qcfuse.fusion.anchors import anchor_count
from qcfuse.fusion.seam import Geometry
from qcfuse.fusion.selector import Selector
from qcfuse.models.spec import ModelSpec
from qcfuse.store.kv.entry import EntrySpec


@dataclass(frozen=True)
class Sizes:
    geometry: Geometry
    """As the model computes."""
    kv_dtype: torch.dtype
    query_width: int
    layer_weights: int
    head_weights: int
    weights: int

    @classmethod
    def of(cls, spec: ModelSpec, dtype: torch.dtype, kv_dtype: torch.dtype) -> "Sizes":
        config, geometry = spec.config, spec.geometry(dtype)
        queries, keys = (n * geometry.head_size for n in (config.num_attention_heads, geometry.kv_heads))
        layer = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
        head = config.vocab_size * config.hidden_size
        embeddings = head * (1 if config.tie_word_embeddings else 2)
        return cls(geometry, kv_dtype, queries, layer, head, layer * geometry.layers + embeddings)

    @property
    def stored_token_bytes(self) -> int:
        return self.geometry.stored_as(self.kv_dtype).token_bytes

    def layer_flops(self, rows: float, keys: float) -> float:
        """For `rows` that each attend to `keys`, on average."""
        return rows * (2 * self.layer_weights + 4 * self.query_width * keys)

    def chunk(self, tokens: int) -> EntrySpec:
        anchors = anchor_count(tokens, Selector.anchor_share)
        return EntrySpec("", self.geometry.stored_as(self.kv_dtype), tokens, anchors)
