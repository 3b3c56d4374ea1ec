"""The embedded engine, which runs Transformers' model code in the caller's process.

`engine` takes a request from start to end. It uses `model` for forward passes, `prefix_cache` for the KV of
earlier prompts, `decode` for full prefill and sampling, and `h2o` for decoding within a KV budget.
"""
