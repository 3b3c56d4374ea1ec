"""A model's profile: its critical layers, its fitted correction and its default ratios.

A profile ships with QCFuse or is saved in the store by calibration, and replicas can share it.
"""

import json
import logging
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from qcfuse.config import DEFAULT_RATIO
from qcfuse.errors import StoreError
from qcfuse.fusion.correction import correction_file_name, ranker_layers
from qcfuse.fusion.method_api import Selector, overrides
from qcfuse.models.spec import ModelSpec
from qcfuse.store.folder import StoreFolder

log = logging.getLogger(__name__)


CorrectionName = Annotated[str, Field(pattern="^[0-9a-z-]{1,64}$")]


@dataclass(frozen=True)
class FittedCorrection:
    """A reference to a fitted correction."""

    name: CorrectionName
    ratio: Annotated[float, Field(ge=0, le=1)]
    """The default ratio for a method that uses the correction."""


@dataclass(frozen=True)
class ModelProfile:
    """The fusion settings that suit one model."""

    critical_layers: tuple[int, ...]
    """The layers at which the question's attention selects tokens, counted from 0."""
    ratio: float = DEFAULT_RATIO
    """The default ratio for KV that is not corrected."""
    correction: FittedCorrection | None = None

    def correction_for(self, method: Selector | None) -> FittedCorrection | None:
        """The correction, if the method uses it. It suits only unaltered KV behind the built-in primer."""
        if method is None or not method.corrected or method.encoding == "bare":
            return None
        shapes = any(overrides(method, hook) for hook in ("transform_kv", "primer_for", "correct_kv"))
        return None if shapes or method.primer_text is not None or method.encode_adapter else self.correction

    def ratio_for(self, method: Selector | None) -> float:
        return (self.correction_for(method) or self).ratio

    def probe_depth(self, layers: int) -> int:
        """How many of the model's `layers` the default method's probe runs, and keeps anchors for."""
        critical = max(self.critical_layers)
        return max(ranker_layers(critical, layers)) if self.correction else critical


# Keyed by family, depth, width and vocabulary size, so that a local copy or a fine-tune matches too.
_SHIPPED = {
    ("llama", 30, 576, 49152): ModelProfile((20,), correction=FittedCorrection("smollm2-135m", 0.125)),
    ("llama", 32, 960, 49152): ModelProfile((20,), correction=FittedCorrection("smollm2-360m", 0.1)),
    ("granitemoehybrid", 28, 1024, 100352): ModelProfile(
        (16,), correction=FittedCorrection("granite-4-350m", 0.15)
    ),
    ("llama", 32, 4096, 128256): ModelProfile((14,)),  # Llama-3.1-8B; this and the rest are as published
    ("mistral", 32, 4096, 32768): ModelProfile((16,)),  # Mistral-7B-v0.3
    ("qwen3", 36, 4096, 151936): ModelProfile((20,)),  # Qwen3-8B
    ("qwen3", 40, 5120, 151936): ModelProfile((24,)),  # Qwen3-14B
}


def _shipped(spec: ModelSpec) -> ModelProfile | None:
    config = spec.config
    return _SHIPPED.get((config.model_type, config.num_hidden_layers, config.hidden_size, config.vocab_size))


def _middle_layer(spec: ModelSpec) -> int:
    """The layer nearest the middle, preferring one with no sliding window."""
    windows = spec.sliding_windows
    return min(range(len(windows)), key=lambda layer: (bool(windows[layer]), abs(layer - len(windows) // 2)))


def has_shipped_profile(spec: ModelSpec) -> bool:
    return _shipped(spec) is not None


def profile_path(folder: StoreFolder, spec: ModelSpec) -> Path:
    return folder.path / f"profile-{spec.signature()}.json"


def load_profile(folder: StoreFolder, spec: ModelSpec) -> ModelProfile:
    """The store's calibrated profile, or else the shipped one, or else one that probes a middle layer."""
    depth, path = spec.layers, profile_path(folder, spec)
    try:
        profile = TypeAdapter(ModelProfile).validate_json(path.read_bytes())
    except FileNotFoundError:
        return _shipped(spec) or ModelProfile((_middle_layer(spec),))
    except (OSError, ValidationError):
        profile = ModelProfile(())
    layers = profile.critical_layers
    if not layers or not 0 <= min(layers) <= max(layers) < depth or not 0 <= profile.ratio <= 1:
        raise StoreError(f"{path} is not a profile of {spec.name}. Delete it, and run `qcfuse calibrate`.")
    return profile


def warn_if_uncalibrated(folder: StoreFolder, spec: ModelSpec, profile: ModelProfile) -> None:
    if not profile.correction and not profile_path(folder, spec).exists():
        command = shlex.join(["qcfuse", "calibrate", "--store", str(folder.path), "--model", spec.name])
        log.warning(
            "This model is not calibrated, so its cached KV is not corrected and the default ratio is %g. "
            "Run `%s`.",
            profile.ratio,
            command,
        )


def remove_unused_corrections(
    folder: StoreFolder, spec: ModelSpec, among: Mapping[str, FittedCorrection]
) -> None:
    """Delete the files of those candidate corrections that the saved profile does not name."""
    used = load_profile(folder, spec).correction
    for name in {fitted.name for fitted in among.values()} - {used and used.name}:
        (folder.path / correction_file_name(name)).unlink(missing_ok=True)


def save_profile(
    folder: StoreFolder, spec: ModelSpec, profile: ModelProfile, evidence: dict[str, Any]
) -> Path:
    path = profile_path(folder, spec)
    folder.write(path, json.dumps({"model": spec.name, **asdict(profile), **evidence}, indent=2))
    return path


def share_calibration(url: str, folder: StoreFolder, spec: ModelSpec) -> None:
    """Upload the local calibration to the shared store, or download that one, whichever is newer."""
    from qcfuse.store.shared.connection import PREFIX, Connection, Unavailable, add_checksum, strip_checksum

    connection, key, path = Connection(url), f"{PREFIX}profile:{spec.signature()}", profile_path(folder, spec)
    local_time = path.stat().st_mtime_ns // 10**9 if path.exists() else 0
    with suppress(Unavailable):
        saved = strip_checksum(key, connection.run(lambda client: client.get(key))) or b'[0, "", ""]'
        head, _, correction = saved.partition(b"\n")
        shared_time, profile, name = json.loads(head)
        if local_time > shared_time:
            fitted = load_profile(folder, spec).correction
            file = folder.path / correction_file_name(name := fitted.name if fitted else "")
            value = json.dumps([local_time, path.read_text(), name]).encode() + b"\n"
            value += file.read_bytes() if file.exists() else b""
            connection.run(lambda client: client.set(key, add_checksum(key, value)), long_timeout=True)
        elif local_time < shared_time:
            try:
                folder.make()
                if correction and name.replace("-", "").isalnum():
                    folder.write(folder.path / correction_file_name(name), correction)
                folder.write(path, profile)
                os.utime(path, (shared_time, shared_time))
            except (StoreError, OSError) as error:
                log.warning("The shared store's calibration is not used. %s", error)
