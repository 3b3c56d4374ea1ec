"""Keeping a request's fused KV in SGLang's radix cache, where only requests of its lineage can reach it.

The KV goes into the tree under its tokens, but with the first one that is not exact replaced by an id that no
vocabulary has. The path *forks* there from the exact one, and no ordinary request can take the fork.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from cachetools import LRUCache

from qcfuse.hashing import digest
from qcfuse.kv.eviction.blocks import BLOCK_TOKENS, block_names
from qcfuse.request import should_leave_exact_kv

CHAT = "qcfuse_chat"
"""In a request's `custom_params`: our `Request`'s `lineage` and `resumes_before`, and its `history`."""

_NO_TOKEN = 1 << 30
_MOST_FORKS = 1 << 16


def fork_of(req: Any) -> int | None:
    """Where the prefix that a request has matched stops being exact."""
    return getattr(req, "qcfuse_fork", None)


def needs_prefill(req: Any) -> bool:
    """Whether the rest of its prompt is to be computed in full, so that later requests can go on from it."""
    return getattr(req, "qcfuse_needs_prefill", False)


def _forks(tree: Any) -> LRUCache[str, set[int]]:
    """The places of the forks within each block, by the name of the block before it."""
    if not hasattr(tree, "qcfuse_forks"):
        tree.qcfuse_forks = LRUCache(_MOST_FORKS)
    return tree.qcfuse_forks


def _names(req: Any, lineage: str, tokens: Sequence[int]) -> list[str]:
    root = digest(repr((req.extra_key, req.cache_salt or None)), lineage)
    return [root, *block_names(root, list(tokens[: len(tokens) - len(tokens) % BLOCK_TOKENS]))]


def _forked(tokens: Sequence[int], fork: int, lineage: str) -> "array[int]":
    key = array("q", tokens)
    key[fork] = _NO_TOKEN + int(digest(lineage, [key[fork]]), 16) % _NO_TOKEN
    return key


def match(adopt: Callable[..., Any], req: Any, tree: Any, tokens: Sequence[int] | None) -> Any:
    """Give `req` its longest prefix, exact or fused. `adopt` is SGLang's own way to match a key."""
    result, req.qcfuse_fork, req.qcfuse_needs_prefill = adopt(tokens), None, False
    lineage, before, history = req.sampling_params.custom_params.get(CHAT) or ("", None, 0)
    if not lineage:
        return result
    exact, past = req.prefix_len, req.origin_input_ids[:-1]  # Its last token must run, for its logits.
    places = {at for name in _names(req, lineage, past[:exact]) for at in _forks(tree).get(name, ())}
    lengths = {}
    for fork in sorted(at for at in places if at < len(past)):
        adopt(_forked(past, fork, lineage))
        lengths[fork] = req.prefix_len
    longest = max(lengths.values(), default=0)
    if before is not None and exact <= before < longest:
        req.qcfuse_needs_prefill = history <= exact and should_leave_exact_kv(longest, len(past) + 1)
        longest, past = history, past[:history]
    if longest <= exact:
        return adopt(tokens) if lengths else result
    req.qcfuse_fork, req.skip_radix_cache_insert = max(lengths, key=lengths.__getitem__), True
    return adopt(_forked(past, req.qcfuse_fork, lineage))


def publish(req: Any, tree: Any, exact: int) -> Sequence[int] | None:
    """Leave all of a finished request's KV, which is `exact` so far unless it has taken a fork.

    Returns its key, or None if it may leave no fused KV.
    """
    if not (chat := req.sampling_params.custom_params.get(CHAT)):
        return None
    lineage, fork = chat[0], fork_of(req)
    fork = max(exact, req.kv.cache_protected_len) if fork is None else fork
    if fork >= len(req.origin_input_ids):
        return None
    req.refresh_fill_ids()
    # The tree takes its keys from these two fields.
    real = req.origin_input_ids, req.full_untruncated_fill_ids
    req.origin_input_ids, req.full_untruncated_fill_ids = (_forked(own, fork, lineage) for own in real)
    try:
        tree.checkpoint(req, up_to=(length := req.owned_kv_len()))
        key = req.full_untruncated_fill_ids[:length]
    finally:
        req.origin_input_ids, req.full_untruncated_fill_ids = real
    _forks(tree).setdefault(_names(req, lineage, real[0][:fork])[-1], set()).add(fork)
    return key
