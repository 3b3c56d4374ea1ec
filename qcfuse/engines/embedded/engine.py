"""A request from start to end: look up, probe and select, recompute, decode."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qcfuse.engines.backlog import Backlog
from qcfuse.engines.base import Chunk, Prefill, Recipe, Request, Steps
from qcfuse.engines.chunks import ChunkStore, Lease
from qcfuse.engines.embedded.decode import decode, extend, last_row, score
from qcfuse.engines.embedded.h2o import HeavyHitters
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.engines.embedded.prefixes import PrefixCache, restore
from qcfuse.engines.timed import TimedModel
from qcfuse.fusion.context import Scene
from qcfuse.fusion.recompute import Fill, recompute
from qcfuse.fusion.seam import KV, KVSource
from qcfuse.fusion.select import Selector, make_plan, select
from qcfuse.store.kv.cache import KVCache
from qcfuse.store.kv.entry import DamagedEntry
from qcfuse.trace import Trace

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
        prefixes: PrefixCache,
    ) -> None:
        self.model = model
        self.chunks = ChunkStore(model, cache, fingerprint, kv_dtype)
        self.stored_geometry = self.chunks.geometry
        self.prefixes = prefixes
        self._spare: KV | None = None
        running: set[object] = set()  # Not reached through `self`, a cycle that would keep the model alive.
        self._running = running
        self._lock = threading.Lock()
        self._backlog = Backlog(self.chunks.precompute, busy=lambda: bool(running))

    def generate(self, request: Request, trace: Trace) -> Steps:
        self._running.add(ticket := object())
        try:
            answer = self._answer_within_budget if request.kv_budget else self._answer
            logprobs = yield from answer(request, trace)
        finally:
            self._running.remove(ticket)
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

    def _answer(self, request: Request, trace: Trace) -> Steps:
        model, prompt, scored = self.model, request.prompt, request.scored
        kv = self._allocate(len(prompt.tokens) + max(request.sampling.max_tokens, len(scored)))
        try:
            hidden, prefill = self._prefill(request, kv, trace)
            steps = decode(
                model,
                lambda token, at: extend(model, kv, [token], at),
                prompt.tokens,
                hidden,
                request.sampling,
            )
            answer: list[int] = []
            try:
                for step in steps:
                    answer.append(step.token)
                    yield replace(step, prefill=prefill) if len(answer) == 1 else step
            finally:
                self.prefixes.publish(request.recipe.namespace, prompt, answer[:-1], kv, hidden)
            return score(model, kv, prompt.tokens, model.next_logits(hidden), scored) if scored else None
        finally:
            self._spare = kv

    def _answer_within_budget(self, request: Request, trace: Trace) -> Steps:
        """The prompt's whole KV is freed after the first token."""
        assert request.kv_budget
        prompt, sampling = request.prompt, request.sampling
        kv = self._allocate(len(prompt.tokens))
        hidden, prefill = self._prefill(request, kv, trace)
        steps = decode(self.model, lambda token, at: kept.advance(token, at), prompt.tokens, hidden, sampling)
        yield replace(first := next(steps), prefill=prefill)
        self.prefixes.publish(request.recipe.namespace, prompt, (), kv, hidden)
        if not first.ends and sampling.max_tokens > 1:
            budget = min(request.kv_budget, len(prompt.tokens) + sampling.max_tokens)
            kept = HeavyHitters(self.model, kv, prompt.tokens, budget)
            del kv
            yield from steps
        return None

    def _allocate(self, tokens: int) -> KV:
        """Stacked KV with room for `tokens`. The last request's is reused, since new pages are slow."""
        with self._lock:
            kv, self._spare = self._spare, None
        if kv is not None and kv.keys.shape[1] >= tokens:
            return kv
        del kv
        return self.model.geometry.pool(tokens + _SPARE_TOKENS, self.model.device)

    def _prefill(self, request: Request, kv: KV, trace: Trace) -> tuple[Tensor, Prefill]:
        """Fill `kv` with the prompt, and return its last hidden state."""
        if request.selector is None:
            return self._prefill_all(request, kv, trace)
        lease = Lease(self.chunks, request.prompt, request.recipe)
        trace.lap("lookup")
        while True:
            if lease.missing and request.on_miss == "inline":
                lease.encode_missing()
                trace.lap("encode")
            self._backlog.add(lease.missing, request.recipe)
            reason = lease.why_fusion_loses(request.ratio) if request.on_miss == "background" else None
            try:
                if reason:
                    hidden, prefill = self._prefill_all(request, kv, trace)
                else:
                    hidden, prefill = self._fuse(request, request.selector, lease.source(trace), kv, trace)
            except DamagedEntry as damage:
                lease.drop_damaged(damage)
                trace.lap("repair")
            else:
                return hidden, replace(prefill, found=lease.found, fallback_reason=reason)

    def _prefill_all(self, request: Request, kv: KV, trace: Trace) -> tuple[Tensor, Prefill]:
        prompt = request.prompt
        # The last token must run, for its logits.
        blocks = self.prefixes.find(
            request.recipe.namespace, prompt.prefix if prompt.chunks else prompt.tokens[:-1]
        )
        cached = (
            restore(blocks, kv) if sum(block.keys.shape[1] for block in blocks) >= _LEAST_PREFIX_HIT else 0
        )
        hidden = extend(self.model, kv, prompt.tokens[cached:], cached)
        trace.lap("prefill")
        return hidden, Prefill(recomputed=prompt.context, cached_prefix=cached)

    def _fuse(
        self, request: Request, selector: Selector, source: KVSource, kv: KV, trace: Trace
    ) -> tuple[Tensor, Prefill]:
        model, prompt = TimedModel(self.model, trace), request.prompt
        tokens = torch.tensor(prompt.tokens)
        slots = torch.arange(len(tokens), device=model.device)
        prefix = len(prompt.prefix)
        cached_prefix = restore(self.prefixes.find(request.recipe.namespace, prompt.prefix), kv)
        if cached_prefix < prefix:
            recompute(self.model, kv.layer, [Fill(tokens, slots, range(cached_prefix, prefix))], kv_only=True)
        trace.lap("prefix")

        scene = Scene(model, kv.layer, slots[:prefix], tokens, prompt.question_start, source)
        selected, source, rows = select(selector, scene, request.ratio, trace)
        plan = make_plan(len(tokens), source.positions, selected)
        trace.lap("select")

        fill = Fill(tokens, slots, range(prefix, len(tokens)), plan, source, wanted_from=len(tokens))
        hidden = last_row(recompute(model, kv.layer, [fill]))
        trace.lap("recompute")
        recomputed = [position for position in plan.tolist() if position in prompt.context]
        return hidden, Prefill(
            recomputed=recomputed, fused=True, selection_rows=rows, cached_prefix=cached_prefix
        )
