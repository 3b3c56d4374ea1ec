"""A model that notes when each of its layers ran."""

from itertools import pairwise

from torch import Tensor

from qcfuse.fusion.seam import KV, Attend, Model
from qcfuse.trace import Interval, Trace


class TimedModel:
    """A layer's span runs from its attention to the next layer's. On a GPU these are the host's times."""

    def __init__(self, model: Model, trace: Trace) -> None:
        self._model, self._trace = model, trace
        self.geometry, self.device = model.geometry, model.device
        self.rank, self.ranks = model.rank, model.ranks
        self.scale, self.frequencies = model.scale, model.frequencies

    def run(
        self, tokens: Tensor, positions: Tensor, attend: Attend, wanted: Tensor | None = None
    ) -> Tensor | None:
        marks = []

        def marking(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
            marks.append(self._trace.now_ms())
            return attend(layer, queries, fresh)

        hidden = self._model.run(tokens, positions, marking, wanted)
        marks.append(self._trace.now_ms())
        self._trace.intervals += [
            Interval("layer", layer, *ends) for layer, ends in enumerate(pairwise(marks))
        ]
        return hidden

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        return self._model.mean_over_ranks(tensor)
