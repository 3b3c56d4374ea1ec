"""The files of fitted corrections: those that come with QCFuse, and those that a store keeps."""

import logging
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qcfuse.correction import features
from qcfuse.correction.ranker import Ranker
from qcfuse.correction.shift import Correction
from qcfuse.errors import StoreError
from qcfuse.fusion.seam import KV, Model
from qcfuse.hashing import digest

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("fitted")
_ALWAYS = (*KV._fields, "drift")
_OF_RANKER = tuple(f"ranker.{name}" for name in Ranker._fields)
_UNUSED = ("ranker.capitals", "ranker.digits")
"""A store's file may end with these. They count only towards its checksum."""


def file_name(name: str) -> str:
    return f"correction-{name}.safetensors"


def fitted_for(fingerprint: str, primer: tuple[int, ...]) -> str:
    """Names all that a correction depends on."""
    return digest(fingerprint, primer, [features.VERSION])


def _checksum(tensors: Iterable[Tensor], identity: str) -> str:
    return digest(identity, *(tensor.numpy().tobytes() for tensor in tensors))


def serialise(correction: Correction, identity: str) -> bytes:
    shifts = (half.to("cpu", torch.float16) for half in correction.shifts)
    parts = (*shifts, correction.drift, *(correction.ranker or ()))
    tensors = {name: part.contiguous() for name, part in zip(_ALWAYS + _OF_RANKER, parts, strict=False)}
    return safetensors.torch.save(
        tensors, {"for": identity, "checksum": _checksum(tensors.values(), identity)}
    )


def read_correction(name: str, store: Path, identity: str) -> Correction:
    """Raises `StoreError`, with the cause, unless it is there, sound, and fitted for `identity`."""
    path = SHIPPED / file_name(name) if (SHIPPED / file_name(name)).exists() else store / file_name(name)
    try:
        with safe_open(path, "pt") as file:
            names = (*_ALWAYS, *_OF_RANKER, *_UNUSED)[: len(file.keys())]
            about, tensors = file.metadata(), [file.get_tensor(part).clone() for part in names]
        if about["checksum"] != _checksum(tensors, about["for"]):
            raise StoreError(f"{path} fails its checksum")
    except FileNotFoundError:
        raise StoreError(f"there is no {path}") from None
    except (OSError, SafetensorError, LookupError, TypeError) as error:
        raise StoreError(f"{path} cannot be read ({error})") from error
    if about["for"] != identity:
        raise StoreError(f"{path.name} was fitted for other weights, or another chat template")
    keys, values, drift, *ranker = tensors[: len(_ALWAYS + _OF_RANKER)]
    return Correction(KV(keys, values), drift, Ranker(*ranker) if ranker else None)


Corrections = Callable[[str, tuple[int, ...]], Correction | None]
"""Gives the correction of that name for that primer, if it can be used."""


def corrections_for(model: Model, store: Path, fingerprint: str) -> Corrections:
    """Each is read once. With several ranks, all must make the same calls."""

    @lru_cache(4)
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

    return get
