"""The KV entries of one request: finding them, encoding the missing, and dropping the damaged."""

import logging

from qcfuse.engines.base import Recipe
from qcfuse.engines.chunks import ChunkStore, batches
from qcfuse.errors import StoreError
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.store.kv.entry import DamagedEntry, FileEntry, MemoryEntry
from qcfuse.store.kv.guard import Guard
from qcfuse.store.kv.source import ChunkSource, Placed
from qcfuse.trace import Trace

log = logging.getLogger(__name__)

# Costs in rows of an ordinary prefill: a question token's run through the probe, and a cached token's load.
_PROBE_COST = 0.6
_LOAD_COST = 0.1


class Lease:
    """The entries stay readable while it lives, whatever is evicted."""

    def __init__(self, store: ChunkStore, prompt: Prompt, recipe: Recipe, guard: Guard) -> None:
        self._store, self._prompt, self._recipe, self._guard = store, prompt, recipe, guard
        self._entries = store.find(prompt.chunks, recipe, guard, serving=True)
        self._tiers = {chunk: entry.tier for chunk, entry in self._entries.items()}

    @property
    def missing(self) -> list[Chunk]:
        return [chunk for chunk in dict.fromkeys(self._prompt.chunks) if chunk not in self._entries]

    @property
    def found(self) -> list[str | None]:
        """For each of the prompt's spans, the tier that had it, or None for a miss."""
        return [self._tiers.get(chunk) for chunk in self._prompt.chunks]

    @property
    def placed(self) -> list[Placed]:
        return [
            Placed(entry, range(span.first, span.first + span.length), span.start)
            for span in self._prompt.spans
            if (entry := self._entries.get(span.chunk))
        ]

    def why_fusion_loses(self, ratio: float, exact: int) -> str | None:
        """Why an ordinary prefill would be quicker, if it would, given `exact` leading tokens at hand."""
        cached = sum(len(span.within(range(exact, len(self._prompt.tokens))).rows) for span in self.placed)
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
            self._guard.wait(self._store.writer.submit(self._keep, entries))

    def drop_damaged(self, first: Exception | None) -> None:
        """Turn `first` into a miss, and any other damaged entry, so that one restart is enough."""
        damaged = []
        for entry in self._entries.values():
            try:
                if isinstance(first, DamagedEntry) and entry.spec.name == first.name:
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
                self._tiers.pop(chunk, None)

    def source(self, spans: list[Placed], trace: Trace) -> ChunkSource:
        store, origin = self._store, len(self._recipe.primer)
        return ChunkSource(spans, origin, store.cache, store.reader, store.uploader, self._guard, trace)

    def _keep(self, entries: list[MemoryEntry]) -> None:
        try:
            self._store.cache.put(entries)
        except StoreError as error:
            log.warning("New KV serves this request but is not kept. %s", error)
