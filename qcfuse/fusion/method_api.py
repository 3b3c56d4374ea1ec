"""The API for writing a fusion method: subclass `Selector`, and learn about the prompt from a `Context`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.config import check_number
from qcfuse.fusion.attention import Repositioner, attention, fetch_keys
from qcfuse.fusion.correction import PromptCorrection, probe_features, ranker_inputs
from qcfuse.fusion.interface import KV, CachedPrompt, KVPool, Model, gather_heads, join, to_device
from qcfuse.fusion.lookahead import Draft, Drift, draft, measure_drift
from qcfuse.fusion.probe import (
    BatchedProbe,
    Probe,
    attention_received,
    check_layers,
    key_norms,
    queries_and_keys,
    tokens_outside_window,
)
from qcfuse_kernels import RowLayout


class Context:
    """What a selector can learn about the cached passage tokens of one prompt.

    Tensors are on the CPU, and cover the heads of all tensor-parallel ranks.
    """

    tokens: Tensor
    """[tokens]: the ids of the cached tokens."""
    positions: Tensor
    """[tokens]: where they stand in the prompt."""
    offsets: Tensor
    """[tokens]: where they stand in their passage."""
    question: Tensor
    """[question tokens]: the ids of the question, with the template's suffix."""
    prefix_length: int
    """How many tokens stand before the first passage."""
    layers: int
    """The model's number of attention layers."""
    critical_layers: tuple[int, ...]
    """The critical layers of the model's profile."""
    has_ranker: bool
    """Whether `expected_harm` gives scores."""
    is_hybrid: bool
    """Whether the model has recurrent layers. If so, top tokens only vote for passages to recompute whole."""

    def __init__(
        self,
        prompt: CachedPrompt,
        critical_layers: tuple[int, ...],
        prober: BatchedProbe,
        passes: list[Probe | Drift | Draft],
        planned_layers: Sequence[int],
        correction: PromptCorrection | None,
    ) -> None:
        """Each forward pass that the selector causes is appended to `passes`.

        A probe also covers the `planned_layers`, so that asking for them later needs no second probe.
        """
        source = prompt.source
        self.tokens, self.positions = prompt.tokens[source.positions], source.positions
        self.offsets = source.offsets
        self.question, self.prefix_length = prompt.question, prompt.prefix_length
        self.layers, self.critical_layers = prompt.model.kv_spec.layers, critical_layers
        self.has_ranker = bool(correction and correction.fitted.ranker)
        self.is_hybrid = prompt.model.is_hybrid
        self._prompt, self._model, self._source = prompt, prompt.model, source
        self._prober, self._passes, self._correction = prober, passes, correction
        self._planned_layers = planned_layers

    @cached_property
    def expected_drift(self) -> Tensor:
        """[tokens]: how wrong their cached KV is likely to be, up to a factor. All 1 with no correction."""
        return self._correction.expected_drift if self._correction else torch.ones(len(self.tokens))

    def attention(self, layers: Sequence[int]) -> Tensor:
        """[layers, tokens]: the question's attention to each token, averaged over heads and question tokens.

        The question runs over the prefix and the anchors. Of the full KV, only these layers' K is read.
        """
        by_layer = queries_and_keys(self._prompt, self._probe(layers), layers)
        received = [self._received(layer, queries, keys) for layer, queries, keys in by_layer]
        return self._model.mean_over_ranks(torch.stack(received)).cpu()

    def attention_by_head(self, layer: int) -> Tensor:
        """[heads, tokens]: like `attention` at one layer, but not averaged over the heads."""
        ((_, queries, keys),) = queries_and_keys(self._prompt, self._probe([layer]), [layer])
        shared = keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
        heads = zip(queries.split(1, dim=1), shared.split(1, dim=1), strict=True)
        return gather_heads(
            self._model, torch.stack([self._received(layer, *head) for head in heads]), 0
        ).cpu()

    def key_norms(self, layer: int) -> Tensor:
        """[tokens]: the length of each cached key, averaged over heads. Only this layer's K is read."""
        check_layers(self._model, [layer])
        keys = fetch_keys(self._model, layer, join(self._source.keys(layer).result()))
        return key_norms(self._model, keys).cpu()

    def kv(self, layer: int) -> tuple[Tensor, Tensor]:
        """The cached keys, rotated to their positions, and values: each [tokens, KV heads, head size]."""
        check_layers(self._model, [layer])
        stored = KV.join(self._source.layer(layer).result())
        keys, values = Repositioner(self._model, self._source.shifts).kv(layer, stored)
        return gather_heads(self._model, keys, 1).cpu(), gather_heads(self._model, values, 1).cpu()

    def drift(self, layer: int) -> Tensor:
        """[tokens]: the squared distance between each token's exact and cached values at `layer`.

        The whole prompt runs up to that layer, and its exact KV there and below is kept for the answer.
        """
        self._passes.append(drift := measure_drift(self._prompt, layer))
        return drift.distances

    def draft(self, count: int, layers: Sequence[int] | None = None) -> Draft:
        """Decode `count` tokens greedily over the cached KV. This reads all of it, and corrects none.

        Their attention is measured at `layers`, which default to the critical ones.
        """
        check_number(count, "The length of a draft", 1, whole=True)
        layers = check_layers(self._model, self.critical_layers if layers is None else layers)
        self._passes.append(drafted := draft(self._prompt, count, layers))
        return drafted

    def expected_harm(self) -> Tensor | None:
        """[tokens], summing to 1: the fitted ranker's scores. None unless a correction with one is in use."""
        if self._correction is None or (ranker := self._correction.fitted.ranker) is None:
            return None
        layers = ranker.layers.tolist()
        observed = probe_features(self._prompt, self._probe(layers), layers)
        scores = ranker(ranker_inputs(observed, self._correction.features, self._correction.fitted.drift))
        return self._model.mean_over_ranks(scores).softmax(0).cpu()  # Ranks must not differ by rounding.

    def _probe(self, layers: Sequence[int]) -> Probe:
        """A probe that reaches all of `layers`: an earlier one if it is deep enough, or else a new one."""
        deepest = max(check_layers(self._model, layers))
        probed = next((p for p in self._passes if isinstance(p, Probe) and deepest < len(p.queries)), None)
        while probed is None or deepest >= len(probed.queries):
            self._passes.append(probed := self._prober(self._prompt, [*layers, *self._planned_layers]))
        return probed

    def _received(self, layer: int, queries: Tensor, keys: Tensor) -> Tensor:
        """[tokens]: the attention that each gets, or 0 if a sliding window hides it from the question."""
        if (hidden := tokens_outside_window(self._prompt, layer)) == len(keys):
            return keys.new_zeros(hidden, dtype=torch.float32)
        if self.is_hybrid:  # Few passages get chosen, so drop the early rows, which miss what is asked.
            queries = queries[len(queries) // 2 :]
        return pad(attention_received(queries, keys[hidden:], self._model.scale), (hidden, 0))


@dataclass(eq=False)
class DecodeStep:
    """What a method can learn just before a token of the answer runs through the model."""

    number: int
    """How many tokens of the answer stand before this one."""
    token: int
    positions: Tensor
    """[tokens]: the positions of the tokens that still have their cached KV."""
    scores: Tensor
    """[tokens]: what the method's `score` gave them."""
    _model: Model
    _pool: KVPool
    _slots: Tensor
    """The request's pool slots, ending with this token's."""
    rows: float = 0.0
    """What this step has cost so far, in rows run through the whole model."""

    @property
    def layers(self) -> int:
        """The model's number of attention layers."""
        return self._model.kv_spec.layers

    def attention(self, layer: int) -> Tensor:
        """[tokens]: run this token as far as `layer`, and return its attention there, averaged over heads."""
        model, slots, captured = self._model, self._slots, list[Tensor]()
        check_layers(model, [layer])
        layout = RowLayout([torch.tensor([len(slots) - 1])], [slots])

        def attend(current: int, queries: Tensor, fresh: KV) -> Tensor | None:
            stored = self._pool(current)
            if current == layer:
                cached = stored.rows(slots[to_device(model, self.positions)])
                keys = model.attention_options[current].expand(cached).keys
                captured.append(attention_received(queries, keys, model.scale))
                return None
            stored.write(slots[-1:], fresh)
            return attention(model, current, queries, stored, layout)

        model.run(to_device(model, torch.tensor([self.token])), layout.positions, attend)
        self.rows += layer / model.kv_spec.layers
        return model.mean_over_ranks(captured[0]).cpu()


class Selector(ABC):
    """A fusion method: it scores the cached tokens, and the top `ratio` of them are recomputed."""

    name: str = "custom"
    """The method's name in requests and stats."""
    encoding: str = "primed"
    """What goes before a chunk when it is encoded: nothing ("bare"), or a fixed chat opening ("primed").

    "template" is "primed", plus made-up passages of the same template if the chunk shares one with others.
    """
    primer_text: str | None = None
    """Text to prime with, in place of the built-in passages."""
    corrected: bool = False
    """Whether to add the model's fitted correction, if any. It applies only to primed, unaltered KV."""
    cautious: bool = False
    """Whether a request that gives no ratio also recomputes the passages or facts that look alike."""
    anchor_rule: str = "high-norm"
    """Which of a chunk's tokens the probe sees: "high-norm", "low-norm", "attention", "none" or "all"."""
    anchor_share: float = 0.1
    """The share of a chunk's tokens that are anchors, under the first three rules and `score_anchors`."""
    encode_adapter: Path | None = None
    """The folder of a LoRA adapter that is on while a chunk is encoded, and at no other time."""
    row_adapter: Path | None = None
    """The folder of an adapter that is on for the rows that a fused prefill computes after the prefix."""

    @abstractmethod
    def score(self, context: Context) -> Tensor:
        """[tokens]: how much each of `context.tokens` deserves recomputing."""

    def layers_to_probe(self, context: Context) -> Sequence[int]:
        """The layers whose attention `score` will ask for. Asking for a deeper one costs another probe."""
        return ()

    def choose_ratio(self, context: Context, scores: Tensor, ratio: float) -> float:
        """The share of tokens to recompute, given the request's `ratio`. Not called for a ratio of 0 or 1."""
        return ratio

    def layer_budget(self, context: Context) -> Sequence[float] | None:
        """For each layer, the share of the selected tokens that is recomputed there. It must never rise.

        The tokens that score highest go deepest. None takes all of them through every layer.
        """
        return None

    def correct_kv(self, context: Context, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Adjust a layer's cached KV for this prompt only. The arguments are from `context.kv(layer)`."""
        return keys, values

    def recompute_while_decoding(self, step: DecodeStep) -> Tensor | None:
        """Which of `step.positions` to recompute before the answer's next step, as indices into them."""
        return None

    def primer_for(self, tokens: Sequence[int]) -> Sequence[int] | None:
        """Token ids to put between the primer and a chunk when it is encoded. None leaves it to `encoding`.

        The same chunk must always get the same ids, since they are part of its cache key.
        """
        return None

    def transform_kv(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Change a chunk's KV before it is stored. Every tensor is [layers, tokens, KV heads, head size]."""
        return keys, values

    def score_anchors(self, keys: Tensor, values: Tensor) -> Tensor | None:
        """[tokens]: scores whose highest become a chunk's anchors. None leaves it to `anchor_rule`."""
        return None


def overrides(selector: Selector | None, hook: str) -> bool:
    """Whether the selector's class replaces the default of this hook."""
    return selector is not None and getattr(type(selector), hook) is not getattr(Selector, hook)
