"""Fitting the shift and the drift: ridge regressions from a token's features to its cached KV's error."""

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
        self._gram = self._shifts = self._drift = torch.zeros((), dtype=torch.float64)

    def add(self, features: Tensor, cached: KV, exact: KV) -> Tensor:
        """[layers, 2, tokens]: the squared error that the shift leaves in these keys and values.

        Both KV are stacked, and have their keys where they were encoded.
        """
        stored = torch.stack(cached, 1).cpu().float()
        errors = (torch.stack(exact, 1).cpu().float() - stored).flatten(3)
        sizes = errors.square().mean(3) / (stored.var(2).mean((2, 3))[..., None] + _LEAST_ERROR)
        drift = (sizes[len(sizes) // 3 :].sum((0, 1)) + _LEAST_ERROR).log()  # The first layers hardly drift.
        self._gram = self._gram + features.double().T @ features.double()
        self._shifts = self._shifts + (features.T @ errors).double()
        self._drift = self._drift + (features.T @ (drift - drift.mean())).double()
        inverse = torch.linalg.inv(self._gram + _RIDGE * torch.eye(len(self._gram)))
        shifts = (inverse @ self._shifts).float()
        by_head = shifts.unflatten(3, stored.shape[3:])
        self.correction = Correction(KV(*by_head.unbind(1)), (inverse @ self._drift).float())
        return (errors - features @ shifts).square().sum(3)
