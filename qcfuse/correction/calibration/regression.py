"""Fitting the shift and the drift: ridge regressions from a token's features to its cached KV's error."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from qcfuse.correction.shift import Correction
from qcfuse.fusion.seam import KV

_RIDGE = 3.0
_LEAST_ERROR = 1e-6


class Regression:
    """It keeps only sums, so its memory does not grow with the number of prompts."""

    correction: Correction
    """Fitted to all that has been added."""

    def __init__(self) -> None:
        self._gram = self._drift = nothing = torch.zeros((), dtype=torch.float64)
        self._by_layer = defaultdict[int, Tensor](lambda: nothing)

    def add(self, features: Tensor, layers: Iterable[tuple[KV, KV]]) -> Tensor:
        """[layers, 2, tokens]: the squared error that the shift leaves in these keys and values.

        Each layer gives its cached and its exact KV, both with their keys where they were encoded.
        They come one at a time, since a long prompt's errors would fill a large model's memory.
        """
        self._gram = self._gram + features.double().T @ features.double()
        inverse = torch.linalg.inv(self._gram + _RIDGE * torch.eye(len(self._gram)))
        sizes, shifts, left = [], [], []
        for layer, pair in enumerate(layers):
            stored, exact = (torch.stack(own).cpu().float() for own in pair)
            errors = (exact - stored).flatten(2)
            sizes.append(errors.square().mean(2) / (stored.var(1).mean((1, 2))[:, None] + _LEAST_ERROR))
            self._by_layer[layer] = self._by_layer[layer] + (features.T @ errors).double()
            shift = (inverse @ self._by_layer[layer]).float()
            shifts.append(shift.unflatten(2, stored.shape[2:]))
            left.append((errors - features @ shift).square().sum(2))
        later = torch.stack(sizes[len(sizes) // 3 :])  # The first layers hardly drift.
        drift = (later.sum((0, 1)) + _LEAST_ERROR).log()
        self._drift = self._drift + (features.T @ (drift - drift.mean())).double()
        self.correction = Correction(KV(*torch.stack(shifts, 1)), (inverse @ self._drift).float())
        return torch.stack(left)
