"""The cost model: the time of a full or a fused prefill, from a model's sizes and a machine's rates."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from qcfuse.cache.entry import EntrySpec
from qcfuse.cache.loader import STAGES_AHEAD
from qcfuse.fusion.interface import KVSpec
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.probe import anchor_count
from qcfuse.models.architecture import query_width
from qcfuse.models.spec import ModelSpec
from qcfuse_kernels.cpu import BLOCK_ROWS

_ANCHOR_SHARE = 0.1


@dataclass(frozen=True)
class ModelSizes:
    """A model's sizes in weights, bytes and FLOPs, derived from its config alone."""

    kv_spec: KVSpec
    """The KV in the model's compute dtype. It is stored as `kv_dtype`."""
    kv_dtype: torch.dtype
    query_width: int
    layer_weights: int
    """The weights that one token meets in an average layer. Of experts, only its active ones count."""
    head_weights: int
    weights: int
    windows: tuple[int | None, ...]

    @classmethod
    def of(cls, spec: ModelSpec, dtype: torch.dtype, kv_dtype: torch.dtype) -> "ModelSizes":
        config, kv_spec = spec.config, spec.kv_spec(dtype)
        with torch.device("meta"):
            weights = dict(AutoModelForCausalLM.from_config(copy(config)).named_parameters())

        def used(name: str, weight: torch.Tensor) -> int:
            if ".experts." not in name:
                return weight.numel()
            return weight[0].numel() * getattr(config, "num_experts_per_tok", len(weight))

        in_layers = sum(used(name, weight) for name, weight in weights.items() if ".layers." in name)
        return cls(
            kv_spec,
            kv_dtype,
            query_width=query_width(config),
            layer_weights=in_layers // kv_spec.layers,
            head_weights=config.vocab_size * config.hidden_size,
            weights=sum(weight.numel() for weight in weights.values()),
            windows=spec.sliding_windows,
        )

    @property
    def stored_token_bytes(self) -> int:
        return self.kv_spec.stored_as(self.kv_dtype).token_bytes

    def layer_flops(self, rows: float, keys: float) -> float:
        """An average layer's FLOPs for `rows` spread evenly in a prompt, behind `keys` on average."""
        seen = fmean(w - w * w / (4 * keys) if w and w < 2 * keys else keys for w in self.windows)
        return rows * (2 * self.layer_weights + 4 * self.query_width * seen)

    def chunk(self, tokens: int) -> EntrySpec:
        anchors = anchor_count(tokens, Selector.anchor_share)
        return EntrySpec("", self.kv_spec.stored_as(self.kv_dtype), tokens, anchors)


class ComputeRates(NamedTuple):
    """How fast the device runs a model."""

    flops_per_s: float
    layer_s: float = 0.0
    """The fixed cost of a layer: streaming its weights, and launching its operations."""
    place_s: float = 0.0
    """The cost of converting, rotating and placing one token's stored KV at one layer."""

    @classmethod
    def between(
        cls, sizes: ModelSizes, layers: int, few: tuple[range, float], many: tuple[range, float]
    ) -> "ComputeRates":
        """Fit the rates to a short and a long prefill of `layers`, each given as (positions, seconds)."""
        few_flops, many_flops = (
            layers * sizes.layer_flops(len(rows), (rows.start + rows.stop) / 2) for rows, _ in (few, many)
        )
        rate = (many_flops - few_flops) / max(many[1] - few[1], many[1] / 10)
        return cls(rate, max(0.0, few[1] - few_flops / rate) / layers)


class HostOverhead(NamedTuple):
    """The Python overhead on the host, which a faster GPU does not reduce."""

    layer_s: float = 0.0
    """Launching one layer. This overlaps the device's work."""
    select_s: float = 0.0
    """Looking up, scoring and selecting for one request. The device waits meanwhile."""
    token_s: float = 0.0
    """Tokenising, finding and checking one token of the prompt. The device waits for this too."""


GPU_HOST_OVERHEAD = HostOverhead(layer_s=2.4e-4, select_s=1e-2, token_s=2.1e-6)
"""Measured from the phases of `qcfuse bench ttft` on an H100 with a Xeon, with CUDA graphs."""


class PrefillSize(NamedTuple):
    """The size of one prefill, in tokens."""

    start: int
    """The tokens before this position have exact KV already."""
    end: int
    question: int
    loaded: int
    """How many tokens have their KV loaded from the cache."""
    ratio: float
    probe_depth: int

    @property
    def rows(self) -> float:
        """How many tokens run through the model if the request is fused."""
        return self.end - self.start - (1 - self.ratio) * self.loaded


@dataclass(frozen=True)
class CostModel:
    """Predicts the time of each phase of a prefill, in seconds."""

    sizes: ModelSizes
    compute: ComputeRates
    host: HostOverhead = field(default_factory=HostOverhead)

    def full(self, work: PrefillSize) -> float:
        return self.ordinary([range(work.start, work.end)])

    def ordinary(self, windows: Sequence[range]) -> float:
        """A batched full prefill, which computes one window of positions for each request."""
        rows = sum(map(len, windows))
        return self._whole_pass(rows, sum(len(w) * (w.start + w.stop) / 2 for w in windows) / rows)

    def probe(self, work: PrefillSize) -> float:
        keys = work.start + work.loaded * _ANCHOR_SHARE
        return self._layers(work.probe_depth, work.question, keys) + self.host.select_s if work.ratio else 0.0

    def recompute(self, work: PrefillSize) -> float:
        rows = work.rows
        # The question attends to every key. Other rows cost as much as the last row of their kernel block.
        spread = (work.end - work.start) * (rows + work.question + BLOCK_ROWS) / 2 / rows
        placing = self.sizes.kv_spec.layers * work.loaded * self.compute.place_s
        return self._whole_pass(rows, min(work.end, work.start + spread)) + placing

    def fused(self, probe_s: float, recompute_s: float, read_s: float) -> float:
        """The time of a fused prefill, given `read_s` for reading all layers.

        The selection waits for the first few layers' reads, and the rest overlap the compute.
        """
        depth = self.sizes.kv_spec.layers
        first_s = read_s * min(STAGES_AHEAD + 0.5, depth) / depth
        return max(max(probe_s, first_s) + recompute_s, read_s + (read_s + recompute_s) / depth)

    def host_time(self, work: PrefillSize) -> float:
        """The host's part of a fused request's time, starting from its text."""
        layers = self.sizes.kv_spec.layers + work.probe_depth * bool(work.ratio)
        return (
            layers * self.host.layer_s + self.host.select_s * bool(work.ratio) + work.end * self.host.token_s
        )

    def _whole_pass(self, rows: float, keys: float) -> float:
        logits_s = self.compute.layer_s * self.sizes.head_weights / self.sizes.layer_weights
        return self._layers(self.sizes.kv_spec.layers, rows, keys) + logits_s

    def _layers(self, layers: int, rows: float, keys: float) -> float:
        device_s = self.compute.layer_s + self.sizes.layer_flops(rows, keys) / self.compute.flops_per_s
        return layers * max(device_s, self.host.layer_s)
