"""A request from start to end: look up, probe and select, recompute, decode."""

import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from cachetools import LRUCache
from torch import Tensor

from qcfuse._clock import Stopwatch
from qcfuse.engines.base import Chunk, Prefill, Recipe, Request, Step
from qcfuse.engines.chunks import ChunkStore, Lease
from qcfuse.engines.embedded.decode import decode, extend
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.recompute import Fill, recompute
from qcfuse.fusion.seam import KV
from qcfuse.fusion.select import Context, Selector, make_plan, select
from qcfuse.store.cache import KVCache
from qcfuse.store.entry import DamagedEntry

_PREFIX_TOKENS_KEPT = 4096
_SPARE_TOKENS = 512


class EmbeddedEngine:
    """Safe to call from several threads: each request has its own KV."""

    def __init__(
        self, model: TransformersModel, cache: KVCache, fingerprint: str, kv_dtype: torch.dtype
    ) -> None:
        self.model = model
        self.chunks = ChunkStore(model, cache, fingerprint, kv_dtype)
        self.stored_geometry = self.chunks.geometry
        self._prefixes: LRUCache[tuple[str, tuple[int, ...]], KV] = LRUCache(
            _PREFIX_TOKENS_KEPT, getsizeof=lambda kv: kv.keys.shape[1]
        )
        self._spare: KV | None = None
        self._lock = threading.Lock()

    def generate(self, request: Request, clock: Stopwatch) -> Generator[Step, None, None]:
        model, prompt = self.model, request.prompt
        with self._kv_for(len(prompt.tokens) + request.sampling.max_tokens) as kv:
            if request.selector is None:
                logits, prefill = extend(model, kv, prompt.tokens, 0), Prefill(recomputed=prompt.context)
                clock.lap("prefill")
            else:
                logits, prefill = self._fuse(request, request.selector, kv, clock)
            steps = decode(model, kv, prompt.tokens, logits, request.sampling)
            try:
                yield replace(next(steps), prefill=prefill)
                yield from steps
            finally:
                self.chunks.cache.flush()

    def precompute(self, chunks: Sequence[Chunk], recipe: Recipe) -> int:
        return self.chunks.precompute(chunks, recipe)

    def forget(self, owners: Sequence[str]) -> int:
        return self.chunks.cache.forget(owners)

    def close(self) -> None:
        self.chunks.reader.shutdown()
        self.chunks.cache.flush()

    @contextmanager
    def _kv_for(self, tokens: int) -> Iterator[KV]:
        """Stacked KV with room for `tokens`. The last request's is reused, since new pages are slow."""
        with self._lock:
            kv, self._spare = self._spare, None
        if kv is None or kv.keys.shape[1] < tokens:
            del kv
            kv = self.model.geometry.empty(tokens + _SPARE_TOKENS, self.model.device)
        try:
            yield kv
        finally:
            self._spare = kv

    def _fuse(self, request: Request, selector: Selector, kv: KV, clock: Stopwatch) -> tuple[Tensor, Prefill]:
        model, prompt = self.model, request.prompt
        tokens = torch.tensor(prompt.tokens)
        slots = torch.arange(len(tokens), device=model.device)
        prefix, rest = len(prompt.prefix), range(len(prompt.prefix), len(tokens))
        cached_prefix = self._fill_prefix(request, kv, Fill(tokens, slots, range(prefix)))
        clock.lap("prefix")
        lease = Lease(self.chunks, prompt, request.recipe)
        clock.lap("lookup")
        while True:
            if lease.missing:
                lease.encode_missing()
                clock.lap("encode")
            source = lease.source()
            try:
                context = Context(
                    model, kv.layer, slots[:prefix], tokens, prompt.question_start, source, clock
                )
                selected = select(selector, context, request.ratio)
                clock.lap("select")
                plan = make_plan(len(tokens), source.positions, selected)
                logits = model.next_logits(
                    recompute(model, kv.layer, [Fill(tokens, slots, rest, plan, source)])
                )
                clock.lap("recompute")
            except DamagedEntry as damage:
                lease.drop_damaged(damage)
                clock.lap("repair")
                continue
            return logits, Prefill(
                recomputed=selected.tolist(),
                fused=True,
                cached_prefix=cached_prefix,
                hits=lease.hits,
                misses=lease.misses,
            )

    def _fill_prefix(self, request: Request, kv: KV, fill: Fill) -> int:
        """Put the prefix's exact KV in `kv`. Returns how many tokens came from memory."""
        key, length = (request.recipe.namespace, request.prompt.prefix), len(fill.window)
        with self._lock:
            kept = self._prefixes.get(key)
        if kept is not None:
            kv.write(fill.slots[:length], kept)
            return length
        recompute(self.model, kv.layer, [fill], kv_only=True)
        if length <= _PREFIX_TOKENS_KEPT:
            with self._lock:
                self._prefixes[key] = kv.rows(fill.slots[:length])
        return 0
