"""Packed copies of SGLang's weights, for our passes alone. Its own passes keep its own weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from qcfuse.engines.packed import PackedLinear, pack
from qcfuse.engines.sglang.internals import UnquantizedLinearMethod


class _PackedMethod(UnquantizedLinearMethod):
    def __init__(self, packed: PackedLinear) -> None:
        super().__init__()
        self._packed = packed

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._packed(x) if bias is None else self._packed(x).add_(bias)


class PackedCopies:
    def __init__(self, modules: Sequence[Any]) -> None:
        self._methods = [
            (module, module.quant_method, _PackedMethod(packed))
            for module in modules
            if type(getattr(module, "quant_method", None)) is UnquantizedLinearMethod
            and not getattr(module, "use_intel_amx_backend", False)  # SGLang has packed those itself.
            and (packed := pack(module.weight.data))
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        for module, _, ours in self._methods:
            module.quant_method = ours
        try:
            yield
        finally:
            for module, own, _ in self._methods:
                module.quant_method = own
