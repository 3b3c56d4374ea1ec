"""What a fusion method implements. The built-in ones, in `qcfuse.methods`, use nothing else."""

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
from qcfuse.fusion.correction import PromptCorrection, evidence, observe
from qcfuse.fusion.interface import KV, CachedPrompt, KVPool, Model, all_heads, join, to_device
from qcfuse.fusion.lookahead import Draft, Drift, draft, measure_drift
from qcfuse.fusion.probe import (
    Probe,
    SharedProbe,
    attention_received,
    check_layers,
    key_norms,
    out_of_sight,
    queries_and_keys,
)
from qcfuse_kernels import RowLayout

# What a method can find out about a prompt.


class Context:
    """What a selector can learn about the cached passage tokens of one prompt.

    Tensors are on the CPU, and cover the heads of all tensor-parallel ranks.
    """

    tokens: Tensor
    """[tokens]: their ids."""
    positions: Tensor
    """[tokens]: where they stand in the prompt."""
    offsets: Tensor
    """[tokens]: where they stand in their passage."""
    question: Tensor
    """[question tokens]: the ids of the question, with the template's suffix."""
    prefix_length: int
    """How many tokens stand before the first passage."""
    layers: int
    """The model's depth."""
    critical_layers: tuple[int, ...]
    """Those of the model's profile."""
    has_ranker: bool
    """Whether `expected_harm` gives scores."""
    is_hybrid: bool
    """If so, the tokens that score highest only vote for their passages, which are recomputed whole."""

    def __init__(
        self,
        prompt: CachedPrompt,
        critical_layers: tuple[int, ...],
        prober: SharedProbe,
        passes: list[Probe | Drift | Draft],
        foreseen: Sequence[int],
        correction: PromptCorrection | None,
    ) -> None:
        """`passes` gets those through the model that the selector asks for.

        A probe also covers the `foreseen` layers, so that asking for them later costs no other.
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
        self._foreseen = foreseen

    @cached_property
    def expected_drift(self) -> Tensor:
        """[tokens]: how wrong their cached KV is likely to be, up to a factor. All 1 with no correction."""
        return self._correction.expected_drift if self._correction else torch.ones(len(self.tokens))

    def attention(self, layers: Sequence[int]) -> Tensor:
        """[layers, tokens]: the question's attention to each token, averaged over heads and question tokens.

        The question runs over the prefix and the anchors. Of the full KV, only these layers' K is read.
        """
        received = [
            self._received(*own) for own in queries_and_keys(self._prompt, self._probe(layers), layers)
        ]
        return self._model.mean_over_ranks(torch.stack(received)).cpu()

    def attention_by_head(self, layer: int) -> Tensor:
        """[heads, tokens]: like `attention` at one layer, but not averaged over the heads."""
        ((_, queries, keys),) = queries_and_keys(self._prompt, self._probe([layer]), [layer])
        shared = keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
        heads = zip(queries.split(1, dim=1), shared.split(1, dim=1), strict=True)
        return all_heads(self._model, torch.stack([self._received(layer, *head) for head in heads]), 0).cpu()

    def key_norms(self, layer: int) -> Tensor:
        """[tokens]: the length of each cached key, averaged over heads. Only this layer's K is read."""
        check_layers(self._model, [layer])
        return key_norms(
            self._model, fetch_keys(self._model, layer, join(self._source.keys(layer).result()))
        ).cpu()

    def kv(self, layer: int) -> tuple[Tensor, Tensor]:
        """The cached keys, rotated to their positions, and values: each [tokens, KV heads, head size]."""
        check_layers(self._model, [layer])
        stored = KV.join(self._source.layer(layer).result())
        keys, values = Repositioner(self._model, self._source.shifts).kv(layer, stored)
        return all_heads(self._model, keys, 1).cpu(), all_heads(self._model, values, 1).cpu()

    def drift(self, layer: int) -> Tensor:
        """[tokens]: the squared distance between each token's exact and cached values at `layer`.

        The whole prompt runs up to that layer, and its exact KV there and below is kept for the answer.
        """
        self._passes.append(drift := measure_drift(self._prompt, layer))
        return drift.distances

    def draft(self, count: int, layers: Sequence[int] | None = None) -> Draft:
        """Decode `count` tokens greedily over the cached KV, of which all is read and none is corrected.

        Their attention is that at `layers`, or else at the critical ones.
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
        observed = observe(self._prompt, self._probe(layers), layers)
        scores = ranker(evidence(observed, self._correction.features, self._correction.fitted.drift))
        return self._model.mean_over_ranks(scores).softmax(0).cpu()  # So that no rank rounds its own way.

    def _probe(self, layers: Sequence[int]) -> Probe:
        deepest = max(check_layers(self._model, layers))
        probed = next((p for p in self._passes if isinstance(p, Probe) and deepest < len(p.queries)), None)
        while probed is None or deepest >= len(probed.queries):
            self._passes.append(probed := self._prober(self._prompt, [*layers, *self._foreseen]))
        return probed

    def _received(self, layer: int, queries: Tensor, keys: Tensor) -> Tensor:
        """[tokens]: 0 for those that a sliding window hides from the whole question."""
        if (hidden := out_of_sight(self._prompt, layer)) == len(keys):
            return keys.new_zeros(hidden, dtype=torch.float32)
        if self.is_hybrid:  # Few passages can be chosen, and the first rows do not yet know what is asked.
            queries = queries[len(queries) // 2 :]
        return pad(attention_received(queries, keys[hidden:], self._model.scale), (hidden, 0))


# What a method can find out between the steps of decoding.


@dataclass(eq=False)
class DecodeStep:
    """What a method can learn just before a token of the answer runs through the model."""

    number: int
    """How many tokens of the answer stand before this one."""
    token: int
    positions: Tensor
    """[tokens]: where the tokens stand that still have their cached KV."""
    scores: Tensor
    """[tokens]: what the method's `score` gave them."""
    _model: Model
    _pool: KVPool
    _slots: Tensor
    """Up to this token's own."""
    rows: float = 0.0
    """What this step has cost so far, in rows run through the whole model."""

    @property
    def layers(self) -> int:
        """The model's depth."""
        return self._model.kv_spec.layers

    def attention(self, layer: int) -> Tensor:
        """[tokens]: this token's attention to each at a layer, averaged over the heads. It runs that far."""
        model, slots, seen = self._model, self._slots, list[Tensor]()
        check_layers(model, [layer])
        layout = RowLayout([torch.tensor([len(slots) - 1])], [slots])

        def attend(at: int, queries: Tensor, fresh: KV) -> Tensor | None:
            stored = self._pool(at)
            if at == layer:
                keys = (
                    model.attention_options[at]
                    .expand(stored.rows(slots[to_device(model, self.positions)]))
                    .keys
                )
                seen.append(attention_received(queries, keys, model.scale))
                return None
            stored.write(slots[-1:], fresh)
            return attention(model, at, queries, stored, layout)

        model.run(to_device(model, torch.tensor([self.token])), layout.positions, attend)
        self.rows += layer / model.kv_spec.layers
        return model.mean_over_ranks(seen[0]).cpu()


# What a fusion method implements. The built-in ones, in `qcfuse.methods`, use nothing else.


class Selector(ABC):
    """A fusion method: it scores the cached tokens, and the top `ratio` of them are recomputed."""

    name: str = "custom"
    """What the stats call it."""
    encoding: str = "primed"
    """What stands before a chunk when its KV is computed: nothing if "bare", and else a fixed chat opening.

    With "kin", a chunk that shares a template with others also gets made-up passages of that template.
    """
    primer_text: str | None = None
    """Text to prime with, in place of the built-in passages."""
    corrected: bool = False
    """Whether to add the model's fitted correction, if it has one. That is for the plain primed KV only."""
    cautious: bool = False
    """Whether a request that gives no ratio computes more where its passages look alike."""
    anchor_rule: str = "high-norm"
    """Which of a chunk's tokens the probe sees: "high-norm", "low-norm", "attention", "none" or "all"."""
    anchor_share: float = 0.1
    """How many of them, for the first three rules and for `score_anchors`."""
    encode_adapter: Path | None = None
    """A LoRA adapter that is on while a chunk is encoded, and at no other time."""
    row_adapter: Path | None = None
    """One that is on for the rows that a fused prefill computes, from the first passage to the question."""

    @abstractmethod
    def score(self, context: Context) -> Tensor:
        """[tokens]: how much each of `context.tokens` deserves recomputing."""

    def layers_to_probe(self, context: Context) -> Sequence[int]:
        """The layers whose attention `score` will ask for. Others cost a probe when they are asked for."""
        return ()

    def choose_ratio(self, context: Context, scores: Tensor, ratio: float) -> float:
        """The share of the tokens to recompute, given the request's. A request for 0 or 1 gets just that."""
        return ratio

    def layer_budget(self, context: Context) -> Sequence[float] | None:
        """For each layer, the share of the selected tokens that is recomputed there. It may only fall.

        Those that score highest go deepest. None takes all of them through every layer.
        """
        return None

    def correct_kv(self, context: Context, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """What to place at a layer, in this prompt, for what `context.kv(layer)` gives."""
        return keys, values

    def recompute_while_decoding(self, step: DecodeStep) -> Tensor | None:
        """Which of `step.positions` to recompute before the answer's next step, as indices into them."""
        return None

    def primer_for(self, tokens: Sequence[int]) -> Sequence[int] | None:
        """Token ids to encode a chunk behind, after the primer. None leaves that to `encoding`.

        The same chunk must always get the same, since they are part of its entry's name.
        """
        return None

    def transform_kv(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """What to store for a chunk. All four are [layers, tokens, KV heads, head size]."""
        return keys, values

    def score_anchors(self, keys: Tensor, values: Tensor) -> Tensor | None:
        """[tokens]: the highest become a chunk's anchors. None leaves the choice to `anchor_rule`."""
        return None


def overrides(selector: Selector | None, hook: str) -> bool:
    return selector is not None and getattr(type(selector), hook) is not getattr(Selector, hook)
