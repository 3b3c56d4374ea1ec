"""An open store and a loaded engine: what stands behind the Python API and the command."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich.filesize import decimal

from qcfuse.config import DEFAULT_TENANT, Settings
from qcfuse.corpus.corpus import Corpus
from qcfuse.engines.base import Engine, Recipe, Request, Sampling, precautions, tuning
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.engines.ratio import served_ratio
from qcfuse.engines.sglang.client import SGLangEngine
from qcfuse.engines.sglang.launch import Launched
from qcfuse.errors import RequestError
from qcfuse.finding.finder import Finder
from qcfuse.fusion.anchors import anchor_count
from qcfuse.fusion.selector import Selector
from qcfuse.generation import Generation
from qcfuse.methods.baselines import Reuse
from qcfuse.methods.registry import check_depth, resolve_method
from qcfuse.models.profile import load_profile, warn_if_uncalibrated
from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype, choose_kv_dtype
from qcfuse.progress import notice, track
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.detokenizer import Detokenizer
from qcfuse.prompt.messages import count_characters, question_of
from qcfuse.prompt.passages import render
from qcfuse.prompt.template import write_turn
from qcfuse.prompt.tokens import Prompt
from qcfuse.query import DEFAULT_METHOD, Query
from qcfuse.store.folder import StoreFolder
from qcfuse.store.forgetting import Forgetter
from qcfuse.store.janitor import Janitor
from qcfuse.store.kv.entry import EntrySpec
from qcfuse.trace import Trace
from qcfuse.types import IndexReport, Passage, Source

log = logging.getLogger(__name__)
T = TypeVar("T")

_CHUNKS_A_CALL = 8
_MOST_CHARACTERS_A_TOKEN = 64


class Runtime:
    def __init__(
        self,
        folder: StoreFolder,
        settings: Settings,
        engine: str = "transformers",
        device: str = "auto",
        embedder: str | None = None,
        sglang_url: str | None = None,
        sglang_args: Sequence[str] = (),
    ) -> None:
        if engine not in ("transformers", "sglang"):
            raise RequestError(f"There is no engine {engine!r}. Choose transformers or sglang.")
        if (sglang_url or sglang_args) and (engine != "sglang" or (sglang_url and sglang_args)):
            raise RequestError("Give SGLang's URL or its arguments, not both, and only with engine sglang.")
        where = choose_device(device)
        self.spec = ModelSpec.find(settings.model)
        dtype = choose_dtype(settings.dtype, where, self.spec)
        kv_dtype = choose_kv_dtype(settings.kv_dtype, dtype)
        self.prompts = PromptBuilder(self.spec)
        self.folder, self.device, self.dtype = folder, where, dtype
        self.profile = load_profile(folder, self.spec)
        settings = settings.overridden(model=self.spec.name)

        # Settings are remembered only once they have worked.
        self.engine: Engine
        if engine == "transformers":
            model = TransformersModel(self.spec, where, dtype)
            folder.save(settings)
            self.engine = EmbeddedEngine(self.spec, model, folder, settings, kv_dtype, self.prompts.tokenizer)
        elif sglang_url:
            self.engine = SGLangEngine(sglang_url, self.spec)
        else:
            worker = Launched(self.spec, folder.path, settings, where, dtype, sglang_args)
            self.engine = SGLangEngine(worker.url, self.spec, worker)
        try:
            folder.save(settings)
            log.info(self.engine.memory)
            if where.type == "cuda":
                self.engine.warm_up()
            # SGLang plans on having its GPU to itself.
            embed_on = str(where) if engine == "transformers" else "cpu"
            self.forgetter = Forgetter(folder, self.engine.forget)
            self.finder = Finder(folder, self.prompts, self.forgetter)
            self.corpus = Corpus(self.forgetter.catalogue, self.forgetter.forget, embedder, embed_on)
            if any(tenant.chunks for tenant in self.corpus.catalogue.tenants()):
                self.corpus.embedder()  # Now, rather than within the first question's time.
            self._eras: dict[str, str] = {}
            self._janitor = Janitor(folder, self.sweep)
            self._janitor.attempt(self.sweep)
            self._janitor.start()
        except BaseException:
            self.engine.close()
            raise

    def announce(self) -> None:
        """Say at start-up whether the model is calibrated."""
        warn_if_uncalibrated(self.folder, self.spec, self.profile)
        self.usual_ratio(DEFAULT_METHOD, None)  # The engine warns of a correction that it cannot use.

    def usual_ratio(self, method: str, ratio: float | None, steered_from: float | None = None) -> float:
        """At which a long context is served."""
        fields = tuning(self.profile, resolve_method(method), ratio, steered_from)
        corrected = fields["correction"] and self.engine.can_correct(
            fields["correction"], self.prompts.primer(None)
        )
        return served_ratio(fields["ratio"], fields["floors"], math.inf, corrected=bool(corrected))

    @property
    def window(self) -> tuple[int, str]:
        """The most positions that can be served, and what sets that limit."""
        return self.engine.window

    def generate(self, query: Query, trace: Trace | None = None) -> Generation:
        """Returns once the first token is known."""
        trace = trace or Trace()
        selector = resolve_method(query.method)
        check_depth(selector, self.spec.config.num_hidden_layers)
        logged, era = self.forgetter.index.removed(None).end, self._era(query.tenant)
        sources = self._sources(query, trace)
        prompt = self._worded(query, sources) if sources else self._plain(query)
        room = self._room_after(
            len(prompt.tokens) + len(query.scored), "The prompt", "Use fewer or shorter passages or messages."
        )
        sampling = Sampling(
            max_tokens=min(query.max_tokens, room),
            end_tokens=self.prompts.end_tokens,
            temperature=query.temperature,
            top_logprobs=query.top_logprobs,
            repetition_penalty=self.spec.generation.repetition_penalty or 1.0,
        )
        recipe = self.recipe(selector or Reuse(), query.tenant, query.salt)
        if query.context == "find" and selector:
            trace.lap("prompt")
            later = partial(self.engine.encode_later, recipe=recipe)
            prompt = self.finder.find(prompt, query.tenant, query.salt, later, wait=query.on_miss == "inline")
            trace.lap("find")
        request = Request(
            prompt=prompt,
            selector=selector if prompt.spans else None,
            **tuning(self.profile, selector, query.ratio, query.steered_from),
            **precautions(
                prompt, selector, query.ratio, self.prompts.speller, steered=query.steered_from is not None
            ),
            era=era,
            recipe=recipe,
            on_miss=query.on_miss,
            sampling=replace(sampling, **query.sampling),
            scored=query.scored,
            kv_budget=query.kv_budget,
        )
        trace.lap("prompt")
        text = Detokenizer(
            self.prompts.tokenizer, prompt.tokens[prompt.extent.stop :], query.stop, query.continues
        )
        generation = Generation(request, self.engine.generate(request, trace), sources, text, trace)
        if prompt.spans and self.forgetter.era(query.tenant) != era:  # It may have brought removed KV back.
            owners = {chunk.owner for chunk in prompt.chunks}
            self.forgetter.remove(owners.intersection(self.forgetter.index.removed(logged).owners))
        return generation

    def add(
        self, roots: Sequence[Path], tenant: str, *, precompute: bool = True, progress: bool = False
    ) -> IndexReport:
        report, numbers = self.corpus.add(roots, tenant, progress)
        self.catch_up()
        self.finder.add_documents(tenant)
        if precompute:
            load = partial(self.corpus.catalogue.source, tenant)
            report.encoded = self.precompute(numbers, load, DEFAULT_METHOD, tenant, progress=progress)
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
        """Encode the passages that lack KV, loading a few at a time so that memory stays bounded."""
        selector = resolve_method(method)
        if selector is None:
            raise RequestError("Method 'full' uses no cached KV. Precompute for another method.")
        recipe = self.recipe(selector, tenant, salt)
        sizes = [self._file_bytes(load(item), recipe, at) for at, item in enumerate(items, numbered_from)]
        total, budget = sum(sizes), self.folder.settings.disk_budget
        if progress:
            notice(
                f"The KV of {len(items):,} chunks takes {decimal(total)} of a budget of {decimal(budget)}."
            )
        # Encoding more than fits would only evict the earlier chunks again.
        first = 0
        while total > budget:
            total -= sizes[first]
            first += 1
        if first:
            log.warning(
                f"The disk budget ({decimal(budget)}) holds the KV of {len(items) - first:,} of "
                f"{len(items):,} chunks. The rest will be computed when they are asked for."
            )
        encoded = 0
        for start in track(range(first, len(items), _CHUNKS_A_CALL), "Computing KV", enabled=progress):
            loaded = [(item, own) for item in items[start : start + _CHUNKS_A_CALL] if (own := load(item))]
            chunks = [self.prompts.chunk(passage, tenant) for _, passage in loaded]
            encoded += self.engine.precompute(chunks, recipe)
            self.finder.add(chunks, tenant, salt)
            if removed_meanwhile := [passage for item, passage in loaded if not load(item)]:
                self.forget(removed_meanwhile, tenant)
        return encoded

    def forget(self, passages: Sequence[Passage], tenant: str) -> int:
        """Returns the number of KV entries removed."""
        try:
            return self.finder.forget(passages, tenant)
        finally:
            self.catch_up()

    def catch_up(self) -> None:
        """Let go of all that this process and its engine hold of text that any process has removed."""
        eras = {tenant: self.forgetter.era(tenant) for tenant in list(self._eras)}
        self.forgetter.follow()
        self.engine.catch_up(self.forgetter.index.removed, {*eras.values()})
        self.finder.sweep()
        self._eras.update(eras)

    def sweep(self) -> None:
        """Also remove what has expired, and finish any removal that was cut short."""
        try:
            self.forgetter.expire()
            self.corpus.remove(DEFAULT_TENANT, [])
        finally:
            self.catch_up()

    def close(self) -> None:
        self._janitor.close()
        self.finder.close()
        self.engine.close()

    def _era(self, tenant: str) -> str:
        if self._eras.setdefault(tenant, era := self.forgetter.era(tenant)) != era:
            self.catch_up()
        return era

    def _sources(self, query: Query, trace: Trace) -> list[Source]:
        given = [query.query, query.raw, query.chat_template_kwargs, *map(render, query.passages or ())]
        self._check_characters(count_characters([query.messages, *given]), "The request")
        if query.passages is not None or query.context != "retrieve":
            return query.passages or []
        sources = self._retrieve(query)
        trace.lap("retrieve")
        return sources

    def _plain(self, query: Query) -> Prompt:
        """The caller's messages or completion prompt, with nothing added."""
        if query.raw is None:
            return self.prompts.build(query.messages, (), query.chat_template_kwargs)
        return self.prompts.build_raw(query.raw)

    def _worded(self, query: Query, sources: Sequence[Source]) -> Prompt:
        """The messages with passages, in our wording or in the caller's template."""
        chunks = self.prompts.chunks(sources, query.tenant)
        if query.template is None:
            return self.prompts.build(query.messages, chunks, query.chat_template_kwargs)
        # A template may show less than a whole passage, but the whole is encoded.
        self._room_after(sum(len(chunk.tokens) for chunk in chunks), "The passages' text", "Use less of it.")
        turn = write_turn(query.template, question_of(query.messages), sources)
        self._check_characters(len(turn), "The template's output")
        return self.prompts.build_worded(query.messages, turn, sources, chunks, query.chat_template_kwargs)

    def _retrieve(self, query: Query) -> list[Source]:
        self.corpus.catalogue.require_documents(query.tenant)
        return self.corpus.search(query)

    def search(self, query: Query) -> list[Source]:
        self._check_characters(count_characters(query.messages), "The query")
        return self.corpus.search(query)

    def recipe(self, selector: Selector, tenant: str, salt: str) -> Recipe:
        return Recipe.of(selector, self.prompts, tenant, salt)

    def _file_bytes(self, passage: Passage | None, recipe: Recipe, number: int) -> int:
        if passage is None:
            return 0
        self._check_characters(len(render(passage)), f"Passage {number}")
        tokens = len(self.prompts.chunk(passage, "").tokens)
        self._room_after(tokens, f"Passage {number}", "Split it.")
        anchors = anchor_count(tokens, recipe.anchor_share)
        return EntrySpec("", self.engine.stored_geometry, tokens, anchors).max_file_bytes

    def _check_characters(self, count: int, what: str) -> None:
        """A quick refusal of what would be slow even to tokenise or embed."""
        window, kind = self.window
        if count > window * _MOST_CHARACTERS_A_TOKEN:
            raise RequestError(
                f"{what} has {count:,} characters, far more than the {kind} of {self.spec.name} "
                f"({window:,} tokens) can hold. Send less text."
            )

    def _room_after(self, tokens: int, what: str, remedy: str) -> int:
        window, kind = self.window
        if tokens >= window:
            raise RequestError(
                f"{what} has {tokens:,} tokens, which leaves no room for an answer in the {kind} "
                f"of {self.spec.name} ({window:,} tokens). {remedy}"
            )
        return window - tokens
