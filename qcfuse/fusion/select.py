"""Deciding which context tokens to recompute."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from qcfuse._clock import Stopwatch
from qcfuse.errors import RequestError
from qcfuse.fusion.probe import attention_received, probe
from qcfuse.fusion.rotary import Mover
from qcfuse.fusion.seam import KV, KVSource, Model, Pool


class Context:
    """What a selector can learn about the cached passage tokens of one prompt."""

    tokens: Tensor
    """[tokens]: their ids."""
    positions: Tensor
    """[tokens]: where they stand in the prompt."""
    layers: int
    """The model's depth."""

    def __init__(
        self,
        model: Model,
        pool: Pool,
        prefix_slots: Tensor,
        prompt: Tensor,
        question_start: int,
        source: KVSource,
        clock: Stopwatch,
    ) -> None:
        self.tokens = prompt[source.positions]
        self.positions = source.positions
        self.layers = model.geometry.layers
        self._model, self._source, self._clock = model, source, clock
        self._pool, self._prefix_slots = pool, prefix_slots
        self._prompt, self._question_start = prompt, question_start

    def attention(self, layers: Sequence[int]) -> Tensor:
        """[layers, tokens]: the question's attention to each token, averaged over heads and question tokens.

        The question runs over the prefix and the anchors. Of the full KV, only these layers' K is read.
        """
        if not layers or not all(0 <= layer < self.layers for layer in layers):
            raise RequestError(f"The layers are {list(layers)}. Choose from 0 to {self.layers - 1}.")
        model, source = self._model, self._source
        reading_keys = [source.keys(layer) for layer in layers]

        rows, stored = source.anchors(depth=max(layers))
        anchors = Mover(model, source.shifts[rows]).kv(stored)
        queries = probe(
            model,
            self._prompt[self._question_start :],
            self._question_start,
            lambda layer: KV.join([self._pool(layer).rows(self._prefix_slots), anchors.layer(layer)]),
            layers,
        )
        self._clock.lap("probe")

        mover = Mover(model, source.shifts)
        scores = [
            attention_received(queries[layer], mover.keys(keys.result()), model.scale)
            for layer, keys in zip(layers, reading_keys, strict=True)
        ]
        return model.mean_over_ranks(torch.stack(scores)).cpu()


class Selector(ABC):
    """A fusion method: it scores the cached tokens, and the top `ratio` of them are recomputed."""

    name: str = "custom"
    """What the stats call it."""
    encoding: str = "primed"
    """What stands before a chunk when its KV is computed: "primed" (a fixed chat opening) or "bare"."""
    anchor_rule: str = "high-norm"
    """Which of a chunk's tokens become its anchors."""
    anchor_share: float = 0.1
    """How many of them do."""

    @abstractmethod
    def score(self, context: Context) -> Tensor:
        """[tokens]: how much each of `context.tokens` deserves recomputing."""


@torch.inference_mode()
def select(selector: Selector, context: Context, ratio: float) -> Tensor:
    """The positions, ascending, of the `ratio` of cached tokens that score highest."""
    count = round(ratio * len(context.positions))
    if count == 0:
        return context.positions[:0]
    scores = torch.as_tensor(selector.score(context)).cpu()
    if scores.shape != context.positions.shape or bool(scores.isnan().any()):
        raise RequestError(
            f"Method {selector.name!r} must return one number, not NaN, for each of "
            f"{len(context.positions)} tokens. It returned shape {tuple(scores.shape)}."
        )
    return context.positions[scores.argsort(descending=True, stable=True)[:count]].sort().values


def make_plan(length: int, cached: Tensor, selected: Tensor) -> Tensor:
    """The positions of a prompt to compute: the selected ones, and all that are not cached."""
    compute = torch.ones(length, dtype=torch.bool)
    compute[cached] = False
    compute[selected] = True
    return compute.nonzero().flatten()
