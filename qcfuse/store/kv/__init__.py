"""The KV of chunks: its files, their ledger, the memory tiers above them, and reading it for a request."""
