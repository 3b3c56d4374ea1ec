"""The prefix cache: copying the KV of its blocks in and out."""

from collections.abc import Callable, Sequence
from time import monotonic

import torch
from torch import Tensor

from qcfuse.engines.embedded.chains import Block, Chains
from qcfuse.fusion.recurrence import States
from qcfuse.fusion.seam import KV
from qcfuse.kv.eviction.policy import Policy
from qcfuse.prompt.tokens import Prompt


class PrefixCache(Chains):
    def __init__(self, budget: int, policy: Policy, topic: Callable[[Prompt], Tensor] | None = None) -> None:
        """The policy is shown a prompt's `topic`, if that is given, in place of its last hidden state."""
        super().__init__(budget, policy)
        self._topic = topic

    @torch.inference_mode()
    def publish(
        self,
        namespace: str,
        prompt: Prompt,
        answer: Sequence[int],
        kv: KV,
        hidden: Tensor | None = None,
        exact: int | None = None,
        lineage: str = "",
        era: str = "",
        states: States | None = None,
    ) -> None:
        """Offer a request's stacked `kv`. `hidden` is the prompt's last hidden state. See `admit`."""
        hidden = self._topic(prompt) if self._topic else hidden
        shown, token_bytes = None if hidden is None else hidden.flatten().cpu(), 2 * kv.keys[:, 0].nbytes
        with self._lock:
            new = self.admit(
                namespace, prompt, answer, token_bytes, monotonic(), shown, exact, lineage, era, states
            )
            try:
                for block in new.values():
                    block.kv = KV(
                        *map(torch.clone, kv.rows(slice(block.positions.start, block.positions.stop)))
                    )
            finally:  # Memory may have run out.
                for name in reversed([name for name, block in new.items() if block.kv is None]):
                    self._blocks.pop(name)


@torch.inference_mode()
def restore(blocks: Sequence[Block], kv: KV) -> int:
    """Copy blocks to the start of the stacked `kv`, and return how many tokens they hold."""
    end = 0
    for block in blocks:
        assert block.kv
        start, end = end, block.positions.stop
        kv.keys[:, start:end], kv.values[:, start:end] = block.kv
    return end
