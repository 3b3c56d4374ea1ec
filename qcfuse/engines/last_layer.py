"""Leaving out the last layer's MLP for rows whose hidden state nobody reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def only_rows(mlp: nn.Module, wanted: Tensor | None) -> Iterator[None]:
    """Within it, `mlp` runs on the `wanted` rows, and gives zeros for the others."""
    if wanted is None:
        yield
        return
    shapes = []

    def gather(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        shapes.append(arguments[0].shape)
        return arguments[0].index_select(-2, wanted), *arguments[1:]

    def scatter(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(shapes.pop()).index_copy_(-2, wanted, output)

    with mlp.register_forward_pre_hook(gather), mlp.register_forward_hook(scatter):
        yield
