"""SAECache as a policy of SGLang's radix cache."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from cachetools import LRUCache

from qcfuse.cache.eviction import make_policy
from qcfuse.cache.eviction.policy import Order, Visit
from qcfuse.request import should_leave_exact_kv
from qcfuse.utils.hashing import BLOCK_TOKENS, Roles, block_kinds, block_names, digest

# Keeping a request's fused KV in SGLang's radix cache, where only requests of its lineage can reach it.
#
# The KV goes into the tree under its tokens, but with the first one that is not exact replaced by an id that no
# vocabulary has. The path *forks* there from the exact one, and no ordinary request can take the fork.

CHAT = "qcfuse_chat"
"""In a request's `custom_params`: our `Request`'s `fused_namespace` and `resumes_before`, and its `history`."""

_NO_TOKEN = 1 << 30
_MAX_FORKS = 1 << 16


def fork_of(req: Any) -> int | None:
    """Where the prefix that a request has matched stops being exact."""
    return getattr(req, "qcfuse_fork", None)


def needs_prefill(req: Any) -> bool:
    """Whether the rest of its prompt is to be computed in full, so that later requests can go on from it."""
    return getattr(req, "qcfuse_needs_prefill", False)


def _forks(tree: Any) -> LRUCache[str, set[int]]:
    """The places of the forks within each block, by the name of the block before it."""
    if not hasattr(tree, "qcfuse_forks"):
        tree.qcfuse_forks = LRUCache(_MAX_FORKS)
    return tree.qcfuse_forks


def _fused_block_hashes(req: Any, fused_namespace: str, tokens: Sequence[int]) -> list[str]:
    root = digest(repr((req.extra_key, req.cache_salt or None)), fused_namespace)
    return [root, *block_names(root, list(tokens[: len(tokens) - len(tokens) % BLOCK_TOKENS]))]


def _forked(tokens: Sequence[int], fork: int, fused_namespace: str) -> "array[int]":
    key = array("q", tokens)
    key[fork] = _NO_TOKEN + int(digest(fused_namespace, [key[fork]]), 16) % _NO_TOKEN
    return key


def match(adopt: Callable[..., Any], req: Any, tree: Any, tokens: Sequence[int] | None) -> Any:
    """Give `req` its longest prefix, exact or fused. `adopt` is SGLang's own way to match a key."""
    result, req.qcfuse_fork, req.qcfuse_needs_prefill = adopt(tokens), None, False
    fused_namespace, before, history = req.sampling_params.custom_params.get(CHAT) or ("", None, 0)
    if not fused_namespace:
        return result
    exact, past = req.prefix_len, req.origin_input_ids[:-1]  # Its last token must run, for its logits.
    places = {
        at
        for name in _fused_block_hashes(req, fused_namespace, past[:exact])
        for at in _forks(tree).get(name, ())
    }
    lengths = {}
    for fork in sorted(at for at in places if at < len(past)):
        adopt(_forked(past, fork, fused_namespace))
        lengths[fork] = req.prefix_len
    longest = max(lengths.values(), default=0)
    if before is not None and exact <= before < longest:
        req.qcfuse_needs_prefill = history <= exact and should_leave_exact_kv(longest, len(past) + 1)
        longest, past = history, past[:history]
    if longest <= exact:
        return adopt(tokens) if lengths else result
    req.qcfuse_fork, req.skip_radix_cache_insert = max(lengths, key=lengths.__getitem__), True
    return adopt(_forked(past, req.qcfuse_fork, fused_namespace))


def publish(req: Any, tree: Any, exact: int) -> Sequence[int] | None:
    """Leave all of a finished request's KV, which is `exact` so far unless it has taken a fork.

    Returns its key, or None if it may leave no fused KV.
    """
    if not (chat := req.sampling_params.custom_params.get(CHAT)):
        return None
    fused_namespace, fork = chat[0], fork_of(req)
    fork = max(exact, req.kv.cache_protected_len) if fork is None else fork
    if fork >= len(req.origin_input_ids):
        return None
    req.refresh_fill_ids()
    # The tree takes its keys from these two fields.
    real = req.origin_input_ids, req.full_untruncated_fill_ids
    req.origin_input_ids, req.full_untruncated_fill_ids = (
        _forked(own, fork, fused_namespace) for own in real
    )
    try:
        tree.checkpoint(req, up_to=(length := req.owned_kv_len()))
        key = req.full_untruncated_fill_ids[:length]
    finally:
        req.origin_input_ids, req.full_untruncated_fill_ids = real
    _forks(tree).setdefault(_fused_block_hashes(req, fused_namespace, real[0][:fork])[-1], set()).add(fork)
    return key


# SAECache as a policy of SGLang's radix cache.

NAME = "saecache"

_REQUESTS_A_CENSUS = 32


def _block_hashes(key: Any, tokens: list[int]) -> list[str]:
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
        names = _block_hashes(path[-1].key, tokens)[(len(tokens) - len(node.key)) // BLOCK_TOKENS :]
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
        if not (names := _block_hashes(req, tokens)):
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
