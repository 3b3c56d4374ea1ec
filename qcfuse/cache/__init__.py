"""The KV of chunks: where it is kept, the memory tiers above that, and reading it for a request."""
