"""The embedded engine's prefix cache. `BlockIndex` tracks the blocks, and `PrefixCache` adds their KV.

Each block is named by a hash of its tokens and the block before it, starting from a namespace that keeps
callers apart. KV is *exact* if a full prefill would give it, and *fused* from the first reused passage on.
Fused blocks are chained under a separate namespace, so a request for an exact answer never gets them.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.cache.eviction.policy import BudgetedCache, EvictionPolicy, Visit
from qcfuse.fusion.hybrid import StatesByPosition
from qcfuse.fusion.interface import KV, RecurrentState
from qcfuse.prompt.tokens import Prompt
from qcfuse.request import Request, should_prefill_in_full
from qcfuse.utils.hashing import BLOCK_TOKENS, block_kinds, block_names, digest

MIN_PREFIX_HIT = 64
"""A full prefill ignores a hit of fewer tokens, since using it would rule out the plain causal kernel."""


@dataclass(slots=True)
class Block:
    """Up to `BLOCK_TOKENS` consecutive tokens of a cached prefix, with their stacked KV."""

    positions: range
    epoch: str
    state: dict[int, RecurrentState] | None = None
    """For a hybrid model, each recurrent layer's state after this block, if it was saved."""
    kv: KV | None = None


class PrefixMatch(NamedTuple):
    """The leading tokens of a prompt that the prefix cache can supply."""

    blocks: list[Block]
    """The blocks that hold those tokens. They may extend past `length`."""
    length: int
    exact: int
    """How many of the tokens have exact KV. The rest have fused KV."""
    needs_full_prefill: bool = False
    """Whether the rest needs a full prefill, so that later requests can reuse its exact KV."""


def _end(blocks: Sequence[Block]) -> int:
    return blocks[-1].positions.stop if blocks else 0


class BlockIndex:
    """Tracks which blocks are cached, and evicts them within a budget of bytes. Thread-safe."""

    def __init__(self, budget: int, policy: EvictionPolicy) -> None:
        self._blocks = BudgetedCache[str, Block](budget, policy)
        self._lock = threading.RLock()

    @property
    def bytes(self) -> int:
        return self._blocks.used

    def match_prefix(self, request: Request, *, needs_state: bool = False) -> PrefixMatch:
        """Return the prefix that the request should reuse. With `needs_state`, it ends at a saved state."""
        prompt = request.prompt
        # Passages that QCFuse inserted are never cached here. The last token must always run, for its logits.
        reusable = prompt.prefix if prompt.spans and not prompt.find_mode else prompt.tokens[:-1]
        match = self.find(request.prefix_namespace, reusable, request.fused_namespace)
        # Look-alikes that were fused for another question could give a wrong answer. If the match has any,
        # keep only its exact KV or the chat's earlier turns (`prompt.history`), whichever is longer.
        if request.look_alikes_start is not None and match.exact <= request.look_alikes_start < match.length:
            exact_match = self.find(request.prefix_namespace, reusable)
            if exact_match.length >= prompt.history:
                match = exact_match._replace(
                    needs_full_prefill=should_prefill_in_full(match.length, len(prompt.tokens))
                )
            else:
                match = match._replace(length=prompt.history)
        if needs_state:  # A hybrid can resume only where its recurrent state was saved.
            while match.blocks and (_end(match.blocks) > match.length or not match.blocks[-1].state):
                match.blocks.pop()
            return match._replace(length=_end(match.blocks), exact=min(match.exact, _end(match.blocks)))
        # A short hit is cut to the exact KV before the first passage.
        return (
            match
            if match.length >= MIN_PREFIX_HIT
            else match._replace(length=min(match.exact, len(prompt.prefix)))
        )

    def find(self, namespace: str, tokens: Sequence[int], fused_namespace: str = "") -> PrefixMatch:
        """Return the longest cached prefix of `tokens`: exact KV, then fused KV of `fused_namespace`."""
        with self._lock:
            exact = self._chain(namespace, tokens, 0)
            full_blocks = _end(exact) // BLOCK_TOKENS
            fused = (
                self._chain(digest(namespace, fused_namespace), tokens, full_blocks)
                if fused_namespace
                else []
            )
        if _end(fused) <= _end(exact):
            return PrefixMatch(exact, _end(exact), _end(exact))
        return PrefixMatch(exact[:full_blocks] + fused, _end(fused), full_blocks * BLOCK_TOKENS)

    def keep_epochs(self, epochs: Collection[str]) -> None:
        """Drop the blocks of all other cache epochs."""
        with self._lock:
            for name in [
                n for n in self._blocks if (block := self._blocks.peek(n)) and block.epoch not in epochs
            ]:
                self._blocks.pop(name)

    def _chain(self, root: str, tokens: Sequence[int], first: int) -> list[Block]:
        """Return the cached blocks that match `tokens` under `root`, from block number `first` on."""
        found, name = [], [root, *block_names(root, tokens[: first * BLOCK_TOKENS])][-1]
        for start in range(first * BLOCK_TOKENS, len(tokens), BLOCK_TOKENS):
            block = tokens[start : start + BLOCK_TOKENS]
            # A chain may end in a partial block, so try each length, longest first.
            names = (digest(name, block[:length]) for length in range(len(block), 0, -1))
            name = next(filter(self._blocks.peek, names), "")
            if not (held := self._blocks.peek(name)):
                break
            found.append(held)
            if len(held.positions) < BLOCK_TOKENS:
                break
        return found

    def admit(
        self,
        namespace: str,
        prompt: Prompt,
        answer: Sequence[int],
        token_bytes: int,
        now: float,
        hidden: Tensor | None = None,
        exact: int | None = None,
        fused_namespace: str = "",
        epoch: str = "",
        states: StatesByPosition | None = None,
    ) -> dict[str, Block]:
        """Offer a request's blocks to the eviction policy, and return the new ones that it kept, by name.

        If only the first `exact` tokens are exact, the rest go under `fused_namespace`, or are dropped if
        there is none. `hidden` is for the eviction policy, and `states` are a hybrid's recurrent states.
        """
        tokens = (*prompt.tokens, *answer)
        # Passages that QCFuse inserted are not in the next turn's history, so only the prefix can recur.
        if prompt.spans and not prompt.find_mode:
            tokens, exact = prompt.prefix, None
        elif exact is not None and not fused_namespace:
            tokens, exact = tokens[:exact], None
        tokens = tokens[: self._blocks.budget // token_bytes]
        if not (names := block_names(namespace, tokens)):
            return {}
        if exact is not None:
            fork = exact // BLOCK_TOKENS
            names[fork:] = block_names(digest(namespace, fused_namespace), tokens)[fork:]
        kinds = block_kinds(prompt.roles, len(names))
        prefilled = min(len(tokens), len(prompt.tokens)) // BLOCK_TOKENS
        with self._lock:
            self._blocks.see(Visit(now, names, kinds, prefilled, hidden))
            new = [index for index, name in enumerate(names) if not self._blocks.peek(name)]
            for index in new:
                rows = range(index * BLOCK_TOKENS, min((index + 1) * BLOCK_TOKENS, len(tokens)))
                size, state = len(rows) * token_bytes, states.get(rows.stop) if states else None
                size += sum(part.nbytes for layer in state.values() for part in layer) if state else 0
                self._blocks.put(
                    names[index], Block(rows, epoch, state), size, names[index - 1] if index else None
                )
            self._blocks.make_room()
            return {names[index]: block for index in new if (block := self._blocks.peek(names[index]))}


class PrefixCache(BlockIndex):
    """A `BlockIndex` whose blocks hold their KV."""

    def __init__(
        self, budget: int, policy: EvictionPolicy, topic: Callable[[Prompt], Tensor] | None = None
    ) -> None:
        """`topic` embeds a prompt's text. The eviction policy then sees that, not the last hidden state."""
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
        fused_namespace: str = "",
        epoch: str = "",
        states: StatesByPosition | None = None,
    ) -> None:
        """Cache the blocks of stacked `kv` that `admit` keeps. `hidden` is the prompt's last hidden state."""
        hidden = self._topic(prompt) if self._topic else hidden
        on_cpu, token_bytes = None if hidden is None else hidden.flatten().cpu(), 2 * kv.keys[:, 0].nbytes
        with self._lock:
            new = self.admit(
                namespace,
                prompt,
                answer,
                token_bytes,
                monotonic(),
                on_cpu,
                exact,
                fused_namespace,
                epoch,
                states,
            )
            try:
                for block in new.values():
                    block.kv = KV(
                        *map(torch.clone, kv.rows(slice(block.positions.start, block.positions.stop)))
                    )
            finally:  # If memory ran out, drop the blocks that got no KV.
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
