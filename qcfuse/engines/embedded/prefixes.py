"""The exact prefix cache."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

import torch
from torch import Tensor

from qcfuse.eviction.blocks import BLOCK_TOKENS, block_kinds, block_names
from qcfuse.eviction.budgeted import Budgeted
from qcfuse.eviction.policy import Policy, Visit
from qcfuse.fusion.seam import KV
from qcfuse.hashing import digest
from qcfuse.prompt.tokens import Prompt


@dataclass
class _Block:
    kv: KV


class PrefixCache:
    """Safe to share between threads. A chain starts from its namespace, which keeps callers apart."""

    def __init__(self, budget: int, policy: Policy, topic: Callable[[Prompt], Tensor] | None = None) -> None:
        """The policy is shown a prompt's `topic`, if that is given, in place of its last hidden state."""
        self._topic = topic
        self._blocks = Budgeted[str, _Block](budget, policy)
        self._lock = threading.Lock()

    @property
    def bytes(self) -> int:
        return self._blocks.used

    def find(self, namespace: str, tokens: Sequence[int]) -> list[KV]:
        """The stacked KV of the longest cached start of `tokens`, block by block."""
        found, name = [], namespace
        with self._lock:
            for start in range(0, len(tokens), BLOCK_TOKENS):
                block = tokens[start : start + BLOCK_TOKENS]
                # The last block of what was published may be a short one.
                names = (digest(name, block[:length]) for length in range(len(block), 0, -1))
                name = next(filter(self._blocks.peek, names), "")
                if not (held := self._blocks.peek(name)):
                    break
                found.append(held.kv)
                if held.kv.keys.shape[1] < BLOCK_TOKENS:
                    break
        return found

    @torch.inference_mode()
    def publish(
        self,
        namespace: str,
        prompt: Prompt,
        answer: Sequence[int],
        kv: KV,
        hidden: Tensor | None = None,
        fused: bool = False,
    ) -> None:
        """Offer the exact part of a request's stacked `kv`. `hidden` is the prompt's last hidden state."""
        # Passages that we put in are gone from the next turn's history, and fused KV is not exact.
        exact = not prompt.spans or (prompt.found and not fused)
        tokens = (*prompt.tokens, *answer) if exact else prompt.prefix
        token_bytes = 2 * kv.keys[:, 0].nbytes
        tokens = tokens[: self._blocks.budget // token_bytes]
        if not (names := block_names(namespace, tokens)):
            return
        kinds = block_kinds(prompt.roles, len(names))
        prefilled = min(len(tokens), len(prompt.tokens)) // BLOCK_TOKENS
        hidden = self._topic(prompt) if self._topic else hidden
        state = None if hidden is None else hidden.flatten().cpu()
        with self._lock:
            self._blocks.see(Visit(monotonic(), names, kinds, prefilled, state))
            new = [index for index, name in enumerate(names) if not self._blocks.peek(name)]
            for index in new:
                rows = kv.rows(slice(index * BLOCK_TOKENS, min((index + 1) * BLOCK_TOKENS, len(tokens))))
                parent = names[index - 1] if index else None
                self._blocks.put(names[index], _Block(rows), rows.keys.shape[1] * token_bytes, parent)
            self._blocks.make_room()
            try:  # Only what the policy has kept is copied.
                while new:
                    if block := self._blocks.peek(names[new[0]]):
                        block.kv = KV(*(half.clone() for half in block.kv))
                    del new[0]
            finally:  # If memory ran out, these still point into a buffer that will be used again.
                for index in reversed(new):
                    self._blocks.pop(names[index])


def restore(blocks: Sequence[KV], kv: KV) -> int:
    """Copy blocks to the start of the stacked `kv`, and return how many tokens they hold."""
    end = 0
    with torch.inference_mode():
        for block in blocks:
            start, end = end, end + block.keys.shape[1]
            kv.keys[:, start:end], kv.values[:, start:end] = block
    return end
