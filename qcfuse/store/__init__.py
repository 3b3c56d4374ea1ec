"""What a store keeps on disk. docs/reference.md gives the formats.

- `folder.py` has the layout and the settings, and `database.py` wraps LMDB for all the databases.
- `kv_files.py` keeps KV entries as files, and `kv_ledger.py` tracks their sizes and LRU order.
- `passage_index.py` finds cached passages by their tokens, in the tables of `passage_tables.py`.
- `removal.py` removes passages, `janitor.py` tidies in the background, and `shared/` syncs replicas.
"""
