"""Finding a model's files, in a folder or on the Hugging Face Hub, and its device, dtypes and tokenizer."""

import hashlib
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from jinja2 import TemplateError
from tokenizers.decoders import ByteLevel
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, TokenizersBackend

from qcfuse.errors import ModelError, RequestError
from qcfuse.fusion.interface import KVSpec
from qcfuse.fusion.lora import ADAPTER_FILES
from qcfuse.models import architecture
from qcfuse.utils.hashing import digest
from qcfuse.utils.processor import cpu_has_bfloat16
from qcfuse_kernels.quantise import INT4

log = logging.getLogger(__name__)

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_MARKER_ANSWER = "31415926535"


def _snapshot(name: str, patterns: list[str], revision: str | None, cache: str | None) -> str:
    fetch = partial(
        snapshot_download, name, allow_patterns=patterns, ignore_patterns=["*/*"], cache_dir=cache
    )
    try:
        return str(fetch(revision=revision))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__  # Newer clients wrap it.
        if not isinstance(refusal, HfHubHTTPError) or refusal.response.status_code != 404:
            raise
    # A mirror may name one commit and hold another. Use the config file's commit, as Transformers does.
    commit = Path(hf_hub_download(name, "config.json", revision=revision, cache_dir=cache)).parent.name
    log.warning("The hub cannot list the commit that it names for %s. Using commit %s.", name, commit)
    return str(fetch(revision=commit))


def download(name: str, patterns: list[str], revision: str | None = None, cache: str | None = None) -> Path:
    """Return the model's folder. For a hub name, first download the files that match `patterns`."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder.resolve()
    try:
        return Path(_snapshot(name, patterns, revision, cache))
    except Exception as error:  # The hub client's errors have no common base.
        raise ModelError(
            f"Model {name!r} is not a folder, and the Hugging Face Hub did not supply it "
            f"({type(error).__name__}). Check the name, the network, and `hf auth login` for a gated model."
        ) from error


@dataclass(frozen=True)
class ModelSpec:
    """A model that fusion can serve. Making one fetches no weights."""

    name: str
    """A hub name or an absolute path."""
    folder: Path
    config: Any
    """The Transformers config. For a multimodal model, that of its text model."""
    generation: Any
    revision: str | None = None
    cache: str | None = None
    """The hub's cache folder, if it is not the default one."""

    @classmethod
    def find(cls, name: str, revision: str | None = None, cache: str | None = None) -> "ModelSpec":
        folder = download(name, _SMALL_FILES, revision, cache)
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if (folder / "generation_config.json").exists():
                generation = GenerationConfig.from_pretrained(folder)
            else:
                generation = GenerationConfig.from_model_config(config)
        except Exception as error:  # Transformers' validators have no common base.
            raise ModelError(f"Cannot read the config of model {name!r}: {error}") from error
        if reason := architecture.why_unsupported(config):
            raise ModelError(
                f"Fusion cannot serve model {name!r}, of type {config.model_type!r}: {reason}. "
                "Choose another model."
            )
        text = config.get_text_config()
        text.dtype = text.dtype or config.dtype
        name = str(folder) if Path(name).expanduser().is_dir() else name
        return cls(name, folder, text, generation, revision, cache)

    @property
    def context_window(self) -> int:
        """The most positions that can be served."""
        return architecture.context_window(self.config)

    @property
    def layers(self) -> int:
        """The number of attention layers."""
        return len(architecture.attention_layers(self.config))

    @property
    def sliding_windows(self) -> tuple[int | None, ...]:
        """Each attention layer's sliding window, or None where it has none."""
        return architecture.sliding_windows(self.config)

    @property
    def has_adapter(self) -> bool:
        return (self.folder / ADAPTER_FILES[0]).exists()

    def kv_spec(self, dtype: torch.dtype) -> KVSpec:
        return KVSpec(
            self.layers, *architecture.kv_shape(self.config), dtype, architecture.summary_shape(self.config)
        )

    def weight_files(self) -> list[Path]:
        """The weight files that Transformers reads, including an adapter's. Missing ones are downloaded."""
        first = getattr(self.config, "transformers_weights", None) or "model.safetensors"
        index = self.folder / (first if first.endswith(".json") else f"{first}.index.json")
        names = [first]
        if index.exists() and (index.name == first or not (self.folder / first).exists()):
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        names += ADAPTER_FILES if self.has_adapter else ()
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
            with path.open("rb") as file:  # Streamed, since a mapped file would stay in memory.
                hashlib.file_digest(file, lambda: weights)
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


def gpu_dtype(name: str, spec: ModelSpec) -> torch.dtype:
    """The compute dtype on a GPU that supports bfloat16."""
    if name != "auto":
        return named_dtype(name)
    return torch.float16 if spec.config.dtype == torch.float16 else torch.bfloat16


def choose_dtype(name: str, device: torch.device, spec: ModelSpec) -> torch.dtype:
    if name != "auto":
        return named_dtype(name)
    if device.type == "cuda":
        return gpu_dtype(name, spec) if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if cpu_has_bfloat16() and spec.config.dtype == torch.bfloat16 else torch.float32


def choose_kv_dtype(name: str, compute: torch.dtype) -> torch.dtype:
    if name == "auto" or _DTYPES.get(name) == compute:
        return compute
    if name in ("bfloat16", "float16", "int8"):
        return getattr(torch, name)
    if name == "int4":
        return INT4
    raise RequestError(f"kv_dtype {name!r} is not supported. Choose auto, bfloat16, float16, int8 or int4.")


def load_tokenizer(folder: Path) -> Any:
    # Mistral's own format has no chat template, and no tokenizer description that we could inspect.
    loaded = AutoTokenizer.from_pretrained(folder, mistral_format=False, trust_remote_code=False)
    saved = folder / "tokenizer.json"
    if saved.exists() and not isinstance(loaded.backend_tokenizer.decoder, ByteLevel):
        # Some models, such as DeepSeek-R1-Distill-Llama, name a class that cannot read their byte-level
        # vocabulary. Transformers works around that by hub name, which a local folder does not have.
        decoder = json.loads(saved.read_bytes())["decoder"]
        if decoder and decoder["type"] == "ByteLevel":
            return TokenizersBackend.from_pretrained(folder)
    return loaded


def end_tokens(spec: ModelSpec, tokenizer: Any) -> frozenset[int]:
    """The tokens that end an answer: the generation config's, and the chat template's closing token."""
    named = tokenizer.eos_token_id if spec.generation.eos_token_id is None else spec.generation.eos_token_id
    ends = {named} if isinstance(named, int) else set(named or ())
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARKER_ANSWER}]
    with suppress(TemplateError):  # Some templates refuse an assistant message.
        after = tokenizer.apply_chat_template(chat, tokenize=False).partition(_MARKER_ANSWER)[2].lstrip()
        added = tokenizer.added_tokens_decoder.items()
        ends |= {number for number, token in added if token.special and after.startswith(token.content)}
    return frozenset(ends)
