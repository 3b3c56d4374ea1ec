"""What a method can find out about a prompt."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.config import check_number
from qcfuse.correction.ranker import evidence, observe
from qcfuse.correction.shift import PromptCorrection
from qcfuse.fusion.anchors import key_norms
from qcfuse.fusion.draft import Draft, draft
from qcfuse.fusion.drift import Drift, measure_drift
from qcfuse.fusion.probe import (
    Probe,
    SharedProbe,
    attention_received,
    check_layers,
    out_of_sight,
    queries_and_keys,
)
from qcfuse.fusion.rotary import Repositioner, fetch_keys
from qcfuse.fusion.seam import KV, CachedPrompt, all_heads, join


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
        self.layers, self.critical_layers = prompt.model.geometry.layers, critical_layers
        self.has_ranker = bool(correction and correction.fitted.ranker)
        self.is_hybrid = bool(prompt.model.blank)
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
