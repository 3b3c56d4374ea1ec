"""Applying a pass's `ForwardOptions` through PyTorch hooks on the modules of either engine's model."""

import re
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Size, Tensor, nn

from qcfuse.errors import RequestError
from qcfuse.fusion.interface import ForwardOptions, LoRAAdapter

ModuleKey = tuple[int, str]
"""A layer's number, and a module's name within it."""

_MODULE_PATH = re.compile(r"(?:.*\.)?layers\.(\d+)\.(.+)")
_MLPS = ("shared_mlp", "mlp")
_MERGED_PROJECTIONS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
"""SGLang merges several of Transformers' linear layers into one module."""


@contextmanager
def mlp_on_rows(mlp: nn.Module, wanted: Tensor) -> Iterator[None]:
    """Within this context, `mlp` computes only the `wanted` rows, and gives zeros for the others."""
    shapes: list[Size] = []

    def gather(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not isinstance(arguments[0], Tensor):  # Quantised rows, with scales in a kernel's own layout.
            return arguments
        shapes.append(arguments[0].shape)
        return arguments[0].index_select(-2, wanted), *arguments[1:]

    def scatter(_: nn.Module, __: Any, output: Any) -> Any:
        if not shapes:
            return output
        rows, *others = output if isinstance(output, tuple) else [output]  # An MoE may add router scores.
        whole = rows.new_zeros(shapes.pop()).index_copy_(-2, wanted, rows)
        return (whole, *others) if others else whole

    with mlp.register_forward_pre_hook(gather), mlp.register_forward_hook(scatter):
        yield


@dataclass(frozen=True)
class LayerHooks:
    """The modules of a model's decoder layers, by layer number and name, ready to be hooked."""

    modules: Mapping[ModuleKey, nn.Module]
    count: int
    row_subset_layers: Container[int]
    """The layers whose MLP may be run on only the wanted rows. Skipping the others only saves time."""

    @classmethod
    def of(cls, model: nn.Module, count: int, row_subset_layers: Container[int]) -> "LayerHooks":
        named = ((_MODULE_PATH.fullmatch(name), module) for name, module in model.named_modules())
        return cls(
            {(int(place[1]), place[2]): module for place, module in named if place}, count, row_subset_layers
        )

    @contextmanager
    def apply_options(self, forward_options: ForwardOptions | None) -> Iterator[None]:
        """Within this context, the MLPs skip unwanted rows and the options' LoRA adapters are applied."""
        wanted, adapters, _ = forward_options or ForwardOptions()
        unused: dict[ModuleKey, LoRAAdapter] = {}
        with ExitStack() as hooks:
            for layer, rows in wanted.items():
                mlps = [self.modules[layer, name] for name in _MLPS if (layer, name) in self.modules]
                if mlps and layer in self.row_subset_layers:
                    hooks.enter_context(mlp_on_rows(mlps[0], rows))
            for adapter, gate in adapters:
                for place in adapter.weights:
                    module, columns = self._linear(adapter, place)
                    gates = [gate, *([gate[wanted[place[0]]]] if place[0] in wanted else [])]
                    add = partial(_add_lora, adapter, place, columns, gates, unused)
                    hooks.enter_context(module.register_forward_hook(add))
                    if place[0] < self.count - 1:  # A pass may stop within the last layer.
                        unused[place] = adapter
            yield
        for place, adapter in unused.items():
            raise _adapter_error(adapter, place, "which this engine computes without calling it")

    def _linear(self, adapter: LoRAAdapter, place: ModuleKey) -> tuple[nn.Module, slice]:
        """Return the module that computes the linear layer at `place`, and its columns of that output."""
        if place in self.modules:
            return self.modules[place], slice(None)
        parent, _, name = place[1].rpartition(".")
        for joined, parts in _MERGED_PROJECTIONS.items():
            module: Any = self.modules.get((place[0], f"{parent}.{joined}"))
            if name in parts and (sizes := getattr(module, "output_sizes", None)):
                start = sum(sizes[: parts.index(name)])
                return module, slice(start, start + sizes[parts.index(name)])
        raise _adapter_error(adapter, place, "which the model lacks")


def _add_lora(
    adapter: LoRAAdapter,
    place: ModuleKey,
    columns: slice,
    gates: list[Tensor],
    unused: dict[ModuleKey, LoRAAdapter],
    _: nn.Module,
    arguments: tuple[Any, ...],
    output: Any,
) -> None:
    """A forward hook that adds LoRA's term. `gates` has a mask for all rows, and perhaps for the wanted."""
    rows, (down, up) = arguments[0], adapter.weights[place]
    result = (output[0] if isinstance(output, tuple) else output)[..., columns]
    gate = next((mask for mask in gates if isinstance(rows, Tensor) and len(mask) == rows.shape[-2]), None)
    if gate is None or (rows.shape[-1], result.shape[-1]) != (len(down), up.shape[1]):
        raise _adapter_error(adapter, place, "whose input or output has another shape")
    result += (rows @ down * gate) @ up
    unused.pop(place, None)


def _adapter_error(adapter: LoRAAdapter, place: ModuleKey, why: str) -> RequestError:
    return RequestError(
        f"The adapter of method {adapter.method!r} is for {place[1]} of layer {place[0]}, {why}."
    )
