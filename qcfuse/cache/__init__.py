"""The KV cache of chunks: where it is kept, and how a request reads it.

- `kv_cache.py` is the entry point. It holds the entries of `entry.py`, on disk and in `tiers.py`.
- `loader.py` reads a request's KV layer by layer, with the threads and buffers of `transfer.py`.
- `planner.py` decides what to load and what to compute, by the cost model in `costs.py`.
- `shared.py` and `mooncake.py` share KV among replicas, and `eviction/` has the eviction policies.
"""
