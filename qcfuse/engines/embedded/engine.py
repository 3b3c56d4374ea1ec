"""A request from start to end: look up, probe and select, recompute, decode."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from qcfuse._clock import Stopwatch
from qcfuse.engines.backlog import Backlog
from qcfuse.engines.base import Chunk, Prefill, Recipe, Request, Steps
from qcfuse.engines.chunks import ChunkStore, Lease
from qcfuse.engines.embedded.decode import decode, extend, score
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.engines.embedded.prefixes import PrefixCache, restore
from qcfuse.engines.timed import TimedModel
from qcfuse.fusion.context import Scene
from qcfuse.fusion.recompute import Fill, recompute
from qcfuse.fusion.seam import KV, KVSource
from qcfuse.fusion.select import Selector, make_plan, select
from qcfuse.store.cache import KVCache
from qcfuse.store.entry import DamagedEntry

_LEAST_PREFIX_HIT = 64
"""An ordinary prefill passes over a shorter hit, which would cost it the plain causal kernel."""
_SPARE_TOKENS = 512


class EmbeddedEngine:
    """Safe to call from several threads: each request has its own KV."""

    def __init__(
        self,
        model: TransformersModel,
        cache: KVCache,
        fingerprint: str,
        kv_dtype: torch.dtype,
        prefix_budget: int,
    ) -> None:
        self.model = model
        self.chunks = ChunkStore(model, cache, fingerprint, kv_dtype)
        self.stored_geometry = self.chunks.geometry
        self.prefixes = PrefixCache(prefix_budget)
        self._spare: KV | None = None
        running: set[object] = set()  # Not reached through `self`, a cycle that would keep the model alive.
        self._running = running
        self._lock = threading.Lock()
        self._backlog = Backlog(self.chunks.precompute, busy=lambda: bool(running))

    def generate(self, request: Request, clock: Stopwatch) -> Steps:
        prompt, scored = request.prompt, request.scored
        with self._admit(len(prompt.tokens) + max(request.sampling.max_tokens, len(scored))) as kv:
            logits, prefill = self._prefill(request, kv, clock)
            steps = decode(self.model, kv, prompt.tokens, logits, request.sampling)
            answer: list[int] = []
            try:
                for step in steps:
                    answer.append(step.token)
                    yield replace(step, prefill=prefill) if len(answer) == 1 else step
            finally:
                # Passages change from turn to turn, and from them on the KV may not be exact.
                exact = prompt.prefix if prompt.chunks else (*prompt.tokens, *answer[:-1])
                self.prefixes.publish(request.recipe.namespace, exact, kv)
            logprobs = score(self.model, kv, prompt.tokens, logits, scored) if scored else None
        self.chunks.cache.flush()
        return logprobs

    def precompute(self, chunks: Sequence[Chunk], recipe: Recipe) -> int:
        return self.chunks.precompute(chunks, recipe)

    def forget(self, owners: Sequence[str]) -> int:
        self._backlog.cancel(owners)
        return self.chunks.cache.forget(owners)

    def check(self) -> None:
        """It lives and dies with its process."""

    def close(self) -> None:
        self._backlog.close()
        self.chunks.reader.shutdown()
        self.chunks.cache.flush()

    @contextmanager
    def _admit(self, tokens: int) -> Iterator[KV]:
        """Stacked KV with room for `tokens`. The last request's is reused, since new pages are slow."""
        with self._lock:
            kv, self._spare = self._spare, None
        if kv is None or kv.keys.shape[1] < tokens:
            del kv
            kv = self.model.geometry.empty(tokens + _SPARE_TOKENS, self.model.device)
        ticket = object()
        self._running.add(ticket)
        try:
            yield kv
        finally:
            self._spare = kv
            self._running.remove(ticket)

    def _prefill(self, request: Request, kv: KV, clock: Stopwatch) -> tuple[Tensor, Prefill]:
        if request.selector is None:
            return self._prefill_all(request, kv, clock)
        lease = Lease(self.chunks, request.prompt, request.recipe)
        clock.lap("lookup")
        while True:
            if lease.missing and request.on_miss == "inline":
                lease.encode_missing()
                clock.lap("encode")
            self._backlog.add(lease.missing, request.recipe)
            reason = lease.why_fusion_loses(request.ratio) if request.on_miss == "background" else None
            try:
                if reason:
                    logits, prefill = self._prefill_all(request, kv, clock)
                else:
                    logits, prefill = self._fuse(request, request.selector, lease.source(clock), kv, clock)
            except DamagedEntry as damage:
                lease.drop_damaged(damage)
                clock.lap("repair")
            else:
                return logits, replace(prefill, found=lease.found, fallback_reason=reason)

    def _prefill_all(self, request: Request, kv: KV, clock: Stopwatch) -> tuple[Tensor, Prefill]:
        prompt = request.prompt
        # The last token must run, for its logits.
        blocks = self.prefixes.find(
            request.recipe.namespace, prompt.prefix if prompt.chunks else prompt.tokens[:-1]
        )
        cached = restore(blocks, kv)
        cached = cached if cached >= _LEAST_PREFIX_HIT else 0
        logits = extend(self.model, kv, prompt.tokens[cached:], cached)
        clock.lap("prefill")
        return logits, Prefill(recomputed=prompt.context, cached_prefix=cached)

    def _fuse(
        self, request: Request, selector: Selector, source: KVSource, kv: KV, clock: Stopwatch
    ) -> tuple[Tensor, Prefill]:
        model, prompt = TimedModel(self.model, clock), request.prompt
        tokens = torch.tensor(prompt.tokens)
        slots = torch.arange(len(tokens), device=model.device)
        prefix = len(prompt.prefix)
        cached_prefix = restore(self.prefixes.find(request.recipe.namespace, prompt.prefix), kv)
        if cached_prefix < prefix:
            recompute(self.model, kv.layer, [Fill(tokens, slots, range(cached_prefix, prefix))], kv_only=True)
        clock.lap("prefix")

        scene = Scene(model, kv.layer, slots[:prefix], tokens, prompt.question_start, source)
        selected, source, rows = select(selector, scene, request.ratio, clock)
        plan = make_plan(len(tokens), source.positions, selected)
        clock.lap("select")

        hidden = recompute(model, kv.layer, [Fill(tokens, slots, range(prefix, len(tokens)), plan, source)])
        logits = self.model.next_logits(hidden)
        clock.lap("recompute")
        recomputed = [position for position in plan.tolist() if position in prompt.context]
        return logits, Prefill(
            recomputed=recomputed, fused=True, selection_rows=rows, cached_prefix=cached_prefix
        )
