"""What QCFuse keeps on disk: the catalogue of text, and the cache of its KV. Internal to QCFuse."""
