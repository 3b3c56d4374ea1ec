"""The phases of cache fusion: tensors in, tensors out. They know no engine and no store.

Offline, `encode` turns chunks into KV and anchors. For a request, `probe` runs the question over the
anchors, `select` lets a method choose tokens, and `recompute` computes them. `qcfuse.engines.pipeline`
calls these in order.
"""
