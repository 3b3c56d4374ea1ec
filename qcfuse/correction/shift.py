"""A fitted guess at the difference between exact and cached KV, which is added as the KV is placed."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.correction.features import describe
from qcfuse.correction.ranker import Ranker
from qcfuse.fusion.seam import KV, Model, sent
from qcfuse_kernels import Shift


@dataclass(frozen=True)
class Correction:
    """The shifts and the drift are linear in the features of `qcfuse.correction.features`."""

    shifts: KV
    """Stacked, with a row for each feature. Keys are as stored, before they are moved."""
    drift: Tensor
    """[features]: gives the log of a token's squared error, up to a constant."""
    ranker: Ranker | None = None

    def for_model(self, model: Model) -> "Correction":
        """With this rank's heads only, on its device. Ranks share a head if there are too few."""
        first = model.rank * self.shifts.keys.shape[2] // model.ranks
        own = (half[:, :, first : first + model.geometry.kv_heads] for half in self.shifts)
        shifts = KV(*(half.to(model.device, model.geometry.dtype).contiguous() for half in own))
        ranker = self.ranker and Ranker(self.ranker.layers, *(t.to(model.device) for t in self.ranker[1:]))
        return Correction(shifts, self.drift.to(model.device), ranker)

    def of_prompt(self, prompt: Tensor, positions: Tensor, offsets: Tensor) -> "PromptCorrection":
        given = (part.to(self.drift.device, non_blocking=True) for part in (prompt, positions, offsets))
        return PromptCorrection(self, positions, describe(*given))


class PromptCorrection(NamedTuple):
    """A correction, with the features of one prompt's cached tokens."""

    fitted: Correction
    positions: Tensor
    features: Tensor

    @property
    def expected_drift(self) -> Tensor:
        """[tokens]: how far each token's cached KV is likely to be from the exact, up to a factor."""
        return (self.features @ self.fitted.drift / 2).exp().cpu()

    def shift(self, model: Model, positions: Tensor) -> Shift:
        """What is added to the stored KV of the tokens at `positions`, at every layer."""
        features = self.features
        if len(positions) < len(self.positions):
            features = features[sent(model, torch.searchsorted(self.positions, positions))]
        return Shift(features.to(model.geometry.dtype), *self.fitted.shifts)
