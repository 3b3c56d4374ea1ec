"""What a selector can find out about a prompt, and what finding it out costs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.anchors import key_norms
from qcfuse.fusion.probe import attention_received, probe
from qcfuse.fusion.refresh import Refreshed, exact_layers
from qcfuse.fusion.rotary import Repositioner, fetch
from qcfuse.fusion.seam import KV, KVSource, Model, Pool
from qcfuse.trace import Trace


@dataclass(frozen=True)
class Scene:
    """A prompt whose prefix is in the pool, and whose passages are still to be fused."""

    model: Model
    pool: Pool
    prefix_slots: Tensor
    prompt: Tensor
    """[positions], on the CPU."""
    question_start: int
    source: KVSource

    def prefix(self, layer: int) -> KV:
        return self.pool(layer).rows(self.prefix_slots)


class Context:
    """What a selector can learn about the cached passage tokens of one prompt. Tensors are on the CPU."""

    tokens: Tensor
    """[tokens]: their ids."""
    positions: Tensor
    """[tokens]: where they stand in the prompt."""
    offsets: Tensor
    """[tokens]: where they stand in their passage."""
    layers: int
    """The model's depth."""

    def __init__(self, scene: Scene, anchor_rule: str, trace: Trace) -> None:
        source = scene.source
        self.tokens = scene.prompt[source.positions]
        self.positions = source.positions
        encoded_at = source.positions - source.shifts
        self.offsets = encoded_at - encoded_at[:1]
        self.layers = scene.model.geometry.layers
        self._scene, self._anchor_rule, self._trace = scene, anchor_rule, trace
        self._question = scene.prompt[scene.question_start :]
        self._source = source
        """What the recompute will load."""
        self._rows = 0.0
        """Rows run so far, each counted by the share of the layers that it went through."""
        self._attention = torch.empty(0)
        """What `attention` last gave, for the demo to show."""

    def attention(self, layers: Sequence[int]) -> Tensor:
        """[layers, tokens]: the question's attention to each token, averaged over heads and question tokens.

        The question runs over the prefix and the anchors. Of the full KV, only these layers' K is read.
        """
        self._check(layers)
        scene, model = self._scene, self._scene.model
        reading_keys = [scene.source.keys(layer) for layer in layers]
        scene.source.read_ahead()
        question, anchors = self._question, self._anchors(max(layers))
        queries = probe(
            model,
            question,
            scene.question_start,
            lambda layer: KV.join([scene.prefix(layer), anchors(layer)]),
            layers,
        )
        self._rows += len(question) * max(layers) / self.layers
        self._trace.lap("probe")

        repositioner = Repositioner(model, scene.source.shifts)
        received = [
            attention_received(queries[layer], repositioner.keys(keys.result()), model.scale)
            for layer, keys in zip(layers, reading_keys, strict=True)
        ]
        self._attention = model.mean_over_ranks(torch.stack(received)).cpu()
        return self._attention

    def drift(self, layer: int) -> Tensor:
        """[tokens]: the squared distance between each token's exact and cached values at `layer`.

        The whole prompt runs up to that layer, and its exact KV there and below is kept for the answer.
        """
        self._check([layer])
        scene, model = self._scene, self._scene.model
        reading = scene.source.layer(layer)
        start = len(scene.prefix_slots)
        exact = exact_layers(model, scene.prompt[start:], start, scene.prefix, layer + 1)
        exact = exact.rows((self.positions - start).to(model.device))
        self._source = Refreshed.of(model, scene.source, exact)
        self._rows += (len(scene.prompt) - start) * layer / self.layers
        self._trace.lap("drift")
        difference = exact.values[layer].float() - fetch(model, reading.result().values)
        return model.mean_over_ranks(difference.square().sum((1, 2))).cpu()

    def _key_norms(self, layer: int) -> Tensor:
        """[tokens]: averaged over heads. Only this layer's K is read, and moving it would change no norm."""
        model = self._scene.model
        return key_norms(model, fetch(model, self._scene.source.keys(layer).result())).cpu()

    def _anchors(self, depth: int) -> Callable[[int], KV]:
        """Gives the KV that stands in for the passages at each layer below `depth`."""
        model, source = self._scene.model, self._scene.source
        if self._anchor_rule == "none":
            return model.geometry.empty(0, model.device).layer
        if self._anchor_rule == "all":
            repositioner, reading = (
                Repositioner(model, source.shifts),
                [source.layer(layer) for layer in range(depth)],
            )
            return lambda layer: repositioner.kv(reading[layer].result())
        rows, stored = source.anchors(depth)
        return Repositioner(model, source.shifts[rows]).kv(stored).layer

    def _check(self, layers: Sequence[int]) -> None:
        if not layers or not all(0 <= layer < self.layers for layer in layers):
            raise RequestError(f"The layers are {list(layers)}. Choose from 0 to {self.layers - 1}.")
