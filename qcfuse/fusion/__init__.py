"""Cache fusion, as operations on tensors. This package knows no engine and no store.

Read the paper's four steps first. `qcfuse.engines.pipeline` calls the last three for each request.

1. `encode.py` computes each chunk's KV once, apart from any prompt, so that it can be cached.
2. `probe.py` runs the question over a few anchor tokens of each chunk, to see what it attends to.
3. `select.py` has a method score the cached tokens, and picks those that score highest.
4. `recompute.py` runs the picked tokens and the question through every layer, over the cached KV.

`interface.py` defines the types that these share, and what they need from an engine. The other files:

- `method_api.py`, `methods.py`, `registry.py`: how to write a method, the built-in ones, and lookup by name.
- `correction.py`: the fitted correction of cached KV, and the fitted ranker of tokens.
- `attention.py`: one layer's attention, and rotating cached keys to their new positions.
- `lookahead.py`, `refresh.py`, `lora.py`: drafts and drift, recomputing while decoding, a method's adapters.
- `hybrid.py`, `compatibility.py`: models with recurrent layers, and the checks that a loaded model must pass.
"""
