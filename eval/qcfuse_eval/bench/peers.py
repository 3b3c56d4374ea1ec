"""What a speed-up on a CPU is also held against: llama.cpp, and the time of the matrix products alone."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

import torch
from torch import nn

from qcfuse.engines.packed import PackedLinear
from qcfuse.errors import RequestError


class LlamaCpp:
    """On PyTorch's number of threads, with flash attention and last-token logits only."""

    def __init__(self, gguf: Path, window: int) -> None:
        try:
            from llama_cpp import Llama
        except ImportError:
            raise RequestError("--gguf needs llama.cpp. Run `pip install llama-cpp-python`.") from None
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        try:
            self._model = Llama(str(gguf), n_ctx=window, flash_attn=True, verbose=False, **threads)
        except ValueError as error:
            raise RequestError(f"llama.cpp cannot load {gguf}: {error}") from error

    def ttft_ms(self, tokens: Sequence[int]) -> float:
        self._model.reset()  # Or it would reuse the last prompt's KV.
        started = perf_counter()
        self._model.eval(tokens)
        return (perf_counter() - started) * 1000


def products_ms(model: nn.Module, work: Callable[[], object]) -> float:
    """What `work` spends in the linear layers of a model on a CPU."""
    stamps: list[float] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, PackedLinear | nn.Linear):
                for register in (module.register_forward_pre_hook, module.register_forward_hook):
                    hooks.enter_context(register(lambda *_: stamps.append(perf_counter())))
        work()
    return 1000 * (sum(stamps[1::2]) - sum(stamps[::2]))
