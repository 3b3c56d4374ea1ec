"""A fitted guess at the difference between exact and cached KV, which is added as the KV is placed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.fusion.features import describe
from qcfuse.fusion.ranker import Ranker
from qcfuse.fusion.rotary import fetch
from qcfuse.fusion.seam import KV, Model


@dataclass(frozen=True)
class Correction:
    """The shifts and the drift are linear in the features of `qcfuse.fusion.features`."""

    shifts: KV
    """Stacked, with a row for each feature. Keys are as stored, before they are moved."""
    drift: Tensor
    """[features], on the CPU: gives the log of a token's squared error, up to a constant."""
    ranker: Ranker | None = None

    def for_model(self, model: Model) -> "Correction":
        """With this rank's heads only, on its device. Ranks share a head if there are too few."""
        first = model.rank * self.shifts.keys.shape[2] // model.ranks
        own = (half[:, :, first : first + model.geometry.kv_heads] for half in self.shifts)
        shifts = KV(*(half.to(model.device, model.geometry.dtype).contiguous() for half in own))
        ranker = self.ranker and Ranker(self.ranker.layers, *(t.to(model.device) for t in self.ranker[1:]))
        return Correction(shifts, self.drift, ranker)

    def of_prompt(self, prompt: Tensor, positions: Tensor, offsets: Tensor) -> "PromptCorrection":
        return PromptCorrection(self, positions, describe(prompt, positions, offsets))


class PromptCorrection(NamedTuple):
    """A correction, with the features of one prompt's cached tokens."""

    fitted: Correction
    positions: Tensor
    features: Tensor

    @property
    def expected_drift(self) -> Tensor:
        """[tokens]: how far each token's cached KV is likely to be from the exact, up to a factor."""
        return (self.features @ self.fitted.drift / 2).exp()

    def corrector(self, model: Model, positions: Tensor) -> Callable[[int, KV], KV]:
        """Corrects a layer's stored KV of the tokens at `positions`, in any stored dtype."""
        shifts, dtype = self.fitted.shifts, model.geometry.dtype
        features = self.features[torch.searchsorted(self.positions, positions)].to(model.device, dtype)

        def add(stored: Tensor, shift: Tensor) -> Tensor:
            flat = fetch(model, stored).to(dtype).flatten(1)
            return torch.addmm(flat, features, shift.flatten(1)).unflatten(1, shift.shape[1:])

        return lambda layer, stored: KV(*map(add, stored, shifts.layer(layer)))
