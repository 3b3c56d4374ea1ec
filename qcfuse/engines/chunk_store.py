"""Finding and encoding KV entries: `ChunkStore` for a whole model, and `PinnedEntries` for one request."""

import logging
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch

from qcfuse.cache.entry import Entry, EntrySpec, MemoryEntry, StoredEntry
from qcfuse.cache.kv_cache import KVCache
from qcfuse.cache.loader import KVLoader, PlacedEntry
from qcfuse.cache.transfer import IODeadline, when_all
from qcfuse.errors import ModelError, StoreError
from qcfuse.fusion.attention import Repositioner, quant_scales_of
from qcfuse.fusion.encode import apply_entry_hooks, encode, prime
from qcfuse.fusion.hybrid import summarised_rows
from qcfuse.fusion.interface import KV, Model
from qcfuse.fusion.lora import read_adapter
from qcfuse.fusion.probe import RULES_NEEDING_QUERIES, STORED_ANCHOR_RULES, anchor_count, choose_anchors
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.request import EncodeParams
from qcfuse.store.kv_files import DISK, CorruptEntry
from qcfuse.utils.hashing import digest
from qcfuse.utils.trace import Trace
from qcfuse_kernels.quantise import pack

log = logging.getLogger(__name__)


_BATCH_TOKENS = 1024
_OPENS_PER_THREAD = 16


def warn_on_write_failure(written: Future[Any]) -> None:
    """Log a warning if this write fails, since nobody waits for its result."""

    def warn(_: object) -> None:
        if error := written.exception():
            log.warning("New KV is not kept. %s", error)

    written.add_done_callback(warn)


def batch_chunks(chunks: Sequence[Chunk], tokens: int = _BATCH_TOKENS) -> Iterator[list[Chunk]]:
    """Group consecutive chunks into batches of at most `tokens` tokens. A longer chunk goes alone."""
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
    """One model's view of the KV cache. It names the chunks' entries, finds them, and encodes new ones.

    Under tensor parallelism all ranks must make the same calls. Waits for the disk use an `IODeadline`.
    """

    def __init__(self, model: Model, cache: KVCache, fingerprint: str, kv_dtype: torch.dtype) -> None:
        self.model, self.cache, self.fingerprint = model, cache, fingerprint
        self.kv_spec = model.kv_spec.stored_as(kv_dtype)
        stored = str(kv_dtype) + (model.quant_scales.name if model.quant_scales else "")
        self._identity = digest(fingerprint, str(model.kv_spec.dtype), stored, f"{model.rank}/{model.ranks}")
        self._primed = lru_cache(4)(partial(prime, model))

    def spec(self, chunk: Chunk, encode_params: EncodeParams) -> EntrySpec:
        """The name and shape of the chunk's entry. The name hashes everything that affects its KV."""
        anchors = anchor_count(len(chunk.tokens), encode_params.anchor_share)
        content = digest(
            self._identity,
            encode_params.namespace,
            encode_params.primer,
            chunk.tokens,
            encode_params.anchor_rule + encode_params.method_hash,
            [anchors],
            *filter(None, [encode_params.chunk_primer(chunk)]),
        )
        return EntrySpec(f"{chunk.passage_id}-{content}", self.kv_spec, len(chunk.tokens), anchors)

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has set it. Every rank must call this at the same point."""
        return (self.model.mean_over_ranks(torch.tensor(flags, dtype=torch.float32)) > 0).tolist()

    def find(
        self,
        chunks: Sequence[Chunk],
        encode_params: EncodeParams,
        io_deadline: IODeadline,
        *,
        serving: bool = False,
    ) -> dict[Chunk, Entry]:
        """Return the entries that every rank has. It searches the memory tiers only when `serving`."""
        cache, specs = self.cache, {chunk: self.spec(chunk, encode_params) for chunk in chunks}
        opened: dict[Chunk, Entry | None] = {c: cache.pin(s) if serving else None for c, s in specs.items()}
        # Each thread opens several files, since waking a thread costs more than opening a file.
        absent, threads = [chunk for chunk in specs if not opened[chunk]], cache.readers.threads[DISK]
        groups = [absent[i : i + _OPENS_PER_THREAD] for i in range(0, len(absent), _OPENS_PER_THREAD)]
        for future in [
            threads.submit(lambda group: {c: cache.open(specs[c]) for c in group}, group) for group in groups
        ]:
            opened |= io_deadline.wait(future) or {}
        if serving:
            cache.record_hits(entry.spec for entry in opened.values() if entry)
        missing = self.on_any_rank([entry is None for entry in opened.values()])
        return {c: e for (c, e), gone in zip(opened.items(), missing, strict=True) if e and not gone}

    def load_anchors(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> None:
        """Read the chunks' anchors into memory now, so that the first request does not have to."""
        for entry in self.find(chunks, encode_params, IODeadline()).values():
            self.cache.cache_anchors(entry.spec.name, entry.read_anchors(self.kv_spec.layers))

    def encode(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> list[MemoryEntry]:
        """Compute the chunks' entries, in order, without storing them."""
        entries: dict[Chunk, MemoryEntry] = {}
        for template_primer in dict.fromkeys(map(encode_params.chunk_primer, chunks)):
            group = [chunk for chunk in chunks if encode_params.chunk_primer(chunk) == template_primer]
            entries.update(zip(group, self._encode_group(group, encode_params), strict=True))
        return [entries[chunk] for chunk in chunks]

    @torch.inference_mode()
    def _encode_group(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> list[MemoryEntry]:
        """Encode chunks behind one template primer. Their keys are stored as if it had not preceded them."""
        primed, template_primer = self._primed(encode_params.primer), encode_params.chunk_primer(chunks[0])
        tokens = [chunk.tokens for chunk in chunks]
        queries: list[torch.Tensor] = []
        watch = (
            (lambda _, q: queries.append(q.clone()))
            if encode_params.anchor_rule in RULES_NEEDING_QUERIES
            else None
        )
        method, adapter = encode_params.method, None
        if method and method.encode_adapter:
            adapter = read_adapter(method.encode_adapter, method.name, self.model)
        encoded = encode(
            self.model,
            tokens,
            prime(self.model, template_primer, primed) if template_primer else primed,
            watch,
            adapter,
        )
        by_chunk = [layer.split([len(ids) for ids in tokens]) for layer in queries]
        entries = []
        for index, (chunk, (raw_kv, summary)) in enumerate(zip(chunks, encoded, strict=True)):
            hooked_kv, scores = apply_entry_hooks(method, self.model, raw_kv)
            if scores is None:
                scores = STORED_ANCHOR_RULES[encode_params.anchor_rule](
                    self.model, hooked_kv, [q[index] for q in by_chunk]
                )
            if template_primer:
                hooked_kv = Repositioner(
                    self.model, torch.full([len(chunk.tokens)], -len(template_primer))
                ).moved(hooked_kv)
            packed = (
                pack(tensor, self.kv_spec.dtype, quant_scales_of(self.model, slice(None), half))
                for half, tensor in enumerate(hooked_kv)
            )
            kv = KV(*(tensor.cpu().contiguous() for tensor in packed))
            anchors = choose_anchors(scores, kv, encode_params.anchor_share)
            summary = None if summary is None else summary.to("cpu", self.kv_spec.summary_dtype)
            entries.append(MemoryEntry(self.spec(chunk, encode_params), kv, anchors, summary))
        if self.kv_spec.dtype == torch.float16:
            finite = all(bool(half.isfinite().all()) for entry in entries for half in entry.kv)
            if self.on_any_rank([not finite])[0]:
                raise ModelError("This model's KV overflows float16. Use bfloat16.")
        return entries

    def precompute(
        self, chunks: Sequence[Chunk], encode_params: EncodeParams, io_deadline: IODeadline
    ) -> Future[int]:
        """Encode and store the chunks that lack KV. The future gives their number once they are written."""
        count, writes = 0, []
        for batch in batch_chunks(list(dict.fromkeys(chunks))):
            found = self.find(batch, encode_params, io_deadline)
            self.check(io_deadline)
            if missing := [chunk for chunk in batch if chunk not in found]:
                writes.append(self.cache.put(self.encode(missing, encode_params)))
                count += len(missing)
        return when_all([*writes, self.cache.flush()], lambda: count)

    def check(self, io_deadline: IODeadline) -> None:
        """Raise on every rank if the `io_deadline` of any rank has recorded a failure."""
        if self.on_any_rank([io_deadline.failure is not None])[0]:
            raise io_deadline.failure or StoreError("the KV store of another rank failed")


def _summarised_part(span: PlacedEntry) -> PlacedEntry | None:
    """The part of a hybrid model's span that its entry's summary can stand for, if there is one."""
    rows = summarised_rows(span.rows, span.entry.spec.tokens)
    return PlacedEntry(span.entry, rows, span.start + rows.start - span.rows.start) if rows else None


@dataclass(frozen=True)
class PinnedEntries:
    """The KV entries of one request. They stay readable while this object lives, even if evicted."""

    _store: ChunkStore
    _prompt: Prompt
    _encode_params: EncodeParams
    _io_deadline: IODeadline
    _entries: dict[Chunk, Entry]
    _tiers: dict[Chunk, str]
    """The tier in which each cache hit was found."""

    @classmethod
    def take(
        cls, store: ChunkStore, prompt: Prompt, encode_params: EncodeParams, io_deadline: IODeadline
    ) -> "PinnedEntries":
        """Look up the prompt's chunks, and pin the entries that are found."""
        entries = store.find(prompt.chunks, encode_params, io_deadline, serving=True)
        tiers = {chunk: entry.tier for chunk, entry in entries.items()}
        return cls(store, prompt, encode_params, io_deadline, entries, tiers)

    @property
    def missing(self) -> list[Chunk]:
        return [chunk for chunk in dict.fromkeys(self._prompt.chunks) if chunk not in self._entries]

    @property
    def found(self) -> list[str | None]:
        """For each of the prompt's spans, the tier that had it, or None for a miss."""
        return [self._tiers.get(chunk) for chunk in self._prompt.chunks]

    @property
    def placed(self) -> list[PlacedEntry]:
        """The prompt's spans that have an entry, each with its rows and its position in the prompt."""
        placed = [
            PlacedEntry(entry, range(span.first, span.first + span.length), span.start)
            for span in self._prompt.spans
            if (entry := self._entries.get(span.chunk))
        ]
        return list(filter(None, map(_summarised_part, placed))) if self._store.model.is_hybrid else placed

    def to_encode_later(self) -> list[Chunk]:
        """The missing chunks that the cache admits. Call it once per request, since it counts the misses."""
        return [
            chunk
            for chunk in self.missing
            if self._store.cache.admits(self._store.spec(chunk, self._encode_params))
        ]

    def encode_missing(self) -> None:
        for batch in batch_chunks(self.missing):
            entries = self._store.encode(batch, self._encode_params)
            self._entries.update(zip(batch, entries, strict=True))
            warn_on_write_failure(self._store.cache.put(entries))

    def drop_corrupt(self, first: Exception | None) -> None:
        """Drop the entry that the error `first` names and all other corrupt ones, so one retry suffices."""
        corrupt = []
        for entry in self._entries.values():
            try:
                if isinstance(first, CorruptEntry) and entry.spec.name == first.name:
                    raise first
                if isinstance(entry, StoredEntry):
                    entry.verify()
                corrupt.append(False)
            except CorruptEntry as error:
                self._store.cache.discard(error)
                corrupt.append(True)
        for chunk, gone in zip(list(self._entries), self._store.on_any_rank(corrupt), strict=True):
            if gone:
                del self._entries[chunk]
                self._tiers.pop(chunk, None)

    def source(self, spans: list[PlacedEntry], trace: Trace) -> KVLoader:
        return KVLoader(spans, len(self._encode_params.primer), self._store.cache, self._io_deadline, trace)

    def sample_reads(self) -> None:
        """Start reading one layer's keys, so that the planner still knows the speed of an unused disk."""
        if self._store.cache.readers.idle and (
            files := [s for s in self.placed if isinstance(s.entry, StoredEntry)]
        ):
            self.source(files, Trace()).keys(random.randrange(self._store.kv_spec.layers))
