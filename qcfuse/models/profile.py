"""What is known of a model: its critical layers, and a ratio that is safe."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from qcfuse.errors import StoreError
from qcfuse.models.spec import ModelSpec
from qcfuse.query import DEFAULT_RATIO
from qcfuse.store.folder import StoreFolder


@dataclass(frozen=True)
class Profile:
    critical_layers: tuple[int, ...]
    """Counted from 0."""
    ratio: float = DEFAULT_RATIO


# By family, depth, width and vocabulary, so that a local copy or a fine-tune finds its model's.
_SHIPPED = {
    ("llama", 30, 576, 49152): Profile((20,)),  # SmolLM2-135M: see docs/quality.md
    ("llama", 32, 960, 49152): Profile((20,)),  # SmolLM2-360M
    ("llama", 32, 4096, 128256): Profile((14,)),  # Llama-3.1-8B; this and the rest are as published
    ("mistral", 32, 4096, 32768): Profile((16,)),  # Mistral-7B-v0.3
    ("qwen3", 36, 4096, 151936): Profile((20,)),  # Qwen3-8B
    ("qwen3", 40, 5120, 151936): Profile((24,)),  # Qwen3-14B
}


def _path(folder: StoreFolder, spec: ModelSpec) -> Path:
    return folder.path / f"profile-{spec.signature()}.json"


def load_profile(folder: StoreFolder, spec: ModelSpec) -> Profile:
    """The store's own if it has been calibrated, or else the shipped one, or else the middle layer."""
    config, path = spec.config, _path(folder, spec)
    depth = config.num_hidden_layers
    try:
        profile = TypeAdapter(Profile).validate_json(path.read_bytes())
    except FileNotFoundError:
        shape = (config.model_type, depth, config.hidden_size, config.vocab_size)
        return _SHIPPED.get(shape) or Profile((depth // 2,))
    except (OSError, ValidationError):
        profile = Profile(())
    layers = profile.critical_layers
    if not layers or not 0 <= min(layers) <= max(layers) < depth or not 0 <= profile.ratio <= 1:
        raise StoreError(f"{path} is not a profile of {spec.name}. Delete it, and run `qcfuse calibrate`.")
    return profile


def save_profile(folder: StoreFolder, spec: ModelSpec, profile: Profile, evidence: dict[str, Any]) -> Path:
    path = _path(folder, spec)
    folder.write(path, json.dumps({"model": spec.name, **asdict(profile), **evidence}, indent=2))
    return path
