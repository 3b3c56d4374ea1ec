"""The recurrent layers of a Transformers model, as functions from one state to the next."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from qcfuse.fusion.seam import State

_LEAST_BLOCK, _LONGEST_BLOCK = 8, 64


class _CacheLayer(LinearAttentionCacheLayerMixin):
    """One layer's state, for one call. Transformers' own would overwrite it, and we may still need it."""

    def __init__(self, state: State | None) -> None:
        super().__init__()
        if state:
            self.conv_states[0], self.recurrent_states[0] = (part[None] for part in state)
            self.has_previous_state[0] = True

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """There is nothing to allocate, since each update makes a new tensor."""

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        if (before := self.conv_states[0]) is None:
            before = inputs.new_zeros((*inputs.shape[:2], conv_kernel_size))
        whole = torch.cat([before, inputs], dim=-1)
        self.conv_states[0] = whole[..., -conv_kernel_size:].clone()
        return whole

    def update_recurrent_state(self, memory: Tensor, *_: Any, **__: Any) -> Tensor:
        self.recurrent_states[0] = memory
        return memory


class Mixer:
    """A `Mix`. It keeps the module's own `forward`, so that the module can be given another."""

    def __init__(self, module: Any) -> None:
        self.module, self._forward = module, module.forward

    def __call__(self, rows: Tensor, state: State | None) -> tuple[Tensor, State]:
        if state and (len(rows) == 1 or torch.is_grad_enabled()):  # The step for one token works in place.
            state = State(state.tail.clone(), state.memory.clone())
        layer, options = _CacheLayer(state), dict[str, int]()
        if not rows.is_cuda:  # The scan pads the rows to whole blocks, and a block costs its square.
            block = min(max(_LEAST_BLOCK, len(rows)), _LONGEST_BLOCK)
            (vars(self.module) if hasattr(self.module, "chunk_size") else options)["chunk_size"] = block
        cache = Cache(layers=[layer] * (self.module.layer_idx + 1))
        output = self._forward(rows[None], cache, **options)  # By position: its name differs by release.
        return output[0], State(layer.conv_states[0][0], layer.recurrent_states[0][0])

    def blank(self, row: Tensor) -> State:
        return State(*map(torch.zeros_like, self(row, None)[1]))


def find_mixers(decoder: nn.Module) -> list[Mixer]:
    """Mamba-2 and the gated delta rule both start with a short convolution, as no other layer does."""
    return [Mixer(module) for module in decoder.modules() if hasattr(module, "conv1d")]
