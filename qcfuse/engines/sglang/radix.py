"""SAECache as a policy of SGLang's radix cache."""

from typing import Any

from qcfuse.kv.eviction import make_policy
from qcfuse.kv.eviction.blocks import BLOCK_TOKENS, Roles, block_kinds, block_names
from qcfuse.kv.eviction.policy import Order, Visit

NAME = "saecache"

_REQUESTS_A_CENSUS = 32


def _names(key: Any, tokens: list[int]) -> list[str]:
    """Of the whole blocks. `key` is a request or a node's key: both say whose tokens they are."""
    return block_names(repr((key.extra_key, key.cache_salt or None)), tokens)[: len(tokens) // BLOCK_TOKENS]


def _own_blocks(node: Any) -> list[str]:
    """The blocks that end within a node. A split shortens a node, and changes it in no other way."""
    length, names = getattr(node, "qcfuse", (0, []))
    if length != len(node.key):
        path = [node]
        while path[-1].parent.parent is not None:
            path.append(path[-1].parent)
        tokens = [token for step in reversed(path) for token in step.key]
        names = _names(path[-1].key, tokens)[(len(tokens) - len(node.key)) // BLOCK_TOKENS :]
        node.qcfuse = len(node.key), names
    return names


class RadixPolicy:
    """An `EvictionStrategy`. Its clock counts requests, since all ranks must evict alike."""

    def __init__(self) -> None:
        self._policy = make_policy(NAME)
        self._held: set[str] = set()
        self._requests = 0

    def get_priority(self, node: Any) -> Order:
        """A node goes whole, so it is worth as much as its first block."""
        return self._policy.priority(next(iter(_own_blocks(node)), None))

    def see(self, req: Any, tokens: list[int], roles: Roles, root: Any) -> None:
        """`req` has finished, and left `tokens` in the tree."""
        if not (names := _names(req, tokens)):
            return
        self._requests += 1
        prefilled = min(len(names), len(req.origin_input_ids) // BLOCK_TOKENS)
        self._policy.see(Visit(self._requests, names, block_kinds(roles, len(names)), prefilled))
        self._hold(set(names) - self._held)
        if self._requests % _REQUESTS_A_CENSUS == 0:
            self._count(root)

    def _hold(self, names: set[str]) -> None:
        self._held |= names
        for name in sorted(names):  # The order of a set differs from rank to rank.
            self._policy.stored(name)

    def _count(self, root: Any) -> None:
        """Find out what has been evicted or flushed, of which SGLang tells a strategy nothing."""
        present, nodes = set(), list(root.children.values())
        while nodes:
            present.update(_own_blocks(node := nodes.pop()))
            nodes += node.children.values()
        for name in self._held - present:
            self._policy.dropped(name)
        self._held &= present
