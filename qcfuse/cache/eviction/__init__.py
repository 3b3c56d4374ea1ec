"""Eviction policies. They see only the names of blocks, and know no engine.

`policy.py` has the interface, LRU, LFU and a cache that uses them. `saecache.py` and `lpc.py` are the learned
policies, and `predictor.py` has the statistics and the network that those two use.
"""

from qcfuse.cache.eviction.policy import LFU, LRU, EvictionPolicy
from qcfuse.config import check_policy


def make_policy(name: str, *, of_passages: bool = False) -> EvictionPolicy:
    """Build a policy by name. A cache `of_passages` holds no conversations, so it needs no predictor."""
    check_policy(name)
    if name == "saecache" or (name == "auto" and not of_passages):
        from qcfuse.cache.eviction.saecache import SAECache  # The others need no torch.

        return SAECache(without=["predictor"] if of_passages else [])
    if name == "lpc":
        from qcfuse.cache.eviction.lpc import LPC

        return LPC()
    return LRU() if name == "lru" else LFU()
