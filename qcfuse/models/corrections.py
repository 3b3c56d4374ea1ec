"""The files of fitted corrections: those that come with QCFuse, and those that a store keeps."""

from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from qcfuse.errors import StoreError
from qcfuse.fusion import features
from qcfuse.fusion.correction import Correction
from qcfuse.fusion.seam import KV
from qcfuse.hashing import digest

SHIPPED = Path(__file__).with_name("fitted")


def file_name(name: str) -> str:
    return f"correction-{name}.safetensors"


def fitted_for(fingerprint: str, primer: tuple[int, ...]) -> str:
    """Names all that a correction depends on."""
    return digest(fingerprint, primer, [features.VERSION])


def _checksum(correction: Correction, identity: str) -> str:
    return digest(identity, *(tensor.numpy().tobytes() for tensor in (*correction.shifts, correction.drift)))


def serialise(correction: Correction, identity: str) -> bytes:
    small = Correction(KV(*(half.to("cpu", torch.float16) for half in correction.shifts)), correction.drift)
    tensors = {
        name: own.contiguous() for name, own in (*small.shifts._asdict().items(), ("drift", small.drift))
    }
    return safetensors.torch.save(tensors, {"for": identity, "checksum": _checksum(small, identity)})


def read_correction(name: str, store: Path, identity: str) -> Correction:
    """Raises `StoreError`, with the cause, unless it is there, sound, and fitted for `identity`."""
    path = SHIPPED / file_name(name) if (SHIPPED / file_name(name)).exists() else store / file_name(name)
    try:
        with safe_open(path, "pt") as file:
            keys, values, drift = (file.get_tensor(part).clone() for part in (*KV._fields, "drift"))
            about, correction = file.metadata(), Correction(KV(keys, values), drift)
        if about["checksum"] != _checksum(correction, about["for"]):
            raise StoreError(f"{path} fails its checksum")
    except FileNotFoundError:
        raise StoreError(f"there is no {path}") from None
    except (OSError, SafetensorError, LookupError, TypeError) as error:
        raise StoreError(f"{path} cannot be read ({error})") from error
    if about["for"] != identity:
        raise StoreError(f"{path.name} was fitted for other weights, or another chat template")
    return correction
