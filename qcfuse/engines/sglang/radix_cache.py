"""Two additions to SGLang's radix cache: keeping fused KV in it, and SAECache as its eviction policy.

Fused KV goes into the tree under its tokens, but the first token that is not exact is replaced by an id that
no vocabulary has, derived from the fused namespace. The path *forks* there from the exact one, so only
requests of that namespace can reach it.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from cachetools import LRUCache

from qcfuse.cache.eviction import make_policy
from qcfuse.cache.eviction.policy import Order, Visit
from qcfuse.request import should_prefill_in_full
from qcfuse.utils.hashing import BLOCK_TOKENS, Roles, block_kinds, block_names, digest

CHAT_KEY = "qcfuse_chat"
"""The key in `custom_params` of a request's `fused_namespace`, `look_alikes_start` and `prompt.history`."""
POLICY_NAME = "saecache"
_FIRST_FAKE_TOKEN = 1 << 30
_MAX_FORKS = 1 << 16
_REQUESTS_PER_SCAN = 32


def fork_of(req: Any) -> int | None:
    """The position at which the request's matched prefix stops being exact, or None if all of it is."""
    return getattr(req, "qcfuse_fork", None)


def needs_full_prefill(req: Any) -> bool:
    """Whether the rest of the prompt needs a full prefill, so that later requests can reuse its exact KV."""
    return getattr(req, "qcfuse_needs_prefill", False)


def _forks(tree: Any) -> LRUCache[str, set[int]]:
    """The fork positions within each block, by the hash of the block before it."""
    if not hasattr(tree, "qcfuse_forks"):
        tree.qcfuse_forks = LRUCache(_MAX_FORKS)
    return tree.qcfuse_forks


def _fused_block_hashes(req: Any, fused_namespace: str, tokens: Sequence[int]) -> list[str]:
    root = digest(repr((req.extra_key, req.cache_salt or None)), fused_namespace)
    return [root, *block_names(root, list(tokens[: len(tokens) - len(tokens) % BLOCK_TOKENS]))]


def _forked(tokens: Sequence[int], fork: int, fused_namespace: str) -> "array[int]":
    """Return `tokens` as a tree key, with the token at `fork` replaced by the namespace's fake id."""
    key = array("q", tokens)
    key[fork] = _FIRST_FAKE_TOKEN + int(digest(fused_namespace, [key[fork]]), 16) % _FIRST_FAKE_TOKEN
    return key


def match(adopt: Callable[..., Any], req: Any, tree: Any, tokens: Sequence[int] | None) -> Any:
    """Give `req` its longest cached prefix, exact or fused. `adopt` is SGLang's own prefix matching."""
    result, req.qcfuse_fork, req.qcfuse_needs_prefill = adopt(tokens), None, False
    fused_namespace, look_alikes_start, history = req.sampling_params.custom_params.get(CHAT_KEY) or (
        "",
        None,
        0,
    )
    if not fused_namespace:
        return result
    exact, reusable = req.prefix_len, req.origin_input_ids[:-1]  # The last token must run, for logits.
    names = _fused_block_hashes(req, fused_namespace, reusable[:exact])
    forks = {position for name in names for position in _forks(tree).get(name, ())}
    lengths = {}
    for fork in sorted(position for position in forks if position < len(reusable)):
        adopt(_forked(reusable, fork, fused_namespace))
        lengths[fork] = req.prefix_len
    longest = max(lengths.values(), default=0)
    if look_alikes_start is not None and exact <= look_alikes_start < longest:
        req.qcfuse_needs_prefill = history <= exact and should_prefill_in_full(longest, len(reusable) + 1)
        longest, reusable = history, reusable[:history]
    if longest <= exact:
        return adopt(tokens) if lengths else result
    req.qcfuse_fork, req.skip_radix_cache_insert = max(lengths, key=lengths.__getitem__), True
    return adopt(_forked(reusable, req.qcfuse_fork, fused_namespace))


def publish(req: Any, tree: Any, exact: int) -> Sequence[int] | None:
    """Insert a finished request's KV under a fork: the one that it took, or else a new one at `exact`.

    Returns its key in the tree, or None if the request may not leave fused KV.
    """
    if not (chat := req.sampling_params.custom_params.get(CHAT_KEY)):
        return None
    fused_namespace, fork = chat[0], fork_of(req)
    fork = max(exact, req.kv.cache_protected_len) if fork is None else fork
    if fork >= len(req.origin_input_ids):
        return None
    req.refresh_fill_ids()
    # The tree takes its keys from these two fields.
    saved = req.origin_input_ids, req.full_untruncated_fill_ids
    req.origin_input_ids, req.full_untruncated_fill_ids = (
        _forked(ids, fork, fused_namespace) for ids in saved
    )
    try:
        tree.checkpoint(req, up_to=(length := req.owned_kv_len()))
        key = req.full_untruncated_fill_ids[:length]
    finally:
        req.origin_input_ids, req.full_untruncated_fill_ids = saved
    _forks(tree).setdefault(_fused_block_hashes(req, fused_namespace, saved[0][:fork])[-1], set()).add(fork)
    return key


def _block_hashes(key: Any, tokens: list[int]) -> list[str]:
    """Hash the full blocks of `tokens`. `key`, a request or a node's key, gives the salt and extra key."""
    return block_names(repr((key.extra_key, key.cache_salt or None)), tokens)[: len(tokens) // BLOCK_TOKENS]


def _node_blocks(node: Any) -> list[str]:
    """The hashes of the blocks that end within a node, cached until a split shortens the node."""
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
    """SAECache as SGLang's `EvictionStrategy`. Its clock counts requests, so that all ranks evict alike."""

    def __init__(self) -> None:
        self._policy = make_policy(POLICY_NAME)
        self._held: set[str] = set()
        self._requests = 0

    def get_priority(self, node: Any) -> Order:
        """SGLang evicts a node whole, so the node has the priority of its first block."""
        return self._policy.priority(next(iter(_node_blocks(node)), None))

    def see(self, req: Any, tokens: list[int], roles: Roles, root: Any) -> None:
        """Tell the policy that `req` has finished and left `tokens` in the tree."""
        if not (names := _block_hashes(req, tokens)):
            return
        self._requests += 1
        prefilled = min(len(names), len(req.origin_input_ids) // BLOCK_TOKENS)
        self._policy.see(Visit(self._requests, names, block_kinds(roles, len(names)), prefilled))
        self._mark_stored(set(names) - self._held)
        if self._requests % _REQUESTS_PER_SCAN == 0:
            self._scan_tree(root)

    def _mark_stored(self, names: set[str]) -> None:
        self._held |= names
        for name in sorted(names):  # The order of a set differs from rank to rank.
            self._policy.stored(name)

    def _scan_tree(self, root: Any) -> None:
        """Find which blocks were evicted or flushed, since SGLang does not tell its strategy."""
        present, nodes = set(), list(root.children.values())
        while nodes:
            present.update(_node_blocks(node := nodes.pop()))
            nodes += node.children.values()
        for name in self._held - present:
            self._policy.dropped(name)
        self._held &= present
