"""Leaving out the last layer's MLP for rows whose hidden state nobody reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Size, Tensor, nn


def last_mlp(model: nn.Module, layers: int) -> nn.Module | None:
    """None if the model calls it something else, which only costs that time."""
    endings = f"layers.{layers - 1}.mlp", f"layers.{layers - 1}.shared_mlp"
    found = [module for name, module in model.named_modules() if name.endswith(endings)]
    return found[-1] if found else None


@contextmanager
def only_rows(mlp: nn.Module | None, wanted: Tensor | None) -> Iterator[None]:
    """Within it, `mlp` runs on the `wanted` rows, and gives zeros for the others."""
    if mlp is None or wanted is None:
        yield
        return
    shapes: list[Size] = []

    def gather(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not isinstance(arguments[0], Tensor):  # Quantised rows, with scales in a kernel's own layout.
            return arguments
        shapes.append(arguments[0].shape)
        return arguments[0].index_select(-2, wanted), *arguments[1:]

    def scatter(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(shapes.pop()).index_copy_(-2, wanted, output) if shapes else output

    with mlp.register_forward_pre_hook(gather), mlp.register_forward_hook(scatter):
        yield
