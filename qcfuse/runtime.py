"""`Runtime` holds an open store and a loaded engine, and serves the Python API, command and service.

A request starts at `Runtime.generate`, which builds a `Request` from the `Query` and gives it to the engine.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

import torch

from qcfuse.cache.entry import EntrySpec
from qcfuse.cache.kv_cache import first_within_budget
from qcfuse.config import DEFAULT_METHOD, DEFAULT_TENANT, Settings
from qcfuse.engines.base import Engine
from qcfuse.engines.choice import EngineChoice
from qcfuse.errors import RequestError
from qcfuse.finding.finder import Finder
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.methods import Reuse
from qcfuse.fusion.probe import anchor_count
from qcfuse.fusion.registry import check_depth, resolve_method
from qcfuse.generation import Generation
from qcfuse.maintenance import scrub
from qcfuse.model_profile import ModelProfile, load_profile, share_calibration, warn_if_uncalibrated
from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype, choose_kv_dtype
from qcfuse.outputs import TokenOutput, TokenStream
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.detokenizer import Detokenizer
from qcfuse.prompt.messages import count_characters, question_of, render_passage
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.prompt.tool_calls import ToolCallParser
from qcfuse.prompt.user_template import render_user_turn
from qcfuse.query import Query
from qcfuse.rag.catalogue import Catalogue
from qcfuse.rag.corpus import Corpus
from qcfuse.request import EncodeParams, Ratio, Request, SamplingParams, plan_fusion
from qcfuse.store.folder import StoreFolder
from qcfuse.store.janitor import Janitor
from qcfuse.store.removal import PassageRemover
from qcfuse.types import IndexReport, Passage, Source
from qcfuse.utils.terminal import track
from qcfuse.utils.trace import Trace

log = logging.getLogger(__name__)
T = TypeVar("T")

_ENCODE_BATCH_SIZE, _INDEX_BATCH_SIZE = 16, 256


def _batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@dataclass(eq=False)
class Runtime:
    """Joins retrieval to fusion: `corpus` holds the documents, and the other fields serve the KV cache."""

    folder: StoreFolder
    spec: ModelSpec
    prompts: PromptBuilder
    profile: ModelProfile
    device: torch.device
    dtype: torch.dtype
    choice: EngineChoice
    engine: Engine
    remover: PassageRemover
    finder: Finder
    corpus: Corpus
    _epochs: dict[str, str] = field(default_factory=dict)
    """For each tenant, the cache epoch that this process's in-memory state belongs to."""

    def generate(self, query: Query, trace: Trace | None = None) -> Generation:
        """Start an answer. It runs up to the first token, so that a slow reader does not add to the TTFT."""
        trace = trace or Trace()
        log_end = self.remover.index.removed(None).end  # Where the log of removals stands now.
        request, sources = self.request(query, trace)
        prompt, steps = request.prompt, self._run_engine(request, trace)
        detokenizer = self._detokenizer(query, prompt)
        first = next(steps)
        trace.end_phase("first_token")
        assert isinstance(first, TokenOutput) and first.prefill
        generation = Generation(
            request,
            sources,
            first.prefill,
            dict(trace.phases_ms),
            first,
            steps,
            detokenizer,
            query.max_tokens,
        )
        # If a passage was removed during the prefill, this request may have stored its KV again.
        if prompt.spans and self.remover.epoch(query.tenant) != request.epoch:
            passage_ids = {chunk.passage_id for chunk in prompt.chunks}
            self.remover.remove(passage_ids.intersection(self.remover.index.removed(log_end).passage_ids))
        return generation

    def _run_engine(self, request: Request, trace: Trace) -> TokenStream:
        """Yield the engine's outputs. Learning starts after the first token, so that it cannot delay it."""
        with closing(self.engine.generate(request, trace)) as steps:
            try:
                yield next(steps)
            finally:
                self.finder.learn()
            yield from steps

    def _detokenizer(self, query: Query, prompt: Prompt) -> Detokenizer:
        reader, prompt_tail = None, prompt.tokens[prompt.extent.stop :]
        if query.form and query.form.tools and self.prompts.call_format:
            reader = ToolCallParser(self.prompts.call_format, query.form.tools, several=query.form.several)
        return Detokenizer(self.prompts.tokenizer, prompt_tail, query.stop, query.continues, reader)

    def request(self, query: Query, trace: Trace) -> tuple[Request, list[Source]]:
        """Turn a query into the engine's `Request`. Also returns the passages, given or retrieved."""
        selector, epoch = resolve_method(query.method), self._current_epoch(query.tenant)
        check_depth(selector, self.spec.layers)
        sources = self._sources(query, trace)
        prompt = self._prompt_with_passages(query, sources) if sources else self._plain_prompt(query)
        room = self.engine.window.room_for_answer(
            len(prompt.tokens) + len(query.scored), "The prompt", "Use fewer or shorter passages or messages."
        )
        encode_params = self.encode_params(selector or Reuse(), query.tenant, query.salt)
        if query.context == "find" and selector:
            trace.end_phase("prompt")
            encode_later = partial(self.engine.encode_later, encode_params=encode_params)
            prompt = self.finder.find(
                prompt, query.tenant, query.salt, encode_later, wait=query.on_miss == "inline"
            )
            trace.end_phase("find")
        sampling = SamplingParams(
            max_tokens=min(query.max_tokens or room, room),
            end_tokens=self.prompts.end_tokens,
            temperature=query.temperature,
            top_logprobs=query.top_logprobs,
            repetition_penalty=self.spec.generation.repetition_penalty or 1.0,
            grammar=self.prompts.grammar(query.form, prompt.tokens) if query.form else None,
        )
        request = Request(
            prompt=prompt,
            encode_params=encode_params,
            sampling=replace(sampling, **query.sampling),
            on_miss=query.on_miss,
            epoch=epoch,
            scored=query.scored,
            kv_budget=query.kv_budget,
        )
        request = plan_fusion(
            request,
            selector,
            self.profile,
            self.prompts.offset_decoder,
            query.ratio,
            query.audit_ceiling,
            is_hybrid=bool(self.engine.stored_kv_spec.summary_bytes),
        )
        trace.end_phase("prompt")
        return request, sources

    def _sources(self, query: Query, trace: Trace) -> list[Source]:
        texts = [
            query.query,
            query.raw,
            query.chat_template_kwargs,
            *map(render_passage, query.passages or ()),
        ]
        self.engine.window.check_characters(count_characters([query.messages, *texts]), "The request")
        if query.passages is not None or query.context != "retrieve":
            return query.passages or []
        self.corpus.catalogue.require_documents(query.tenant)
        sources = self.corpus.search(query)
        trace.end_phase("retrieve")
        return sources

    def _plain_prompt(self, query: Query) -> Prompt:
        """Tokenise the caller's messages or completion prompt, with no passages added."""
        if query.raw is None:
            return self.prompts.build(query.messages, (), query.chat_template_kwargs)
        return self.prompts.build_raw(query.raw)

    def _prompt_with_passages(self, query: Query, sources: Sequence[Source]) -> Prompt:
        """Put the passages into the messages, in the default wording or in the caller's template."""
        chunks, window = self.chunks(sources, query.tenant, query.salt), self.engine.window
        if query.template is None:
            return self.prompts.build(query.messages, chunks, query.chat_template_kwargs)
        # A template may show only part of a passage, but the whole passage is encoded and so must fit.
        window.room_for_answer(
            sum(len(chunk.tokens) for chunk in chunks), "The passages' text", "Use less of it."
        )
        turn = render_user_turn(query.template, question_of(query.messages), sources)
        window.check_characters(len(turn), "The template's output")
        return self.prompts.build_from_template(
            query.messages, turn, sources, chunks, query.chat_template_kwargs
        )

    def chunks(self, passages: Sequence[Passage], tenant: str, salt: str) -> list[Chunk]:
        """Tokenise passages, and attach the template primer of each one that has one."""
        return self.finder.with_template_primer(self.prompts.chunks(passages, tenant), tenant, salt)

    def encode_params(self, selector: Selector, tenant: str, salt: str) -> EncodeParams:
        return EncodeParams.of(selector, self.prompts, tenant, salt)

    def long_context_ratio(
        self, method: str, ratio: float | None, audit_ceiling: float | None = None
    ) -> float:
        """The recompute ratio that a long context would be served with."""
        correction = self.profile.correction_for(selector := resolve_method(method))
        corrected = bool(correction and self.engine.can_correct(correction.name, self.prompts.primer(None)))
        return Ratio.of(self.profile, selector, ratio, audit_ceiling).effective(math.inf, corrected=corrected)

    def search(self, query: Query) -> list[Source]:
        self.engine.window.check_characters(count_characters(query.messages), "The query")
        return self.corpus.search(query)

    # Adding and removing.

    def add(
        self, roots: Sequence[Path], tenant: str, *, precompute: bool = True, progress: bool = False
    ) -> IndexReport:
        report, numbers = self.corpus.add(roots, tenant, progress)
        self.drop_removed_text()
        try:
            if precompute:
                load = partial(self.corpus.catalogue.source, tenant)
                report.encoded = self.precompute(numbers, load, DEFAULT_METHOD, tenant, progress=progress)
        finally:
            self.finder.add_documents(tenant)
        return report

    def precompute(
        self,
        items: Sequence[T],
        load: Callable[[T], Passage | None],
        method: str | Selector,
        tenant: str,
        salt: str = "",
        progress: bool = False,
        numbered_from: int = 1,
    ) -> int:
        """Encode the passages that lack KV, and count them. Loading a few at a time bounds the memory."""
        selector = resolve_method(method)
        if selector is None:
            raise RequestError("Method 'full' uses no cached KV. Precompute for another method.")
        encode_params = self.encode_params(selector, tenant, salt)
        sizes = [
            self._file_bytes(load(item), encode_params, n) for n, item in enumerate(items, numbered_from)
        ]
        # If not all fit on the disk, skip the earliest, which the later ones would only evict.
        first = first_within_budget(sizes, self.folder.settings.disk_budget, progress)
        items, encoded, primer_hashes = items[first:], 0, list[int]()
        passage_ids, stale = set[str](), list[Chunk]()
        # Register every passage first, since a passage's template primer depends on which others exist.
        for batch in _batched(items, _INDEX_BATCH_SIZE):
            with self._load_batch(batch, load, tenant) as passages:
                chunks = self.prompts.chunks(passages, tenant)
                stale += (
                    old for old in self.finder.add(chunks, tenant, salt) if old.passage_id not in passage_ids
                )
                passage_ids.update(chunk.passage_id for chunk in chunks)
        for item in items:
            chunks = self.chunks(list(filter(None, [load(item)])), tenant, salt)
            primer_hashes.append(hash(chunks[0].template_primer) if chunks else 0)
        # Sort by template primer: the passages of a batch that have the same one encode it only once.
        order = [item for _, item in sorted(zip(primer_hashes, items, strict=True), key=itemgetter(0))]
        for batch in track(_batched(order, _ENCODE_BATCH_SIZE), "Computing KV", enabled=progress):
            with self._load_batch(batch, load, tenant) as passages:
                encoded += self.engine.precompute(self.chunks(passages, tenant, salt), encode_params)
        # Passages that were cached earlier, and have now gained a template primer, are encoded again.
        for old_chunks in _batched(stale if encode_params.with_template_primer else [], _ENCODE_BATCH_SIZE):
            self.engine.precompute(old_chunks, encode_params)
            # Another process may have removed some of them meanwhile, so drop those again.
            self.remover.remove(self.remover.index.absent([chunk.passage_id for chunk in old_chunks]))
        return encoded

    @contextmanager
    def _load_batch(
        self, items: Sequence[T], load: Callable[[T], Passage | None], tenant: str
    ) -> Iterator[list[Passage]]:
        """Load passages to be stored, and afterwards remove any that another process removed meanwhile."""
        loaded = [(item, passage) for item in items if (passage := load(item))]
        yield [passage for _, passage in loaded]
        if removed := [passage for item, passage in loaded if not load(item)]:
            self.forget(removed, tenant)

    def _file_bytes(self, passage: Passage | None, encode_params: EncodeParams, number: int) -> int:
        """The most bytes that a passage's KV file can take. Raises if the passage exceeds the window."""
        if passage is None:
            return 0
        self.engine.window.check_characters(len(render_passage(passage)), f"Passage {number}")
        tokens = len(self.prompts.chunk(passage, "").tokens)
        self.engine.window.room_for_answer(tokens, f"Passage {number}", "Split it.")
        anchors = anchor_count(tokens, encode_params.anchor_share)
        return EntrySpec("", self.engine.stored_kv_spec, tokens, anchors).max_file_bytes

    def forget(self, passages: Sequence[Passage], tenant: str) -> int:
        """Remove passages from the cache, and return the number of KV entries removed."""
        try:
            return self.finder.forget(passages, tenant)
        finally:
            self.drop_removed_text()

    def drop_removed_text(self) -> None:
        """Drop whatever this process and its engine still hold of text that any process has removed."""
        epochs = {tenant: self.remover.epoch(tenant) for tenant in list(self._epochs)}
        self.remover.follow()
        self.engine.catch_up(self.remover.index.removed, {*epochs.values()})
        self.finder.sweep()
        self._epochs.update(epochs)

    def sweep(self) -> None:
        """Remove expired text, finish any interrupted removal, and then `drop_removed_text`."""
        try:
            self.remover.expire()
            self.corpus.remove(DEFAULT_TENANT, [])  # Even an empty removal finishes any interrupted one.
        finally:
            self.drop_removed_text()

    def _current_epoch(self, tenant: str) -> str:
        """The tenant's cache epoch. If it has changed, this process first drops the removed text."""
        self.remover.catch_up()  # Fetch the other replicas' removals.
        if self._epochs.setdefault(tenant, epoch := self.remover.epoch(tenant)) != epoch:
            self.drop_removed_text()
        return epoch

    # Opening and closing.

    @classmethod
    def open(
        cls,
        folder: StoreFolder,
        settings: Settings,
        choice: EngineChoice | None = None,
        device: str = "auto",
        embedder: str | None = None,
        *,
        tiers: bool = True,
    ) -> "Runtime":
        """Load the model and open the store. `tiers=False` turns off the memory tiers for this run only."""
        choice, torch_device, spec = (
            choice or EngineChoice(),
            choose_device(device),
            ModelSpec.find(settings.model),
        )
        choose_kv_dtype(settings.kv_dtype, dtype := choose_dtype(settings.dtype, torch_device, spec))
        if settings.shared_store:
            share_calibration(settings.shared_store, folder, spec)
        prompts, profile = PromptBuilder(spec), load_profile(folder, spec)
        settings = settings.overridden(model=spec.name)
        engine = choice.open(spec, folder, settings, torch_device, dtype, prompts.tokenizer, tiers)
        try:
            folder.save(settings)  # Save the settings only once they have worked.
            log.info(engine.memory)
            if torch_device.type == "cuda":
                engine.warm_up()
            remover, catalogue = PassageRemover(folder, engine.forget), Catalogue(folder.catalogue)
            # An engine in another process expects to have the GPU to itself, so embed on the CPU then.
            corpus = Corpus(
                catalogue, remover.release, embedder, str(torch_device) if choice.in_process else "cpu"
            )
            if any(tenant.chunks for tenant in catalogue.tenants()):
                corpus.embedder()  # Load it now, so that it does not add to the first request's TTFT.
            finder = Finder(folder, prompts, remover, catalogue)
            runtime = cls(
                folder, spec, prompts, profile, torch_device, dtype, choice, engine, remover, finder, corpus
            )
            Janitor.attempt(runtime.sweep)
            runtime._janitor.start()
        except BaseException:
            engine.close()
            raise
        return runtime

    @cached_property
    def _janitor(self) -> Janitor:
        return Janitor(self.folder.settings.learned_ttl, self.sweep, partial(scrub, self.folder))

    def warn_at_start(self) -> None:
        """Warn at start-up if the model is not calibrated, or if its correction cannot be used."""
        warn_if_uncalibrated(self.folder, self.spec, self.profile)
        self.long_context_ratio(DEFAULT_METHOD, None)  # Called for the engine's warning about the correction.

    def close(self) -> None:
        self._janitor.close()
        self.finder.close()
        self.remover.close()
        self.engine.close()
