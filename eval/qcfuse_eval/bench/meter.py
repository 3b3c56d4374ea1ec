"""Instruments for `bench host`: a request's time, operations and waits for the device, by phase."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from time import perf_counter
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import qcfuse_kernels
from qcfuse.kv.cache import KVCache
from qcfuse.kv.upload import Uploader
from qcfuse.trace import Trace
from qcfuse_kernels import triton_attention, triton_place

Phases = dict[str, Counter[str]]
"""Each phase's `ms`, and its `operations` and `waits` if they were counted."""

_READS = (Tensor.item, Tensor.tolist, Tensor.nonzero, Tensor.__bool__, Tensor.__int__, Tensor.__float__)


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._counts["operations"] += not function.is_view
        return function(*args, **kwargs or {})


class _Waits(TorchFunctionMode):
    """Without a GPU, each request for a tensor's copy on the CPU counts, even of one that would be there."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.cpu or function in _READS:
            self._counts["waits"] += (
                args[0].is_cuda if torch.cuda.is_initialized() else function is Tensor.cpu
            )
        return function(*args, **kwargs or {})


class _Launcher:
    """Counts a Triton kernel's launches. Without a GPU it launches nothing, and attention gives zeros."""

    def __init__(self, kernel: Any, counts: Counter[str]) -> None:
        self._kernel, self._counts = kernel, counts

    def __getitem__(self, grid: Any) -> Callable[..., object]:
        self._counts["launches"] += 1
        return self._kernel[grid] if torch.cuda.is_initialized() else self._skip

    def _skip(self, *arguments: Any, **_: Any) -> None:
        if "result" in (names := self._kernel.arg_names):
            arguments[names.index("result")].numpy().fill(0)


class Meter:
    """While it is installed, this process takes the Triton path on any device."""

    def __init__(self) -> None:
        self._counts, self._last = Counter[str](), perf_counter()
        self._phases: Phases = defaultdict(Counter)

    def install(self) -> ExitStack:
        lap, patches = Trace.lap, ExitStack()

        def charged_lap(trace: Trace, phase: str, *others: Any) -> None:
            self._charge(phase)
            lap(trace, phase, *others)

        patches.enter_context(patch.object(Trace, "lap", charged_lap))
        if not torch.cuda.is_initialized():
            uploader = Uploader(torch.device("cpu"))
            patches.enter_context(patch.object(KVCache, "uploader", property(lambda _: uploader)))
            patches.enter_context(
                patch.object(qcfuse_kernels, "_triton", SimpleNamespace(get=lambda _: True))
            )
        for module, name in ((triton_attention, "attention_kernel"), (triton_place, "place_kernel")):
            patches.enter_context(patch.object(module, name, _Launcher(getattr(module, name), self._counts)))
        return patches

    @contextmanager
    def running(self, rest: str, *, counting: bool) -> Iterator[Phases]:
        """What follows the last lap is charged to `rest`. Counting spoils the times."""
        self._phases = defaultdict(Counter)
        with ExitStack() as modes:
            for mode in (_Operations, _Waits) if counting else ():
                modes.enter_context(mode(self._counts))
            self._counts.clear()
            self._last = perf_counter()
            yield self._phases
            self._charge(rest)

    def _charge(self, phase: str) -> None:
        self._counts["operations"] += self._counts.pop("launches", 0)
        self._phases[phase].update(self._counts, ms=1000 * (perf_counter() - self._last))  # type: ignore[call-overload]
        self._counts.clear()
        self._last = perf_counter()


def watch_sglang(log: Path, counting: Path) -> None:
    """In one of SGLang's processes: add a line of phases to `log` for each call that SGLang makes of QCFuse.

    Operations and waits are counted while the file `counting` exists.
    """
    from qcfuse.engines.sglang import admission, batch, finding

    (meter := Meter()).install().pop_all()

    def logged(function: Callable[..., Any], rest: str) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            with meter.running(rest, counting=counting.exists()) as phases:
                result = function(*arguments, **named)
            with log.open("a") as file:
                print(json.dumps({"call": function.__name__, "phases": phases}), file=file)
            return result

        return call

    calls = (finding, "attach_job", "find"), (admission, "_kind", "lookup"), (batch, "prefill", "first_token")
    for module, name, rest in calls:
        setattr(module, name, logged(getattr(module, name), rest))
