"""The second half of an estimate: the service's own prefix cache and rules, with tokens in place of KV."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from qcfuse.config import DEFAULT_TENANT
from qcfuse.correction.profile import load_profile
from qcfuse.engines.backlog import name_of, sightings
from qcfuse.engines.embedded.chains import LEAST_HIT, Chains
from qcfuse.engines.pipeline import MOST_DISTRUSTED
from qcfuse.fusion.anchors import anchor_count
from qcfuse.fusion.recurrence import summarised
from qcfuse.fusion.seam import Geometry
from qcfuse.fusion.selector import Selector
from qcfuse.kv.admission import Admission
from qcfuse.kv.demand import Demand
from qcfuse.kv.entry import EntrySpec
from qcfuse.kv.eviction import make_policy
from qcfuse.kv.planning.costs import Work
from qcfuse.methods.baselines import Reuse
from qcfuse.methods.registry import resolve_method
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.tokens import Chunk, Prompt, Span
from qcfuse.request import Recipe, Request, decide
from qcfuse.store.folder import StoreFolder
from qcfuse_eval.estimating.finding import Asked, Encoded, Expired
from qcfuse_eval.estimating.forecast import Served

_BUDGET_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8)


def _entry(chunk: Chunk, recipe: Recipe) -> tuple[str, str, bool]:
    return *name_of(chunk, recipe), bool(recipe.company_of(chunk))


class Disk:
    """KV files by their owners and namespaces. As on the real disk, the least recently used goes."""

    def __init__(self, budget: int, stored: Geometry, demand: Demand | None = None) -> None:
        """With a `demand` it is that of a server that is never idle, which encodes only what will pay."""
        self._demand = demand
        self.budget, self.bytes, self.most_bytes, self._stored = budget, 0, 0, stored
        self.counts: Counter[str] = Counter()
        self._sizes: OrderedDict[tuple[str, str, bool], int] = OrderedDict()
        self._admission = Admission()

    def use(self, chunk: Chunk, recipe: Recipe) -> bool:
        if is_there := (name := _entry(chunk, recipe)) in self._sizes:
            self._sizes.move_to_end(name)
        return is_there

    def after_misses(self, chunks: Sequence[Chunk], recipe: Recipe) -> None:
        missed = [chunk for chunk in dict.fromkeys(chunks) if not self.use(chunk, recipe)]
        self.encode_later([chunk for chunk in missed if self._admits(chunk, recipe)], recipe)

    def encode_later(self, chunks: Sequence[Chunk], recipe: Recipe) -> None:
        if demand := self._demand:
            chunks = [own for own in chunks if demand.sightings(name_of(own, recipe)) >= demand.paying_from]
        self.encode(chunks, recipe)

    def _admits(self, chunk: Chunk, recipe: Recipe) -> bool:
        fits = self._size(chunk, recipe) <= self.budget - self.bytes
        return self._admission.admits(name_of(chunk, recipe), fits=fits)

    def _size(self, chunk: Chunk, recipe: Recipe) -> int:
        anchors = anchor_count(len(chunk.tokens), recipe.anchor_share)
        return EntrySpec("", self._stored, len(chunk.tokens), anchors).max_file_bytes

    def encode(self, chunks: Sequence[Chunk], recipe: Recipe, counted_as: str = "encoded_tokens") -> None:
        for chunk in (chunk for chunk in chunks if not self.use(chunk, recipe)):
            self.counts[counted_as] += len(chunk.tokens)
            if (size := self._size(chunk, recipe)) <= self.budget:
                self._sizes[_entry(chunk, recipe)] = size
                self.bytes += size
            while self.bytes > self.budget:
                self.bytes -= self._sizes.popitem(last=False)[1]
        self.most_bytes = max(self.most_bytes, self.bytes)

    def forget(self, owners: Collection[str]) -> None:
        self.bytes -= sum(self._sizes.pop(name) for name in [n for n in self._sizes if n[0] in owners])


class Replay:
    """One replica with a prefix cache alone, and one that also fuses. The second has several disks."""

    def __init__(
        self, folder: StoreFolder, spec: ModelSpec, geometry: Geometry, kv_dtype: torch.dtype
    ) -> None:
        settings, stored = folder.settings, geometry.stored_as(kv_dtype)
        self._prompts, self._profile, self._geometry = (
            PromptBuilder(spec),
            load_profile(folder, spec),
            geometry,
        )
        self.disks = [Disk(round(share * settings.disk_budget), stored) for share in _BUDGET_SHARES]
        self._demand = Demand()
        self.busy_disks = [Disk(disk.budget, stored, self._demand) for disk in self.disks]
        self.disk = self.disks[_BUDGET_SHARES.index(1)]
        self._alone, self._beside = (
            Chains(settings.prefix_budget, make_policy(settings.eviction)) for _ in range(2)
        )
        self.counts: Counter[str] = Counter()
        self.served: list[Served] = []

    def encode(self, event: Encoded) -> None:
        recipe = self._recipe(resolve_method(event.method), event.salt)
        if not event.beforehand:
            self._demand.see(sightings(event.chunks, recipe, ()))
        for disk in (*self.disks, *self.busy_disks):
            if event.beforehand:
                disk.encode(event.chunks, recipe, "indexed_tokens")
            else:
                disk.encode_later(event.chunks, recipe)

    def expire(self, event: Expired) -> None:
        for disk in (*self.disks, *self.busy_disks):
            disk.forget(event.owners)

    def serve(self, event: Asked) -> None:
        prompt, selector = event.prompt, resolve_method(event.method)
        plain = Prompt(prompt.tokens, roles=prompt.roles) if prompt.found else prompt
        request = Request(prompt=plain, recipe=self._recipe(selector, event.salt))
        self.counts["requests"] += 1
        self.counts["prompt_tokens"] += len(prompt.tokens)
        cached = self._alone.start_of(request).length
        alone = Work(cached * (cached >= LEAST_HIT), len(prompt.tokens), 0, 0, 1.0, 0)
        self.counts["prefix_tokens"] += alone.end - alone.start
        self._alone.admit(request.prefix_namespace, plain, (), self._geometry.token_bytes, event.seconds)
        request = replace(request, prompt=prompt)
        request = decide(
            request,
            selector,
            self._profile,
            self._prompts.speller,
            event.ratio,
            is_hybrid=bool(self._geometry.summary_bytes),
        )
        self.served.append(Served(alone, self._fuse(request, event.seconds)))

    def _recipe(self, selector: Selector | None, salt: str) -> Recipe:
        return Recipe.of(selector or Reuse(), self._prompts, DEFAULT_TENANT, salt)

    def _fuse(self, request: Request, now: float) -> Work:
        _, cached, exact, needs_prefill = self._beside.start_of(request)
        rest, counts = request.prompt.beyond(cached), self.counts
        spans = rest.spans if request.selector else ()
        doubted = {*request.distrusted}.intersection(rest.context) if request.distrusted else set[int]()
        is_safe = not needs_prefill and len(doubted) <= MOST_DISTRUSTED * sum(span.length for span in spans)
        corrected = bool(request.correction)
        ratio = request.ratio.served(sum(span.length for span in spans), corrected=corrected)
        usable = [self._usable(span) for span in spans]
        trusted = [len(own) - len(doubted.intersection(own) if doubted else ()) for own in usable]
        depth = (probed := self._profile.probe_depth(self._geometry.layers)) / self._geometry.layers
        is_looked_up = bool(spans) and not needs_prefill
        if is_looked_up:
            self._demand.see(sightings((), request.recipe, spans))
        for disk in (*self.disks, *self.busy_disks):
            hits = [at for at, span in enumerate(spans) if disk.use(span.chunk, request.recipe)]
            reused = round((1 - ratio) * sum(map(trusted.__getitem__, hits))) * is_safe
            start = cached if (hits and is_safe) or cached >= LEAST_HIT else 0
            disk.counts["computed_tokens"] += len(rest.tokens) - start - reused
            if hits and is_safe:
                disk.counts["probe_tokens"] += round(len(rest.question) * depth * bool(ratio))
            if disk is self.disk:
                is_fused = bool(hits) and is_safe
                loaded = sum(map(trusted.__getitem__, hits)) * is_safe
                work = Work(start, len(rest.tokens), len(rest.question), loaded, ratio, probed)
                counts["cached_prefix_tokens"] += start
                counts["reused_tokens"] += reused
                counts["look_alike_tokens"] += sum(map(len, usable)) - sum(trusted) * is_safe
                counts["missed_tokens"] += (sum(trusted) - sum(map(trusted.__getitem__, hits))) * is_safe
                counts["unknown_tokens"] += len(rest.tokens) - start - sum(map(len, usable))
            if is_looked_up and len(hits) < len(spans):
                disk.after_misses([span.chunk for span in spans], request.recipe)
        counts["fused_requests"] += is_fused
        exact_end = exact if cached > exact else rest.extent.start if is_fused else None
        self._beside.admit(
            request.prefix_namespace,
            request.prompt,
            (),
            self._geometry.token_bytes,
            now,
            exact=exact_end,
            lineage=request.lineage,
        )
        return work

    def _usable(self, span: Span) -> range:
        """Its positions that could have their KV from the store."""
        rows = range(span.first, span.first + span.length)
        rows = summarised(rows, len(span.chunk.tokens)) if self._geometry.summary_bytes else rows
        return range(span.start + rows.start - span.first, span.start + rows.stop - span.first)
