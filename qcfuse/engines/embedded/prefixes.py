"""The exact prefix cache: blocks of KV, each named by a hash of all the tokens up to its end."""

import threading
from collections.abc import Sequence

import torch

from qcfuse._hashing import digest
from qcfuse.fusion.seam import KV
from qcfuse.store.budgeted import Budgeted

BLOCK_TOKENS = 16


class PrefixCache:
    """Safe to share between threads. A chain starts from its namespace, which keeps callers apart."""

    def __init__(self, budget: int) -> None:
        self._blocks = Budgeted[KV](budget)
        self._lock = threading.Lock()

    @property
    def bytes(self) -> int:
        return self._blocks.bytes

    def find(self, namespace: str, tokens: Sequence[int]) -> list[KV]:
        """The stacked KV of the longest cached start of `tokens`, block by block."""
        found, name = [], namespace
        with self._lock:
            for start in range(0, len(tokens), BLOCK_TOKENS):
                block = tokens[start : start + BLOCK_TOKENS]
                # The last block of what was published may be a short one.
                names = (digest(name, block[:length]) for length in range(len(block), 0, -1))
                name = next(filter(self._blocks.peek, names), "")
                if not (kv := self._blocks.peek(name)):
                    break
                found.append(kv)
                if kv.keys.shape[1] < BLOCK_TOKENS:
                    break
        return found

    @torch.inference_mode()
    def publish(self, namespace: str, tokens: Sequence[int], kv: KV) -> None:
        """Keep the start of the stacked `kv`, which must be the exact KV of `tokens`."""
        token_bytes = 2 * kv.keys[:, 0].nbytes
        tokens = tokens[: self._blocks.budget // token_bytes]
        chain, name = {}, namespace
        for start in range(0, len(tokens), BLOCK_TOKENS):
            rows = slice(start, min(start + BLOCK_TOKENS, len(tokens)))
            chain[name := digest(name, tokens[rows])] = rows
        with self._lock:
            kept = {name: self._blocks.pop(name) for name in chain}
            self._blocks.make_room(len(tokens) * token_bytes)
            # A block is no use without those before it, so they count as used more recently.
            for name, rows in reversed(chain.items()):
                block = kept[name] or KV(*(half.clone() for half in kv.rows(rows)))
                self._blocks.put(name, block, (rows.stop - rows.start) * token_bytes)


def restore(blocks: Sequence[KV], kv: KV) -> int:
    """Copy blocks to the start of the stacked `kv`, and return how many tokens they hold."""
    end = 0
    with torch.inference_mode():
        for block in blocks:
            start, end = end, end + block.keys.shape[1]
            kv.keys[:, start:end], kv.values[:, start:end] = block
    return end
