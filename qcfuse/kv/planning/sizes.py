"""A model's bytes and arithmetic, from its config alone."""

from copy import copy
from dataclasses import dataclass
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM

from qcfuse.fusion.anchors import anchor_count
from qcfuse.fusion.seam import Geometry
from qcfuse.fusion.selector import Selector
from qcfuse.kv.entry import EntrySpec
from qcfuse.models.architecture import query_width
from qcfuse.models.spec import ModelSpec


@dataclass(frozen=True)
class Sizes:
    geometry: Geometry
    """As the model computes."""
    kv_dtype: torch.dtype
    query_width: int
    layer_weights: int
    """Those that one row is multiplied by, in the mean layer: of its experts, only the row's own."""
    head_weights: int
    weights: int
    windows: tuple[int | None, ...]

    @classmethod
    def of(cls, spec: ModelSpec, dtype: torch.dtype, kv_dtype: torch.dtype) -> "Sizes":
        config, geometry = spec.config, spec.geometry(dtype)
        with torch.device("meta"):
            weights = dict(AutoModelForCausalLM.from_config(copy(config)).named_parameters())

        def used(name: str, weight: torch.Tensor) -> int:
            if ".experts." not in name:
                return weight.numel()
            return weight[0].numel() * getattr(config, "num_experts_per_tok", len(weight))

        in_layers = sum(used(name, weight) for name, weight in weights.items() if ".layers." in name)
        return cls(
            geometry,
            kv_dtype,
            query_width=query_width(config),
            layer_weights=in_layers // geometry.layers,
            head_weights=config.vocab_size * config.hidden_size,
            weights=sum(weight.numel() for weight in weights.values()),
            windows=spec.sliding_windows,
        )

    @property
    def stored_token_bytes(self) -> int:
        return self.geometry.stored_as(self.kv_dtype).token_bytes

    def layer_flops(self, rows: float, keys: float) -> float:
        """In the mean layer, for `rows` that stand evenly through a prompt, behind `keys` on average."""
        seen = fmean(w - w * w / (4 * keys) if w and w < 2 * keys else keys for w in self.windows)
        return rows * (2 * self.layer_weights + 4 * self.query_width * seen)

    def chunk(self, tokens: int) -> EntrySpec:
        anchors = anchor_count(tokens, Selector.anchor_share)
        return EntrySpec("", self.geometry.stored_as(self.kv_dtype), tokens, anchors)
