"""Holding float32 weights in half the bytes, with the same values, for quicker products on a CPU.

A pass of few rows spends much of its time fetching the weights and rearranging them for each product.
FBGEMM keeps them rearranged in float16, and still multiplies and adds in float32.
"""

import math
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

_ops = torch.ops.quantized
_HIGHEST_EXPONENT = 15
"""Of float16. The nearer a matrix is scaled to it, the smaller the weights that keep all their bits."""


def packing_pays(device: torch.device, dtype: torch.dtype) -> bool:
    """With AVX-512, fusion was measured to be no quicker."""
    return (
        (device.type, dtype) == ("cpu", torch.float32)
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
        and hasattr(_ops, "linear_prepack_fp16")  # PyTorch is removing its quantised operations.
        and torch.backends.quantized.engine in ("x86", "fbgemm")
    )


class PackedLinear(nn.Module):
    """Made from a weight that was multiplied by `scale`, a power of two, so that no bit changes."""

    def __init__(self, scaled: Tensor, scale: float, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = _ops.linear_prepack_fp16(scaled, None if bias is None else bias * scale)
        self._scale, self.bias = scale, bias

    @cached_property
    @torch.inference_mode(False)
    def weight(self) -> Tensor:
        """Unpacked only for a backward pass, or for a model that reads it."""
        return _ops.linear_unpack_fp16(self._packed)[0] / self._scale

    def forward(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            return nn.functional.linear(rows, self.weight, self.bias)
        return _ops.linear_dynamic_fp16(rows, self._packed).mul_(1 / self._scale)


def pack(weight: Tensor, bias: Tensor | None = None) -> PackedLinear | None:
    """None unless float16 can hold every weight exactly, as it can those of a 16-bit checkpoint."""
    scale = 2.0 ** (_HIGHEST_EXPONENT - math.frexp(weight.abs().max())[1])
    scaled = weight * scale
    return None if (scaled - scaled.half()).any() else PackedLinear(scaled, scale, bias)


def pack_linears(module: nn.Module) -> None:
    """Replace each linear layer that can be packed. It goes by name, so that each is freed in its turn."""
    for name in [name for name, own in module.named_modules() if type(own) is nn.Linear]:
        linear = cast(nn.Linear, module.get_submodule(name))
        module.set_submodule(name, pack(linear.weight, linear.bias) or linear)
