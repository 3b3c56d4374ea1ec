"""Choosing and opening an engine. Importing this module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qcfuse.config import Settings
from qcfuse.errors import RequestError
from qcfuse.store.folder import StoreFolder

if TYPE_CHECKING:
    import torch
    from tokenizers import Tokenizer

    from qcfuse.engines.base import Engine
    from qcfuse.models.spec import ModelSpec


@dataclass(frozen=True)
class EngineChoice:
    """The engine that the user asked for. SGLang is reached at `url`, or else launched with `arguments`."""

    name: str = "transformers"
    url: str | None = None
    arguments: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.name not in ("transformers", "sglang"):
            raise RequestError(f"There is no engine {self.name!r}. Choose transformers or sglang.")
        if (self.url or self.arguments) and (self.in_process or (self.url and self.arguments)):
            raise RequestError("Give SGLang's URL or its arguments, not both, and only with engine sglang.")

    @property
    def in_process(self) -> bool:
        """Whether the model runs in this process, and so uses the caller's threads and device."""
        return self.name == "transformers"

    def open(
        self,
        spec: "ModelSpec",
        folder: StoreFolder,
        settings: Settings,
        device: "torch.device",
        dtype: "torch.dtype",
        tokenizer: "Tokenizer",
        tiers: bool,
    ) -> "Engine":
        """Open the engine. `tiers=False` turns the KV memory tiers off, whatever the settings say."""
        from qcfuse.engines.embedded.engine import EmbeddedEngine
        from qcfuse.engines.embedded.model import TransformersModel
        from qcfuse.engines.sglang.client import SGLangEngine
        from qcfuse.engines.sglang.launch import launch

        effective = settings if tiers else settings.overridden(cpu_budget=0, device_budget=0)
        if self.in_process:
            model = TransformersModel.load(spec, device, dtype)
            folder.save(settings)  # The store must exist before KV is written to it.
            return EmbeddedEngine.open(spec, model, folder, effective, tokenizer)
        if self.url:
            return SGLangEngine.connect(self.url, spec)
        launched = launch(spec, folder.path, effective, device, dtype, self.arguments)
        return SGLangEngine.connect(launched.url, spec, launched)
