"""Between the store and fusion: finding a prompt's chunks, encoding the missing, mending the damaged."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import torch

from qcfuse.engines.base import Chunk, Prompt, Recipe
from qcfuse.errors import ModelError, StoreError
from qcfuse.fusion.anchors import NEED_QUERIES, STORED_RULES, anchor_count, choose_anchors
from qcfuse.fusion.encode import encode
from qcfuse.fusion.seam import KV, Model
from qcfuse.hashing import digest
from qcfuse.store.kv.cache import KVCache
from qcfuse.store.kv.entry import DamagedEntry, Entry, EntrySpec, FileEntry, MemoryEntry
from qcfuse.store.kv.source import ChunkSource, Placed
from qcfuse.store.kv.tiers import HeldEntry
from qcfuse.store.kv.upload import Uploader
from qcfuse.trace import Trace
from qcfuse_kernels.int8 import pack

log = logging.getLogger(__name__)

_BATCH_TOKENS = 1024

# Costs in rows of an ordinary prefill: a question token's run through the probe, and a cached token's load.
_PROBE_COST = 0.6
_LOAD_COST = 0.1


def batches(chunks: Sequence[Chunk], tokens: int = _BATCH_TOKENS) -> Iterator[list[Chunk]]:
    """Runs of chunks with at most `tokens` in all. A longer chunk goes alone."""
    batch: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if batch and size + len(chunk.tokens) > tokens:
            yield batch
            batch, size = [], 0
        batch.append(chunk)
        size += len(chunk.tokens)
    if batch:
        yield batch


class ChunkStore:
    """One model's view of the KV cache. With several ranks, all must make the same calls."""

    def __init__(
        self, model: Model, cache: KVCache, fingerprint: str, kv_dtype: torch.dtype, shard: str = "0/1"
    ) -> None:
        self.model, self.cache = model, cache
        self.geometry = model.geometry.stored_as(kv_dtype)
        self.reader = ThreadPoolExecutor(1, thread_name_prefix="qcfuse-read")
        self.uploader = None if model.device.type == "cpu" else Uploader(model.device)
        self._identity = digest(fingerprint, str(model.geometry.dtype), str(kv_dtype), shard)
        self._primer_kv = lru_cache(4)(lambda primer: encode(model, [primer])[0] if primer else None)

    def spec(self, chunk: Chunk, recipe: Recipe) -> EntrySpec:
        anchors = anchor_count(len(chunk.tokens), recipe.anchor_share)
        content = digest(
            self._identity, recipe.namespace, recipe.primer, chunk.tokens, recipe.anchor_rule, [anchors]
        )
        return EntrySpec(f"{chunk.owner}-{content}", self.geometry, len(chunk.tokens), anchors)

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        return (self.model.mean_over_ranks(torch.tensor(flags, dtype=torch.float32)) > 0).tolist()

    def find(self, chunks: Sequence[Chunk], recipe: Recipe, *, serving: bool = False) -> dict[Chunk, Entry]:
        """The entries that every rank has: on disk or, when `serving` a request, in any tier."""
        look_up = self.cache.serve if serving else self.cache.open
        opened = {chunk: look_up(self.spec(chunk, recipe)) for chunk in dict.fromkeys(chunks)}
        missing = self.on_any_rank([entry is None for entry in opened.values()])
        return {c: e for (c, e), gone in zip(opened.items(), missing, strict=True) if e and not gone}

    def load_anchors(self, chunks: Sequence[Chunk], recipe: Recipe) -> None:
        """Into memory, where a first request would otherwise bring them."""
        for entry in self.find(chunks, recipe).values():
            self.cache.anchors(entry, self.geometry.layers)

    @torch.inference_mode()
    def encode(self, chunks: Sequence[Chunk], recipe: Recipe) -> list[MemoryEntry]:
        tokens = [chunk.tokens for chunk in chunks]
        queries: list[torch.Tensor] = []
        watch = queries.append if recipe.anchor_rule in NEED_QUERIES else None
        encoded = encode(self.model, tokens, recipe.primer, self._primer_kv(recipe.primer), watch)
        by_chunk = [layer.split([len(own) for own in tokens]) for layer in queries]
        entries = []
        for index, (chunk, exact) in enumerate(zip(chunks, encoded, strict=True)):
            scores = STORED_RULES[recipe.anchor_rule](self.model, exact, [layer[index] for layer in by_chunk])
            kv = KV(*(pack(half, self.geometry.dtype).cpu().contiguous() for half in exact))
            entries.append(
                MemoryEntry(self.spec(chunk, recipe), kv, choose_anchors(scores, kv, recipe.anchor_share))
            )
        if self.geometry.dtype == torch.float16:
            finite = all(bool(half.isfinite().all()) for entry in entries for half in entry.kv)
            if self.on_any_rank([not finite])[0]:
                raise ModelError("This model's KV overflows float16. Use bfloat16.")
        return entries

    def precompute(self, chunks: Sequence[Chunk], recipe: Recipe) -> int:
        count = 0
        for batch in batches(list(dict.fromkeys(chunks))):
            found = self.find(batch, recipe)
            if missing := [chunk for chunk in batch if chunk not in found]:
                self.cache.put(self.encode(missing, recipe))
                count += len(missing)
        self.cache.flush()
        return count


class Lease:
    """The entries of one request. They stay readable while it lives, whatever is evicted."""

    def __init__(self, store: ChunkStore, prompt: Prompt, recipe: Recipe) -> None:
        self._store, self._prompt, self._recipe = store, prompt, recipe
        self._entries = store.find(prompt.chunks, recipe, serving=True)
        self._missed = set(self.missing)

    @property
    def missing(self) -> list[Chunk]:
        return [chunk for chunk in dict.fromkeys(self._prompt.chunks) if chunk not in self._entries]

    @property
    def found(self) -> list[str | None]:
        """For each of the prompt's chunks, the tier that had it, or None for a miss."""
        hits = {chunk: entry for chunk, entry in self._entries.items() if chunk not in self._missed}
        tiers = {c: entry.tier if isinstance(entry, HeldEntry) else "disk" for c, entry in hits.items()}
        return [tiers.get(chunk) for chunk in self._prompt.chunks]

    def why_fusion_loses(self, ratio: float, exact: int = 0) -> str | None:
        """Why an ordinary prefill would be quicker, if it would, given `exact` leading tokens at hand."""
        cached = sum(max(0, placed.end - max(placed.start, exact)) for placed in self._placed())
        if not self._entries:
            return "no passage was cached"
        if cached * (1 - ratio) <= cached * _LOAD_COST + len(self._prompt.question) * _PROBE_COST:
            return (
                f"fusion would lose: {cached} cached tokens at ratio {ratio} save less than the probe costs"
            )
        return None

    def encode_missing(self) -> None:
        for batch in batches(self.missing):
            entries = self._store.encode(batch, self._recipe)
            self._entries.update(zip(batch, entries, strict=True))
            try:
                self._store.cache.put(entries)
            except StoreError as error:
                log.warning("New KV serves this request but is not kept. %s", error)

    def drop_damaged(self, first: DamagedEntry | None) -> None:
        """Turn `first` into a miss, and any other damaged entry, so that one restart is enough."""
        damaged = []
        for entry in self._entries.values():
            try:
                if first and entry.spec.name == first.name:
                    raise first
                if isinstance(entry, FileEntry):
                    entry.verify()
                damaged.append(False)
            except DamagedEntry as damage:
                self._store.cache.discard(damage)
                damaged.append(True)
        for chunk, gone in zip(list(self._entries), self._store.on_any_rank(damaged), strict=True):
            if gone:
                del self._entries[chunk]
                self._missed.add(chunk)

    def source(self, trace: Trace) -> ChunkSource:
        store = self._store
        origin = len(self._recipe.primer)
        return ChunkSource(self._placed(), origin, store.cache, store.reader, store.uploader, trace)

    def _placed(self) -> list[Placed]:
        return [
            Placed(self._entries[chunk], start)
            for chunk, start in zip(self._prompt.chunks, self._prompt.chunk_starts, strict=True)
            if chunk in self._entries
        ]
