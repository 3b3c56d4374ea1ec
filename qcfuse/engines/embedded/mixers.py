"""The recurrent layers of a Transformers model, as functions from one state to the next."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from qcfuse.fusion.seam import State

_LEAST_BLOCK, _LONGEST_BLOCK = 8, 64


class _Cache:
    """As much of Transformers' cache as a recurrent layer uses. It has one layer's state, for one call."""

    record_past = False

    def __init__(self, state: State | None) -> None:
        self._is_known = state is not None
        self.conv_states, self.recurrent_states = ([part[None]] for part in state) if state else ([], [])

    @property
    def layers(self) -> dict[int, "_Cache"]:
        return defaultdict(lambda: self)

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return self._is_known

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        before = self.conv_states or [inputs.new_zeros((*inputs.shape[:2], conv_kernel_size))]
        whole = torch.cat([*before, inputs], dim=-1)
        self.conv_states = [whole[..., -conv_kernel_size:].clone()]
        return whole

    def update_recurrent_state(self, memory: Tensor, *_: Any, **__: Any) -> None:
        self.recurrent_states = [memory]


class Mixer:
    """A `Mix`. It keeps the module's own `forward`, so that the module can be given another."""

    def __init__(self, module: Any) -> None:
        self.module, self._forward = module, module.forward

    def __call__(self, rows: Tensor, state: State | None) -> tuple[Tensor, State]:
        if state and (len(rows) == 1 or torch.is_grad_enabled()):  # The step for one token works in place.
            state = State(state.tail.clone(), state.memory.clone())
        cache, options = _Cache(state), dict[str, int]()
        if not rows.is_cuda:  # The scan pads the rows to whole blocks, and a block costs its square.
            block = min(max(_LEAST_BLOCK, len(rows)), _LONGEST_BLOCK)
            (vars(self.module) if hasattr(self.module, "chunk_size") else options)["chunk_size"] = block
        output = self._forward(rows[None], cache_params=cache, **options)
        return output[0], State(cache.conv_states[0][0], cache.recurrent_states[0][0])

    def blank(self, row: Tensor) -> State:
        return State(*map(torch.zeros_like, self(row, None)[1]))


def find_mixers(decoder: nn.Module) -> list[Mixer]:
    takes_state = (
        own for own in decoder.modules() if "cache_params" in inspect.signature(own.forward).parameters
    )
    return [Mixer(module) for module in takes_state]
