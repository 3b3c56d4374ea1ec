"""The prefix cache: exact KV, and apart from it the fused KV from which a chat can go on."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.fusion.recurrence import States
from qcfuse.fusion.seam import KV, State
from qcfuse.hashing import digest
from qcfuse.kv.eviction.blocks import BLOCK_TOKENS, block_kinds, block_names
from qcfuse.kv.eviction.budgeted import Budgeted
from qcfuse.kv.eviction.policy import Policy, Visit
from qcfuse.prompt.tokens import Prompt


@dataclass
class _Block:
    kv: KV
    era: str
    state: dict[int, State] | None = None
    """Of a hybrid: its recurrent layers' after this block, if that was kept."""


class Start(NamedTuple):
    """The cached start of a prompt."""

    blocks: list[KV]
    """Stacked. They may run on past `length`."""
    length: int
    exact: int
    """How many of its tokens are exact."""
    state: dict[int, State] | None = None


def _length(blocks: Sequence[KV]) -> int:
    return sum(block.keys.shape[1] for block in blocks)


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

    def find(self, namespace: str, tokens: Sequence[int], lineage: str = "", history: int = 0) -> Start:
        """The longest cached start of `tokens`. Of the first `history`, it may have a lineage's fused KV."""
        with self._lock:
            exact = [block.kv for block in self._chain(namespace, tokens, 0)]
            whole = _length(exact) // BLOCK_TOKENS
            later = self._chain(digest(namespace, lineage), tokens, whole) if lineage and history else []
        fused = [block.kv for block in later]
        if min(whole * BLOCK_TOKENS + _length(fused), history) <= _length(exact):
            return Start(exact, _length(exact), _length(exact))
        blocks = exact[:whole] + fused
        return Start(blocks, min(_length(blocks), history), whole * BLOCK_TOKENS)

    def find_with_state(self, namespace: str, tokens: Sequence[int]) -> Start:
        """A hybrid can go on only from where its state was kept."""
        with self._lock:
            chain = self._chain(namespace, tokens, 0)
        while chain and not chain[-1].state:
            chain.pop()
        blocks = [block.kv for block in chain]
        return Start(blocks, _length(blocks), _length(blocks), chain[-1].state if chain else None)

    def keep_only(self, eras: Collection[str]) -> None:
        with self._lock:
            for name in [
                n for n in self._blocks if (block := self._blocks.peek(n)) and block.era not in eras
            ]:
                self._blocks.pop(name)

    def _chain(self, root: str, tokens: Sequence[int], first: int) -> list[_Block]:
        """The blocks that are held under `root`, from number `first` on."""
        found, name = [], [root, *block_names(root, tokens[: first * BLOCK_TOKENS])][-1]
        for start in range(first * BLOCK_TOKENS, len(tokens), BLOCK_TOKENS):
            block = tokens[start : start + BLOCK_TOKENS]
            # The last block of what was published may be a short one.
            names = (digest(name, block[:length]) for length in range(len(block), 0, -1))
            name = next(filter(self._blocks.peek, names), "")
            if not (held := self._blocks.peek(name)):
                break
            found.append(held)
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
        exact: int | None = None,
        lineage: str = "",
        era: str = "",
        states: States | None = None,
    ) -> None:
        """Offer a request's stacked `kv`. `hidden` is the prompt's last hidden state.

        If only the first `exact` tokens are exact, the rest is kept apart under its `lineage`, or not at all.
        """
        tokens = (*prompt.tokens, *answer)
        # Passages that we put in are gone from the next turn's history.
        if prompt.spans and not prompt.found:
            tokens, exact = prompt.prefix, None
        elif exact is not None and not lineage:
            tokens, exact = tokens[:exact], None
        token_bytes = 2 * kv.keys[:, 0].nbytes
        tokens = tokens[: self._blocks.budget // token_bytes]
        if not (names := block_names(namespace, tokens)):
            return
        if exact is not None:
            fork = exact // BLOCK_TOKENS
            names[fork:] = block_names(digest(namespace, lineage), tokens)[fork:]
        kinds = block_kinds(prompt.roles, len(names))
        prefilled = min(len(tokens), len(prompt.tokens)) // BLOCK_TOKENS
        hidden = self._topic(prompt) if self._topic else hidden
        shown = None if hidden is None else hidden.flatten().cpu()
        with self._lock:
            self._blocks.see(Visit(monotonic(), names, kinds, prefilled, shown))
            new = [index for index, name in enumerate(names) if not self._blocks.peek(name)]
            for index in new:
                rows = kv.rows(slice(index * BLOCK_TOKENS, min((index + 1) * BLOCK_TOKENS, len(tokens))))
                parent = names[index - 1] if index else None
                state = (states or {}).get(index * BLOCK_TOKENS + rows.keys.shape[1]) or {}
                size = rows.keys.shape[1] * token_bytes + sum(
                    part.nbytes for own in state.values() for part in own
                )
                self._blocks.put(names[index], _Block(rows, era, state), size, parent)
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
