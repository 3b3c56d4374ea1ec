"""Shares learned passages and removals among replicas, through Redis. docs/reference.md gives the keys.

`exchange.py` merges this replica's state (`local_state.py`) with the server's (`redis_state.py`).
`connection.py` is the client, which the shared KV backend uses too.
"""
