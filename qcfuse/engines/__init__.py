"""The two engines, and the fusion pipeline that both run. Internal to QCFuse.

- `base` is the interface of an engine, and `choice` opens one: `embedded` (on Transformers) or `sglang`.
- `pipeline` takes a request through look-up, probe, selection and recomputation. Start reading there.
- `chunk_store` finds and encodes KV entries, and `background_encoder` encodes cache misses later.
- `forward_hooks`, `cuda_graphs` and `packed_linear` adapt and speed up either engine's forward pass.
"""
