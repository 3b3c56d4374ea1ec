"""Cache fusion, written once for every engine: tensors in, tensors out. Internal to QCFuse.

Offline, `encode` turns chunks into KV and anchors. For a request, `probe` runs the question over the
anchors, `select` turns its attention into a plan, and `recompute` carries the plan out.
"""
