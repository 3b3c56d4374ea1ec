"""Reading a method's LoRA adapter in PEFT's format. No engine can apply one to only some rows."""

import json
import re
from functools import lru_cache
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from qcfuse.errors import RequestError
from qcfuse.fusion.interface import LoRAAdapter, Model
from qcfuse.utils.hashing import content_digest

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

_WEIGHT = re.compile(r".*\blayers\.(\d+)\.([\w.]+)\.lora_[AB]\.weight")
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "target_parameters")


def read_adapter(folder: Path, method: str, model: Model) -> LoRAAdapter:
    try:
        if model.ranks > 1:
            raise ValueError("a method's adapter does not work under tensor parallelism")
        weights = _read(Path(folder), content_digest(Path(folder)), model.device, model.kv_spec.dtype)
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise RequestError(f"Method {method!r} cannot use the adapter in {folder}: {error}.") from error
    return LoRAAdapter(method, weights)


@lru_cache(8)
def _read(
    folder: Path, _content: str, device: torch.device, dtype: torch.dtype
) -> dict[tuple[int, str], tuple[torch.Tensor, torch.Tensor]]:
    """`_content` is a hash of the files, so that the cache misses when they change."""
    config = json.loads((folder / ADAPTER_FILES[0]).read_bytes())
    if variant := next(filter(config.get, _VARIANTS), None):
        raise ValueError(f"it has {variant}, and only plain LoRA is supported")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    tensors, weights = safetensors.torch.load_file(folder / ADAPTER_FILES[1]), {}
    for name, tensor in tensors.items():
        if not (found := _WEIGHT.fullmatch(name)):
            raise ValueError(f"{name} is not a LoRA weight of a linear layer within the model's layers")
        if ".lora_A." in name:
            up = tensors[name.replace(".lora_A.", ".lora_B.")] * scale
            weights[int(found[1]), found[2]] = tensor.T.to(device, dtype), up.T.to(device, dtype)
    return weights
