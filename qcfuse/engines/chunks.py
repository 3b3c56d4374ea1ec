"""One model's view of the KV cache: naming entries, finding them, and encoding those that are missing."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from typing import Any

import torch

from qcfuse.errors import ModelError, StoreError
from qcfuse.fusion.adapter import read_adapter
from qcfuse.fusion.anchors import NEED_QUERIES, STORED_RULES, anchor_count, choose_anchors
from qcfuse.fusion.encode import encode, prime, shape_entry
from qcfuse.fusion.rotary import Repositioner, levels_of
from qcfuse.fusion.seam import KV, Model
from qcfuse.hashing import digest
from qcfuse.kv.backend import DISK
from qcfuse.kv.cache import KVCache
from qcfuse.kv.entry import Entry, EntrySpec, MemoryEntry
from qcfuse.kv.guard import Guard
from qcfuse.kv.readers import when_all
from qcfuse.prompt.tokens import Chunk
from qcfuse.request import Recipe
from qcfuse_kernels.quantise import pack

log = logging.getLogger(__name__)

_BATCH_TOKENS = 1024
_OPENS_A_THREAD = 16


def warn_if_not_kept(written: Future[Any]) -> None:
    """For a write that nobody waits for."""

    def warn(_: object) -> None:
        if error := written.exception():
            log.warning("New KV is not kept. %s", error)

    written.add_done_callback(warn)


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
    """With several ranks, all must make the same calls. Waits for the disk go through a guard."""

    def __init__(self, model: Model, cache: KVCache, fingerprint: str, kv_dtype: torch.dtype) -> None:
        self.model, self.cache, self.fingerprint = model, cache, fingerprint
        self.geometry = model.geometry.stored_as(kv_dtype)
        stored = str(kv_dtype) + (model.levels.name if model.levels else "")
        self._identity = digest(fingerprint, str(model.geometry.dtype), stored, f"{model.rank}/{model.ranks}")
        self._primed = lru_cache(4)(partial(prime, model))

    def spec(self, chunk: Chunk, recipe: Recipe) -> EntrySpec:
        anchors = anchor_count(len(chunk.tokens), recipe.anchor_share)
        content = digest(
            self._identity,
            recipe.namespace,
            recipe.primer,
            chunk.tokens,
            recipe.anchor_rule + recipe.own_code,
            [anchors],
            *filter(None, [recipe.company_of(chunk)]),
        )
        return EntrySpec(f"{chunk.owner}-{content}", self.geometry, len(chunk.tokens), anchors)

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        return (self.model.mean_over_ranks(torch.tensor(flags, dtype=torch.float32)) > 0).tolist()

    def find(
        self, chunks: Sequence[Chunk], recipe: Recipe, guard: Guard, *, serving: bool = False
    ) -> dict[Chunk, Entry]:
        """The entries that every rank has: on disk or, when `serving` a request, in any tier."""
        cache, specs = self.cache, {chunk: self.spec(chunk, recipe) for chunk in chunks}
        opened: dict[Chunk, Entry | None] = {c: cache.hold(s) if serving else None for c, s in specs.items()}
        # A few to a thread, since waking one costs more than opening a file.
        absent, threads = [chunk for chunk in specs if not opened[chunk]], cache.readers.threads[DISK]
        shares = [absent[start : start + _OPENS_A_THREAD] for start in range(0, len(absent), _OPENS_A_THREAD)]
        for work in [
            threads.submit(lambda own: {c: cache.open(specs[c]) for c in own}, own) for own in shares
        ]:
            opened |= guard.wait(work) or {}
        if serving:
            cache.served(entry.spec for entry in opened.values() if entry)
        missing = self.on_any_rank([entry is None for entry in opened.values()])
        return {c: e for (c, e), gone in zip(opened.items(), missing, strict=True) if e and not gone}

    def load_anchors(self, chunks: Sequence[Chunk], recipe: Recipe) -> None:
        """Into memory, where a first request would otherwise bring them."""
        for entry in self.find(chunks, recipe, Guard()).values():
            self.cache.keep_anchors(entry.spec.name, entry.read_anchors(self.geometry.layers))

    def encode(self, chunks: Sequence[Chunk], recipe: Recipe) -> list[MemoryEntry]:
        entries: dict[Chunk, MemoryEntry] = {}
        for company in dict.fromkeys(map(recipe.company_of, chunks)):
            kin = [chunk for chunk in chunks if recipe.company_of(chunk) == company]
            entries.update(zip(kin, self._encode_kin(kin, recipe), strict=True))
        return [entries[chunk] for chunk in chunks]

    @torch.inference_mode()
    def _encode_kin(self, chunks: Sequence[Chunk], recipe: Recipe) -> list[MemoryEntry]:
        """They have one company. Keys are moved back, so that every entry starts where the primer ends."""
        primed, company = self._primed(recipe.primer), recipe.company_of(chunks[0])
        tokens = [chunk.tokens for chunk in chunks]
        queries: list[torch.Tensor] = []
        watch = (lambda _, own: queries.append(own.clone())) if recipe.anchor_rule in NEED_QUERIES else None
        method, adapter = recipe.method, None
        if method and method.encode_adapter:
            adapter = read_adapter(method.encode_adapter, method.name, self.model)
        encoded = encode(
            self.model, tokens, prime(self.model, company, primed) if company else primed, watch, adapter
        )
        by_chunk = [layer.split([len(own) for own in tokens]) for layer in queries]
        entries = []
        for index, (chunk, (exact, summary)) in enumerate(zip(chunks, encoded, strict=True)):
            shaped, scores = shape_entry(method, self.model, exact)
            if scores is None:
                scores = STORED_RULES[recipe.anchor_rule](self.model, shaped, [q[index] for q in by_chunk])
            if company:
                shaped = Repositioner(self.model, torch.full([len(chunk.tokens)], -len(company))).moved(
                    shaped
                )
            packed = (
                pack(own, self.geometry.dtype, levels_of(self.model, slice(None), half))
                for half, own in enumerate(shaped)
            )
            kv = KV(*(own.cpu().contiguous() for own in packed))
            anchors = choose_anchors(scores, kv, recipe.anchor_share)
            summary = None if summary is None else summary.to("cpu", self.geometry.summary_dtype)
            entries.append(MemoryEntry(self.spec(chunk, recipe), kv, anchors, summary))
        if self.geometry.dtype == torch.float16:
            finite = all(bool(half.isfinite().all()) for entry in entries for half in entry.kv)
            if self.on_any_rank([not finite])[0]:
                raise ModelError("This model's KV overflows float16. Use bfloat16.")
        return entries

    def precompute(self, chunks: Sequence[Chunk], recipe: Recipe, guard: Guard) -> Future[int]:
        """Encode the chunks that lack KV. The result, which comes once it is written, is how many did."""
        count, writes = 0, []
        for batch in batches(list(dict.fromkeys(chunks))):
            found = self.find(batch, recipe, guard)
            self.check(guard)
            if missing := [chunk for chunk in batch if chunk not in found]:
                writes.append(self.cache.put(self.encode(missing, recipe)))
                count += len(missing)
        return when_all([*writes, self.cache.flush()], lambda: count)

    def check(self, guard: Guard) -> None:
        """Raise on every rank, if the guard of any has seen a failure."""
        if self.on_any_rank([guard.failure is not None])[0]:
            raise guard.failure or StoreError("the KV store of another rank failed")
