"""The fitted corrections that one engine can use."""

import logging
from functools import lru_cache
from pathlib import Path

import torch

from qcfuse.errors import StoreError
from qcfuse.fusion.correction import Correction
from qcfuse.fusion.seam import Model
from qcfuse.models.corrections import fitted_for, read_correction

log = logging.getLogger(__name__)


class Corrections:
    """`get` reads each once. With several ranks, all must make the same calls."""

    def __init__(self, model: Model, store: Path, fingerprint: str) -> None:
        def get(name: str, primer: tuple[int, ...]) -> Correction | None:
            correction = None
            try:
                correction = read_correction(name, store, fitted_for(fingerprint, primer)).for_model(model)
            except StoreError as error:
                log.warning(
                    "Cached KV is not corrected, and the default ratio is higher to make up for that: %s. "
                    "`qcfuse calibrate` fits a correction.",
                    error,
                )
            return None if model.mean_over_ranks(torch.tensor(float(correction is None))) else correction

        self.get = lru_cache(4)(get)
