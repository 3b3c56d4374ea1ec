"""Recomputing more of a prompt's cached tokens while its answer is decoded."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.interface import KVPool, Model
from qcfuse.fusion.method_api import DecodeStep, Selector
from qcfuse.fusion.recompute import PrefillWindow, recompute


def _checked_choice(selector: Selector, returned: Any, tokens: int) -> Tensor:
    """[tokens]: a mask of the tokens that the method chose."""
    chosen = torch.zeros(tokens, dtype=torch.bool)
    with suppress(TypeError, ValueError, RuntimeError, IndexError):
        if returned is not None and len(returned):
            chosen[torch.as_tensor(returned).cpu()] = True
        return chosen
    raise RequestError(
        f"`recompute_while_decoding` of method {selector.name!r} must return indices of its step's {tokens} "
        f"tokens, not {returned!r:.80}."
    )


@dataclass
class DecodeRecomputer:
    """Runs one request's `recompute_while_decoding`. The KV of the question and the answer never changes."""

    selector: Selector
    prompt: Tensor
    positions: Tensor
    """The positions of the tokens that still have their cached KV."""
    scores: Tensor

    @torch.inference_mode()
    def before(self, token: int, model: Model, pool: KVPool, slots: Tensor) -> float:
        """Recompute the method's choice before `token` runs in the last slot. Returns the cost in rows."""
        if not len(self.positions):
            return 0.0
        length = len(self.prompt)
        step = DecodeStep(len(slots) - 1 - length, token, self.positions, self.scores, model, pool, slots)
        returned = self.selector.recompute_while_decoding(step)
        chosen = _checked_choice(self.selector, returned, len(self.scores))
        if len(plan := self.positions[chosen]):
            window = PrefillWindow(self.prompt, slots[:length], range(length), plan)
            recompute(model, pool, [window], kv_only=True)
        self.positions, self.scores = self.positions[~chosen], self.scores[~chosen]
        return step.rows + len(plan)
