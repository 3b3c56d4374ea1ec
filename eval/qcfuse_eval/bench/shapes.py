"""Models with random weights, for timing with no network."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from qcfuse.errors import RequestError
from qcfuse.fusion.correction import (
    Correction,
    Ranker,
    correction_file_name,
    correction_identity,
    ranker_layers,
    serialise,
    token_features,
)
from qcfuse.fusion.interface import KV
from qcfuse.model_profile import FittedCorrection, ModelProfile, save_profile
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.store.folder import StoreFolder
from qcfuse_eval.data.sample import CORPUS

_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant: "
_FIELDS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)
SHAPES = {
    "Llama-3.1-8B": ("llama", 32, 4096, 14336, 32, 8, 128256),
    "Mistral-7B-v0.3": ("mistral", 32, 4096, 14336, 32, 8, 32768),
    "Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 8, 151936),
    "SmolLM2-360M": ("llama", 32, 960, 2560, 15, 5, 49152),
    "SmolLM2-135M": ("llama", 30, 576, 1536, 9, 3, 49152),
    "thin": ("llama", 32, 16, 32, 2, 1, 2000),
    "tiny": ("llama", 2, 16, 32, 2, 1, 2000),
}
"""Each shape's `_FIELDS`. In "thin" and "tiny" the time goes to the host. "tiny" is also an embedder."""
_CALIBRATED_RATIO, _CRITICAL_SHARE, _RANKER_UNITS = 0.1, 0.625, 128
"""These are what calibration gave for SmolLM2-360M."""


def _save_tokenizer(folder: Path, vocabulary: int) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train(sorted(map(str, CORPUS.iterdir())), trainer)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="</s>", chat_template=_TEMPLATE
    ).save_pretrained(folder)


def _save_weights(folder: Path, config: Any) -> None:
    """Save a file for each layer. The random numbers repeat, since drawing billions would take minutes."""
    with torch.device("meta"):
        wanted = AutoModelForCausalLM.from_config(config).state_dict()
    draw = torch.Generator().manual_seed(0)
    noise = torch.randn(1 << 20, generator=draw) * config.hidden_size**-0.5
    files: dict[str, list[str]] = {}
    for name in wanted:
        files.setdefault(".".join(name.split(".")[:3]) + ".safetensors", []).append(name)

    def weight(shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=config.dtype)
        repeats = -(-shape.numel() // len(noise))
        return noise.to(config.dtype).repeat(repeats)[: shape.numel()].view(shape)

    for file, names in files.items():
        tensors = {name: weight(wanted[name].shape) for name in names}
        safetensors.torch.save_file(tensors, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: file for file, names in files.items() for name in names}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def shape_config(shape: str, layers: int | None = None) -> Any:
    if shape not in SHAPES:
        raise RequestError(f"There is no shape {shape!r}. Choose one of {', '.join(SHAPES)}.")
    fields: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    fields |= {"num_hidden_layers": layers or fields["num_hidden_layers"], "sliding_window": None}
    dtype = torch.float32 if shape in ("thin", "tiny") else torch.bfloat16
    config = AutoConfig.for_model(**fields, max_position_embeddings=1 << 16, eos_token_id=0, dtype=dtype)
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    return config


def save_random_model(folder: Path, shape: str, layers: int | None = None) -> Path:
    """Save a model of this shape with random weights, and a tokenizer trained on the sample corpus."""
    config = shape_config(shape, layers)
    config.save_pretrained(folder)
    _save_tokenizer(folder, config.vocab_size)
    _save_weights(folder, config)
    return folder


def save_random_calibration(folder: StoreFolder, spec: ModelSpec) -> None:
    """Save a random shift and ranker, which cost a request as much time as fitted ones do."""
    kv_spec, draw = spec.kv_spec(torch.float32), torch.Generator().manual_seed(0)
    layers = ranker_layers(critical := round(_CRITICAL_SHARE * kv_spec.layers), kv_spec.layers)
    features = token_features(*[torch.arange(8)] * 3).shape[1]
    columns = 2 * len(layers) * spec.config.num_attention_heads + 3 + features + 1  # See `evidence`.

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=draw) / 100

    shifts = KV(*noise(2, kv_spec.layers, features, kv_spec.kv_heads, kv_spec.head_size))
    ranker = Ranker(torch.tensor(layers), noise(columns, _RANKER_UNITS), *map(noise, [_RANKER_UNITS] * 2))
    identity = correction_identity(spec.fingerprint(), PromptBuilder(spec).primer(None))
    folder.save(folder.settings.overridden(model=spec.name))
    folder.write(
        folder.path / correction_file_name("random"),
        serialise(Correction(shifts, noise(features), ranker), identity),
    )
    save_profile(
        folder, spec, ModelProfile((critical,), correction=FittedCorrection("random", _CALIBRATED_RATIO)), {}
    )
