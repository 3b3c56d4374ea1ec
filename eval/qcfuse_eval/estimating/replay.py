"""The second half of an estimate: replaying events through the service's cache rules, counting tokens."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from qcfuse.cache.costs import PrefillSize
from qcfuse.cache.entry import EntrySpec
from qcfuse.cache.eviction import make_policy
from qcfuse.cache.kv_cache import AdmissionFilter
from qcfuse.config import DEFAULT_TENANT
from qcfuse.engines.background_encoder import ReuseEstimator, count_sightings, passage_key
from qcfuse.engines.embedded.prefix_cache import MIN_PREFIX_HIT, BlockIndex
from qcfuse.engines.pipeline import MAX_FORCED_SHARE
from qcfuse.fusion.hybrid import summarised_rows
from qcfuse.fusion.interface import KVSpec
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.methods import Reuse
from qcfuse.fusion.probe import anchor_count
from qcfuse.fusion.registry import resolve_method
from qcfuse.model_profile import load_profile
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.tokens import Chunk, Prompt, Span
from qcfuse.request import EncodeParams, Request, plan_fusion
from qcfuse.store.folder import StoreFolder
from qcfuse_eval.estimating.finding import EncodeEvent, ExpireEvent, RequestEvent
from qcfuse_eval.estimating.forecast import RequestWork

_BUDGET_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)


def _entry(chunk: Chunk, encode_params: EncodeParams) -> tuple[str, str, bool]:
    return *passage_key(chunk, encode_params), bool(encode_params.chunk_primer(chunk))


class SimulatedDisk:
    """A simulated disk tier, which keeps only the sizes of KV files. Like the real one, it evicts by LRU."""

    def __init__(self, budget: int, stored: KVSpec, demand: ReuseEstimator | None = None) -> None:
        """With `demand`, it belongs to a server that is never idle, which encodes only what will pay."""
        self._reuse = demand
        self.budget, self.bytes, self.peak_disk_bytes, self._stored = budget, 0, 0, stored
        self.counts: Counter[str] = Counter()
        self._sizes: OrderedDict[tuple[str, str, bool], int] = OrderedDict()
        self._admission = AdmissionFilter()

    def use(self, chunk: Chunk, encode_params: EncodeParams) -> bool:
        """Whether the chunk's KV is on the disk. A hit counts as a use."""
        if is_there := (name := _entry(chunk, encode_params)) in self._sizes:
            self._sizes.move_to_end(name)
        return is_there

    def after_misses(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> None:
        missed = [chunk for chunk in dict.fromkeys(chunks) if not self.use(chunk, encode_params)]
        self.encode_later([chunk for chunk in missed if self._admits(chunk, encode_params)], encode_params)

    def encode_later(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> None:
        if demand := self._reuse:
            chunks = [
                c for c in chunks if demand.sightings(passage_key(c, encode_params)) >= demand.min_sightings
            ]
        self.encode(chunks, encode_params)

    def _admits(self, chunk: Chunk, encode_params: EncodeParams) -> bool:
        fits = self._size(chunk, encode_params) <= self.budget - self.bytes
        return self._admission.admits(passage_key(chunk, encode_params), fits=fits)

    def _size(self, chunk: Chunk, encode_params: EncodeParams) -> int:
        anchors = anchor_count(len(chunk.tokens), encode_params.anchor_share)
        return EntrySpec("", self._stored, len(chunk.tokens), anchors).max_file_bytes

    def encode(
        self, chunks: Sequence[Chunk], encode_params: EncodeParams, counted_as: str = "encoded_tokens"
    ) -> None:
        for chunk in (chunk for chunk in chunks if not self.use(chunk, encode_params)):
            self.counts[counted_as] += len(chunk.tokens)
            if (size := self._size(chunk, encode_params)) <= self.budget:
                self._sizes[_entry(chunk, encode_params)] = size
                self.bytes += size
            while self.bytes > self.budget:
                self.bytes -= self._sizes.popitem(last=False)[1]
        self.peak_disk_bytes = max(self.peak_disk_bytes, self.bytes)

    def forget(self, passage_ids: Collection[str]) -> None:
        self.bytes -= sum(self._sizes.pop(name) for name in [n for n in self._sizes if n[0] in passage_ids])


class Replay:
    """Simulates two replicas: one with only a prefix cache, and one that also fuses, at many disk budgets."""

    def __init__(self, folder: StoreFolder, spec: ModelSpec, kv_spec: KVSpec, kv_dtype: torch.dtype) -> None:
        settings, stored = folder.settings, kv_spec.stored_as(kv_dtype)
        self._prompts, self._profile = PromptBuilder(spec), load_profile(folder, spec)
        self._kv_spec = kv_spec
        self.disks = [SimulatedDisk(round(share * settings.disk_budget), stored) for share in _BUDGET_SHARES]
        self._reuse = ReuseEstimator()
        self.busy_disks = [SimulatedDisk(disk.budget, stored, self._reuse) for disk in self.disks]
        self.disk = self.disks[_BUDGET_SHARES.index(1)]
        self._prefix_only, self._with_fusion = (
            BlockIndex(settings.prefix_budget, make_policy(settings.eviction)) for _ in range(2)
        )
        self.counts: Counter[str] = Counter()
        self.served: list[RequestWork] = []

    def encode(self, event: EncodeEvent) -> None:
        encode_params = self._encode_params(resolve_method(event.method), event.salt)
        if not event.beforehand:
            self._reuse.see(count_sightings(event.chunks, encode_params, ()))
        for disk in (*self.disks, *self.busy_disks):
            if event.beforehand:
                disk.encode(event.chunks, encode_params, "indexed_tokens")
            else:
                disk.encode_later(event.chunks, encode_params)

    def expire(self, event: ExpireEvent) -> None:
        for disk in (*self.disks, *self.busy_disks):
            disk.forget(event.passage_ids)

    def serve(self, event: RequestEvent) -> None:
        prompt, selector = event.prompt, resolve_method(event.method)
        plain = Prompt(prompt.tokens, roles=prompt.roles) if prompt.find_mode else prompt
        request = Request(prompt=plain, encode_params=self._encode_params(selector, event.salt))
        self.counts["requests"] += 1
        self.counts["prompt_tokens"] += len(prompt.tokens)
        cached = self._prefix_only.match_prefix(request).length
        alone = PrefillSize(cached * (cached >= MIN_PREFIX_HIT), len(prompt.tokens), 0, 0, 1.0, 0)
        self.counts["prefix_tokens"] += alone.end - alone.start
        self._prefix_only.admit(request.prefix_namespace, plain, (), self._kv_spec.token_bytes, event.seconds)
        request = replace(request, prompt=prompt)
        request = plan_fusion(
            request,
            selector,
            self._profile,
            self._prompts.offset_decoder,
            event.ratio,
            is_hybrid=bool(self._kv_spec.summary_bytes),
        )
        self.served.append(RequestWork(alone, self._fuse(request, event.seconds)))

    def _encode_params(self, selector: Selector | None, salt: str) -> EncodeParams:
        return EncodeParams.of(selector or Reuse(), self._prompts, DEFAULT_TENANT, salt)

    def _fuse(self, request: Request, now: float) -> PrefillSize:
        """Count a request's tokens on the fusing replica, for each disk. Returns the work on `self.disk`."""
        _, cached, exact, needs_full_prefill = self._with_fusion.match_prefix(request)
        rest, counts = request.prompt.after_prefix(cached), self.counts
        spans = rest.spans if request.selector else ()
        forced = (
            {*request.forced_positions}.intersection(rest.context) if request.forced_positions else set[int]()
        )
        is_safe = not needs_full_prefill and len(forced) <= MAX_FORCED_SHARE * sum(
            span.length for span in spans
        )
        corrected = bool(request.correction)
        ratio = request.ratio.effective(sum(span.length for span in spans), corrected=corrected)
        usable = [self._usable(span) for span in spans]
        reusable = [len(rows) - len(forced.intersection(rows) if forced else ()) for rows in usable]
        depth = (probed := self._profile.probe_depth(self._kv_spec.layers)) / self._kv_spec.layers
        is_looked_up = bool(spans) and not needs_full_prefill
        if is_looked_up:
            self._reuse.see(count_sightings((), request.encode_params, spans))
        for disk in (*self.disks, *self.busy_disks):
            hits = [index for index, span in enumerate(spans) if disk.use(span.chunk, request.encode_params)]
            reused = round((1 - ratio) * sum(map(reusable.__getitem__, hits))) * is_safe
            start = cached if (hits and is_safe) or cached >= MIN_PREFIX_HIT else 0
            disk.counts["computed_tokens"] += len(rest.tokens) - start - reused
            if hits and is_safe:
                disk.counts["probe_tokens"] += round(len(rest.question) * depth * bool(ratio))
            if disk is self.disk:
                is_fused = bool(hits) and is_safe
                loaded = sum(map(reusable.__getitem__, hits)) * is_safe
                work = PrefillSize(start, len(rest.tokens), len(rest.question), loaded, ratio, probed)
                counts["cached_prefix_tokens"] += start
                counts["reused_tokens"] += reused
                counts["look_alike_tokens"] += sum(map(len, usable)) - sum(reusable) * is_safe
                counts["missed_tokens"] += (sum(reusable) - sum(map(reusable.__getitem__, hits))) * is_safe
                counts["unknown_tokens"] += len(rest.tokens) - start - sum(map(len, usable))
            if is_looked_up and len(hits) < len(spans):
                disk.after_misses([span.chunk for span in spans], request.encode_params)
        counts["fused_requests"] += is_fused
        exact_end = exact if cached > exact else rest.extent.start if is_fused else None
        self._with_fusion.admit(
            request.prefix_namespace,
            request.prompt,
            (),
            self._kv_spec.token_bytes,
            now,
            exact=exact_end,
            fused_namespace=request.fused_namespace,
        )
        return work

    def _usable(self, span: Span) -> range:
        """The prompt positions in a span whose KV could come from the store."""
        rows = range(span.first, span.first + span.length)
        rows = summarised_rows(rows, len(span.chunk.tokens)) if self._kv_spec.summary_bytes else rows
        return range(span.start + rows.start - span.first, span.start + rows.stop - span.first)
