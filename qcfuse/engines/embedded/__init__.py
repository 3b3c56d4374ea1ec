"""The embedded engine: Transformers' model code in the caller's process."""
