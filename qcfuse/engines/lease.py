"""The KV entries of one request: finding them, encoding the missing, and dropping the damaged."""

import random
from dataclasses import dataclass

from qcfuse.engines.chunks import ChunkStore, batches, warn_if_not_kept
from qcfuse.fusion.recurrence import summarised
from qcfuse.kv.entry import Entry, StoredEntry
from qcfuse.kv.guard import Guard
from qcfuse.kv.source import ChunkSource, Placed
from qcfuse.kv.tensor_file import DamagedEntry
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.request import Recipe
from qcfuse.trace import Trace


def _body(span: Placed) -> Placed | None:
    rows = summarised(span.rows, span.entry.spec.tokens)
    return Placed(span.entry, rows, span.start + rows.start - span.rows.start) if rows else None


@dataclass(frozen=True)
class Lease:
    """The entries stay readable while it lives, whatever is evicted."""

    _store: ChunkStore
    _prompt: Prompt
    _recipe: Recipe
    _guard: Guard
    _entries: dict[Chunk, Entry]
    _tiers: dict[Chunk, str]
    """Of the hits."""

    @classmethod
    def take(cls, store: ChunkStore, prompt: Prompt, recipe: Recipe, guard: Guard) -> "Lease":
        entries = store.find(prompt.chunks, recipe, guard, serving=True)
        return cls(store, prompt, recipe, guard, entries, {chunk: own.tier for chunk, own in entries.items()})

    @property
    def missing(self) -> list[Chunk]:
        return [chunk for chunk in dict.fromkeys(self._prompt.chunks) if chunk not in self._entries]

    @property
    def found(self) -> list[str | None]:
        """For each of the prompt's spans, the tier that had it, or None for a miss."""
        return [self._tiers.get(chunk) for chunk in self._prompt.chunks]

    @property
    def placed(self) -> list[Placed]:
        placed = [
            Placed(entry, range(span.first, span.first + span.length), span.start)
            for span in self._prompt.spans
            if (entry := self._entries.get(span.chunk))
        ]
        return list(filter(None, map(_body, placed))) if self._store.model.blank else placed

    def to_encode_later(self) -> list[Chunk]:
        """Ask once for a request, since it counts the misses."""
        return [
            chunk for chunk in self.missing if self._store.cache.admits(self._store.spec(chunk, self._recipe))
        ]

    def encode_missing(self) -> None:
        for batch in batches(self.missing):
            entries = self._store.encode(batch, self._recipe)
            self._entries.update(zip(batch, entries, strict=True))
            warn_if_not_kept(self._store.cache.put(entries))

    def drop_damaged(self, first: Exception | None) -> None:
        """Turn `first` into a miss, and any other damaged entry, so that one restart is enough."""
        damaged = []
        for entry in self._entries.values():
            try:
                if isinstance(first, DamagedEntry) and entry.spec.name == first.name:
                    raise first
                if isinstance(entry, StoredEntry):
                    entry.verify()
                damaged.append(False)
            except DamagedEntry as damage:
                self._store.cache.discard(damage)
                damaged.append(True)
        for chunk, gone in zip(list(self._entries), self._store.on_any_rank(damaged), strict=True):
            if gone:
                del self._entries[chunk]
                self._tiers.pop(chunk, None)

    def source(self, spans: list[Placed], trace: Trace) -> ChunkSource:
        return ChunkSource(spans, len(self._recipe.primer), self._store.cache, self._guard, trace)

    def sample_reads(self) -> None:
        """Start reading one layer's keys, so that the rate of a disk that is not being used stays known."""
        if self._store.cache.readers.idle and (
            files := [s for s in self.placed if isinstance(s.entry, StoredEntry)]
        ):
            self.source(files, Trace()).keys(random.randrange(self._store.geometry.layers))
