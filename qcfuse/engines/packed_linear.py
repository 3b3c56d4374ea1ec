"""Prepacking a CPU model's weights into the layout that its matrix products read. No value changes.

A pass of few rows otherwise spends much of its time fetching the weights and rearranging them for each
product. With AVX-512, oneDNN keeps them rearranged. With AVX2, FBGEMM also keeps float32 in half the bytes.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn

from qcfuse.utils.processor import cpu_has_bfloat16, release_freed_memory

_ops = torch.ops.quantized
_FLOAT16_MAX_EXPONENT = 15
"""A matrix is scaled up to this exponent, so that its small weights keep as many bits as possible."""
_USUAL_ROWS = 256
_MIN_WEIGHTS = 1 << 16
"""For a smaller matrix, oneDNN takes longer to plan for a new number of rows than it saves."""


class PackedLinear(nn.Module, ABC):
    """A linear layer whose weight is prepacked for this CPU."""

    bias: Tensor | None

    @abstractmethod
    def _product(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def _unpacked(self) -> Tensor: ...

    @cached_property
    @torch.inference_mode(False)
    def weight(self) -> Tensor:
        """The plain weight, unpacked only when a backward pass or the model's code reads it."""
        return self._unpacked()

    def forward(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            return nn.functional.linear(rows, self.weight, self.bias)
        return self._product(rows)


class _OneDNNLinear(PackedLinear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)  # noqa: SLF001
        self.bias = bias

    def _product(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(rows, self._packed, self.bias, "none", [], "")  # noqa: SLF001

    def _unpacked(self) -> Tensor:
        return self._packed.to_dense()


class _Float16Linear(PackedLinear):
    """Holds a weight in float16, times `scale`, a power of two. It still accumulates in float32."""

    def __init__(self, scaled: Tensor, scale: float, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = _ops.linear_prepack_fp16(scaled, None if bias is None else bias * scale)
        self._scale, self.bias = scale, bias

    def _product(self, rows: Tensor) -> Tensor:
        return _ops.linear_dynamic_fp16(rows, self._packed).mul_(1 / self._scale)

    def _unpacked(self) -> Tensor:
        return _ops.linear_unpack_fp16(self._packed)[0] / self._scale


def pack_onednn(weight: Tensor, bias: Tensor | None) -> PackedLinear | None:
    return _OneDNNLinear(weight, bias) if weight.numel() >= _MIN_WEIGHTS else None


def pack_float16(weight: Tensor, bias: Tensor | None) -> PackedLinear | None:
    """Pack into float16 if that holds every weight exactly, as it does for a 16-bit checkpoint."""
    scale = 2.0 ** (_FLOAT16_MAX_EXPONENT - math.frexp(weight.abs().max())[1])
    scaled = weight * scale
    return None if (scaled - scaled.half()).any() else _Float16Linear(scaled, scale, bias)


def pack(weight: Tensor, bias: Tensor | None = None) -> PackedLinear | None:
    """Pack a weight in the way that is fastest on this CPU. Return None if it is best left as it is."""
    is_float32, isa = weight.dtype == torch.float32, torch.backends.cpu.get_cpu_capability()
    if not weight.is_cpu:
        return None
    if isa == "AVX512" and torch.backends.mkldnn.is_available():
        is_faster = is_float32 or (weight.dtype == torch.bfloat16 and cpu_has_bfloat16())
        return pack_onednn(weight, bias) if is_faster else None
    # PyTorch is removing its quantised operations.
    has_fbgemm = hasattr(_ops, "linear_prepack_fp16") and torch.backends.quantized.engine in ("x86", "fbgemm")
    return pack_float16(weight, bias) if isa == "AVX2" and is_float32 and has_fbgemm else None


def pack_linears(module: nn.Module) -> None:
    """Replace each linear layer that can be packed. Only names are listed, so each is freed at once."""
    for name in [name for name, child in module.named_modules() if type(child) is nn.Linear]:
        linear = cast(nn.Linear, module.get_submodule(name))
        if packed := pack(linear.weight, linear.bias):
            module.set_submodule(name, packed)
            release_freed_memory()
