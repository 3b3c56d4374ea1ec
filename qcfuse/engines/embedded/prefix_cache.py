"""The prefix cache: copying the KV of its blocks in and out."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.cache.eviction.policy import BudgetedCache, Policy, Visit
from qcfuse.fusion.hybrid import States
from qcfuse.fusion.interface import KV, RecurrentState
from qcfuse.prompt.tokens import Prompt
from qcfuse.request import Request, should_leave_exact_kv
from qcfuse.utils.hashing import BLOCK_TOKENS, block_kinds, block_names, digest

# Which blocks of tokens the prefix cache holds: exact ones, and apart from them those of fused requests.

MIN_HIT = 64
"""An ordinary prefill passes over a shorter hit, which would cost it the plain causal kernel."""


@dataclass(slots=True)
class Block:
    positions: range
    epoch: str
    state: dict[int, RecurrentState] | None = None
    """Of a hybrid: its recurrent layers' after this block, if that was kept."""
    kv: KV | None = None
    """Stacked."""


class PrefixMatch(NamedTuple):
    """The cached start of a prompt."""

    blocks: list[Block]
    """They may run on past `length`."""
    length: int
    exact: int
    """How many of its tokens are exact."""
    needs_prefill: bool = False
    """Whether the rest is to be computed in full, so that later requests can go on from it."""


def _end(blocks: Sequence[Block]) -> int:
    return blocks[-1].positions.stop if blocks else 0


class BlockIndex:
    """Safe to share between threads. A chain starts from its namespace, which keeps callers apart."""

    def __init__(self, budget: int, policy: Policy) -> None:
        self._blocks = BudgetedCache[str, Block](budget, policy)
        self._lock = threading.RLock()

    @property
    def bytes(self) -> int:
        return self._blocks.used

    def start_of(self, request: Request, *, needs_state: bool = False) -> PrefixMatch:
        """What a request is to use. A hybrid can go on only from where its state was kept."""
        prompt = request.prompt
        # The last token must run, for its logits.
        reusable = prompt.prefix if prompt.spans and not prompt.found else prompt.tokens[:-1]
        start = self.find(request.prefix_namespace, reusable, request.fused_namespace)
        if request.resumes_before is not None and start.exact <= request.resumes_before < start.length:
            exact = self.find(request.prefix_namespace, reusable)
            if exact.length >= prompt.history:
                start = exact._replace(needs_prefill=should_leave_exact_kv(start.length, len(prompt.tokens)))
            else:
                start = start._replace(length=prompt.history)
        if needs_state:
            while start.blocks and (_end(start.blocks) > start.length or not start.blocks[-1].state):
                start.blocks.pop()
            return start._replace(length=_end(start.blocks), exact=min(start.exact, _end(start.blocks)))
        return (
            start if start.length >= MIN_HIT else start._replace(length=min(start.exact, len(prompt.prefix)))
        )

    def find(self, namespace: str, tokens: Sequence[int], fused_namespace: str = "") -> PrefixMatch:
        """The longest cached start of `tokens`: exact KV, and after that the fused KV of a `fused_namespace`."""
        with self._lock:
            exact = self._chain(namespace, tokens, 0)
            whole = _end(exact) // BLOCK_TOKENS
            fused = self._chain(digest(namespace, fused_namespace), tokens, whole) if fused_namespace else []
        if _end(fused) <= _end(exact):
            return PrefixMatch(exact, _end(exact), _end(exact))
        return PrefixMatch(exact[:whole] + fused, _end(fused), whole * BLOCK_TOKENS)

    def keep_only(self, epochs: Collection[str]) -> None:
        with self._lock:
            for name in [
                n for n in self._blocks if (block := self._blocks.peek(n)) and block.epoch not in epochs
            ]:
                self._blocks.pop(name)

    def _chain(self, root: str, tokens: Sequence[int], first: int) -> list[Block]:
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
        states: States | None = None,
    ) -> dict[str, Block]:
        """Offer a request's blocks. Returns those that are new and that the policy has kept, by their names.

        If only the first `exact` tokens are exact, the rest is kept apart under its `fused_namespace`, or not at all.
        """
        tokens = (*prompt.tokens, *answer)
        # Passages that we put in are gone from the next turn's history.
        if prompt.spans and not prompt.found:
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
                own = range(index * BLOCK_TOKENS, min((index + 1) * BLOCK_TOKENS, len(tokens)))
                size, state = len(own) * token_bytes, states.get(own.stop) if states else None
                size += sum(part.nbytes for layer in state.values() for part in layer) if state else 0
                self._blocks.put(
                    names[index], Block(own, epoch, state), size, names[index - 1] if index else None
                )
            self._blocks.make_room()
            return {names[index]: block for index in new if (block := self._blocks.peek(names[index]))}


# The prefix cache: copying the KV of its blocks in and out.


class PrefixCache(BlockIndex):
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
        fused_namespace: str = "",
        epoch: str = "",
        states: States | None = None,
    ) -> None:
        """Offer a request's stacked `kv`. `hidden` is the prompt's last hidden state. See `admit`."""
        hidden = self._topic(prompt) if self._topic else hidden
        shown, token_bytes = None if hidden is None else hidden.flatten().cpu(), 2 * kv.keys[:, 0].nbytes
        with self._lock:
            new = self.admit(
                namespace,
                prompt,
                answer,
                token_bytes,
                monotonic(),
                shown,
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
