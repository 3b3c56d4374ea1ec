"""Finding a model's files, and deciding whether fusion can serve it."""

import json
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import AutoConfig, GenerationConfig

from qcfuse.errors import ModelError, RequestError
from qcfuse.fusion.seam import Geometry
from qcfuse.hashing import digest
from qcfuse.models.hub import download

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# The schemes whose frequencies do not depend on the prompt's length.
_MOVABLE_ROPE = ("default", "linear", "llama3", "yarn")
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def _why_unsupported(config: Any) -> str | None:
    architecture = FAMILIES[config.model_type]
    rope = config.rope_parameters or {}
    if config.architectures and architecture not in config.architectures:
        return f"it is a {config.architectures[0]}, not a {architecture}"
    if (scheme := rope.get("rope_type", "default")) not in _MOVABLE_ROPE:
        return f"keys under {scheme!r} RoPE cannot be moved (supported: {', '.join(_MOVABLE_ROPE)})"
    if (rope.get("partial_rotary_factor") or 1) != 1:
        return "its RoPE is partial (partial_rotary_factor)"
    if getattr(config, "rope_interleaved", False) or not getattr(config, "rope_is_neox_style", True):
        return "its RoPE is interleaved"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal"
    return None


@dataclass(frozen=True)
class ModelSpec:
    """A model that fusion can serve. Making one fetches no weights."""

    name: str
    """A hub name or an absolute path."""
    folder: Path
    config: Any
    generation: Any
    revision: str | None = None
    cache: str | None = None
    """The folder that the hub's files go to, if it is not the usual one."""

    @classmethod
    def find(cls, name: str, revision: str | None = None, cache: str | None = None) -> "ModelSpec":
        folder = download(name, _SMALL_FILES, revision, cache)
        try:
            family = json.loads((folder / "config.json").read_bytes()).get("model_type")
            if family not in FAMILIES:
                raise ModelError(
                    f"Model {name!r} is of type {family!r}, which fusion does not support. "
                    f"Choose a model of type {', '.join(FAMILIES)}."
                )
            config = AutoConfig.from_pretrained(folder)
            if (folder / "generation_config.json").exists():
                generation = GenerationConfig.from_pretrained(folder)
            else:
                generation = GenerationConfig.from_model_config(config)
        except ModelError:
            raise
        except Exception as error:  # Transformers' validators have no common base.
            raise ModelError(f"Cannot read the config of model {name!r}: {error}") from error
        if reason := _why_unsupported(config):
            raise ModelError(f"Fusion cannot serve model {name!r}: {reason}. Choose another model.")
        name = str(folder) if Path(name).expanduser().is_dir() else name
        return cls(name, folder, config, generation, revision, cache)

    @property
    def window(self) -> tuple[int, str]:
        """The most positions that can be served, and what sets that limit."""
        config = self.config
        rope = config.rope_parameters or {}
        longest = config.max_position_embeddings
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            longest = max(longest, int(rope["factor"] * rope.get("original_max_position_embeddings", 0)))
        sliding = getattr(config, "sliding_window", None) if config.model_type != "llama" else None
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
        if sliding and sliding < longest and "sliding_attention" in layer_types:
            return sliding, "sliding window"
        return longest, "context window"

    def geometry(self, dtype: torch.dtype) -> Geometry:
        config = self.config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return Geometry(config.num_hidden_layers, config.num_key_value_heads, head_size, dtype)

    def weight_files(self) -> list[Path]:
        """Fetches them if need be."""
        index = self.folder / "model.safetensors.index.json"
        names = ["model.safetensors"]
        if index.exists() and not (self.folder / names[0]).exists():
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if not all((self.folder / name).exists() for name in names):
            download(self.name, names, self.revision, self.cache)
        if missing := [name for name in names if not (self.folder / name).exists()]:
            raise ModelError(f"Model {self.name!r} has no {missing[0]}. Save its weights as safetensors.")
        return [self.folder / name for name in names]

    def signature(self) -> str:
        """A hash of the config, whatever the model is called."""
        config = json.loads((self.folder / "config.json").read_bytes())
        for label in ("_name_or_path", "transformers_version"):
            config.pop(label, None)
        return digest(json.dumps(config, sort_keys=True))

    def fingerprint(self) -> str:
        """A hash of the weights and the config."""
        weights = xxhash.xxh3_128()
        for path in self.weight_files():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                weights.update(data)
        return digest(weights.digest(), self.signature())


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = str(name).partition(":")
    if kind == "cpu" and not number:
        return torch.device("cpu")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise RequestError(f"There is no device {name!r}. Choose auto, cpu, cuda or cuda:N.")
    if int(number or 0) >= torch.cuda.device_count():
        raise RequestError(f"PyTorch sees {torch.cuda.device_count()} GPUs, so not {name!r}. Choose cpu.")
    return torch.device(name)


def named_dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise RequestError(f"There is no dtype {name!r}. Choose from {', '.join(_DTYPES)}, or leave it out.")
    return _DTYPES[name]


def choose_dtype(name: str, device: torch.device, spec: ModelSpec) -> torch.dtype:
    if name != "auto":
        return named_dtype(name)
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if native and spec.config.dtype != torch.float16 else torch.float16
    # Without these instructions a CPU multiplies bfloat16 several times slower than float32.
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()  # noqa: SLF001
    return torch.bfloat16 if native and spec.config.dtype == torch.bfloat16 else torch.float32


def choose_kv_dtype(name: str, compute: torch.dtype) -> torch.dtype:
    if name == "auto" or _DTYPES.get(name) == compute:
        return compute
    if name in ("bfloat16", "float16", "int8"):
        return getattr(torch, name)
    raise RequestError(f"kv_dtype {name!r} is not supported. Choose auto, bfloat16, float16 or int8.")
