"""What a full cache drops. Policies see only names of blocks, and know no engine."""

from qcfuse.cache.eviction.policy import LFU, LRU, Policy
from qcfuse.config import check_policy


def make_policy(name: str, *, of_passages: bool = False) -> Policy:
    """A cache `of_passages` has no conversations, whose next turn would be worth the time to predict."""
    check_policy(name)
    if name == "saecache" or (name == "auto" and not of_passages):
        from qcfuse.cache.eviction.saecache import SAECache  # The others need no torch.

        return SAECache(without=["predictor"] if of_passages else [])
    if name == "lpc":
        from qcfuse.cache.eviction.lpc import LPC

        return LPC()
    return LRU() if name == "lru" else LFU()
