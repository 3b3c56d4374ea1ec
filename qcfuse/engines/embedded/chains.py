"""Which blocks of tokens the prefix cache holds: exact ones, and apart from them those of fused requests."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from qcfuse.fusion.recurrence import States
from qcfuse.fusion.seam import KV, State
from qcfuse.hashing import digest
from qcfuse.kv.eviction.blocks import BLOCK_TOKENS, block_kinds, block_names
from qcfuse.kv.eviction.budgeted import Budgeted
from qcfuse.kv.eviction.policy import Policy, Visit
from qcfuse.prompt.tokens import Prompt
from qcfuse.request import Request, should_leave_exact_kv

LEAST_HIT = 64
"""An ordinary prefill passes over a shorter hit, which would cost it the plain causal kernel."""


@dataclass(slots=True)
class Block:
    positions: range
    era: str
    state: dict[int, State] | None = None
    """Of a hybrid: its recurrent layers' after this block, if that was kept."""
    kv: KV | None = None
    """Stacked."""


class Start(NamedTuple):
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


class Chains:
    """Safe to share between threads. A chain starts from its namespace, which keeps callers apart."""

    def __init__(self, budget: int, policy: Policy) -> None:
        self._blocks = Budgeted[str, Block](budget, policy)
        self._lock = threading.RLock()

    @property
    def bytes(self) -> int:
        return self._blocks.used

    def start_of(self, request: Request, *, needs_state: bool = False) -> Start:
        """What a request is to use. A hybrid can go on only from where its state was kept."""
        prompt = request.prompt
        # The last token must run, for its logits.
        reusable = prompt.prefix if prompt.spans and not prompt.found else prompt.tokens[:-1]
        start = self.find(request.prefix_namespace, reusable, request.lineage)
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
            start
            if start.length >= LEAST_HIT
            else start._replace(length=min(start.exact, len(prompt.prefix)))
        )

    def find(self, namespace: str, tokens: Sequence[int], lineage: str = "") -> Start:
        """The longest cached start of `tokens`: exact KV, and after that the fused KV of a `lineage`."""
        with self._lock:
            exact = self._chain(namespace, tokens, 0)
            whole = _end(exact) // BLOCK_TOKENS
            fused = self._chain(digest(namespace, lineage), tokens, whole) if lineage else []
        if _end(fused) <= _end(exact):
            return Start(exact, _end(exact), _end(exact))
        return Start(exact[:whole] + fused, _end(fused), whole * BLOCK_TOKENS)

    def keep_only(self, eras: Collection[str]) -> None:
        with self._lock:
            for name in [
                n for n in self._blocks if (block := self._blocks.peek(n)) and block.era not in eras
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
        lineage: str = "",
        era: str = "",
        states: States | None = None,
    ) -> dict[str, Block]:
        """Offer a request's blocks. Returns those that are new and that the policy has kept, by their names.

        If only the first `exact` tokens are exact, the rest is kept apart under its `lineage`, or not at all.
        """
        tokens = (*prompt.tokens, *answer)
        # Passages that we put in are gone from the next turn's history.
        if prompt.spans and not prompt.found:
            tokens, exact = prompt.prefix, None
        elif exact is not None and not lineage:
            tokens, exact = tokens[:exact], None
        tokens = tokens[: self._blocks.budget // token_bytes]
        if not (names := block_names(namespace, tokens)):
            return {}
        if exact is not None:
            fork = exact // BLOCK_TOKENS
            names[fork:] = block_names(digest(namespace, lineage), tokens)[fork:]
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
                    names[index], Block(own, era, state), size, names[index - 1] if index else None
                )
            self._blocks.make_room()
            return {names[index]: block for index in new if (block := self._blocks.peek(names[index]))}
