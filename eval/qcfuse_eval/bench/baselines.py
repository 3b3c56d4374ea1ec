"""The baselines that fusion is timed against: stock Transformers, llama.cpp, and the linear layers alone."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from inspect import signature
from pathlib import Path
from time import perf_counter

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from qcfuse.engines.embedded.model import without_cudnn
from qcfuse.engines.packed_linear import PackedLinear
from qcfuse.errors import RequestError

_SHORT_TRIAL_TOKENS = 256
_CLEAR_LEAD = 1.5


class StockTransformers:
    """Unmodified Transformers at its best: SDPA, last-token logits only, and the KV kept for decoding."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
        self._model.to(device).eval()

    @classmethod
    def fastest(cls, folder: Path, device: torch.device, tokens: Sequence[int]) -> "StockTransformers":
        """Load the model in the dtype that prefills `tokens` fastest. Only one copy is loaded at a time."""

        def trial(dtype: torch.dtype, length: int) -> float:
            stock = cls(folder, device, dtype)
            return min(stock.ttft_ms(tokens[:length]) for _ in range(2))

        if device.type == "cuda":  # A GPU that has both 16-bit types runs them equally fast.
            native = torch.cuda.get_device_capability(device) >= (8, 0)
            return cls(folder, device, torch.bfloat16 if native else torch.float16)
        for length in (_SHORT_TRIAL_TOKENS, len(tokens)):
            times = {dtype: trial(dtype, length) for dtype in (torch.bfloat16, torch.float32)}
            if max(times.values()) > _CLEAR_LEAD * min(times.values()):
                break
        return cls(folder, device, min(times, key=times.__getitem__))

    def ttft_ms(self, tokens: Sequence[int]) -> float:
        started = perf_counter()
        int(self.logits(tokens).argmax())  # Waits for the device.
        return (perf_counter() - started) * 1000

    @torch.inference_mode()
    def logits(self, tokens: Sequence[int]) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self._model.device)
        return self._model(ids, logits_to_keep=1, use_cache=True).logits[0, -1]

    @torch.inference_mode()
    def decode_rate(self, tokens: Sequence[int], steps: int) -> float:
        """Tokens a second, in a bare greedy loop, which is quicker than `generate`."""
        output = self._model(
            torch.tensor([tokens], device=self._model.device), logits_to_keep=1, use_cache=True
        )
        name = "cache" if "cache" in signature(self._model.forward).parameters else "past_key_values"
        cache, token = {name: output[1]}, output.logits.argmax(-1)
        int(token)  # Waits for the device.
        started = perf_counter()
        with without_cudnn():
            for _ in range(steps):
                int(token := self._model(token, use_cache=True, **cache).logits.argmax(-1))
        return steps / (perf_counter() - started)


class LlamaCpp:
    """llama.cpp on as many threads as PyTorch uses, with flash attention and last-token logits only."""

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


def linear_layers_ms(model: nn.Module, work: Callable[[], object]) -> float:
    """The time that `work` spends in the linear layers of a model on a CPU."""
    stamps: list[float] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, PackedLinear | nn.Linear):
                for register in (module.register_forward_pre_hook, module.register_forward_hook):
                    hooks.enter_context(register(lambda *_: stamps.append(perf_counter())))
        work()
    return 1000 * (sum(stamps[1::2]) - sum(stamps[::2]))
