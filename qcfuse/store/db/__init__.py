"""LMDB, with checksums on its rows, shared safely between processes."""
