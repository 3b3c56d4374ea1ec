"""The Python API: `QCFuse` checks each call's arguments and hands the work to a `Runtime`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from qcfuse.config import DEFAULT_METHOD, DEFAULT_STORE, Settings
from qcfuse.engines.choice import EngineChoice
from qcfuse.errors import RequestError
from qcfuse.fusion.method_api import Selector
from qcfuse.generation import Generation, Stream
from qcfuse.prompt.messages import as_sources, check_text
from qcfuse.query import DEFAULT_TOP_K, OPTIONS, Query, Question, check_tenant
from qcfuse.rag.corpus import warn_of_outdated
from qcfuse.rag.files import Paths, absolute_paths
from qcfuse.runtime import Runtime
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Answer, IndexReport, Score, Source
from qcfuse.utils.trace import Trace


class QCFuse:
    """A model, and a store of documents with their cached KV. It is thread-safe.

    The store remembers `model`, `dtype`, `kv_dtype`, the budgets, `eviction`, `learned_ttl` and `embedder`,
    so one that you leave out keeps its last value. A budget is a number of bytes, or a size such as "2GB".
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        store: str | os.PathLike[str] = DEFAULT_STORE,
        engine: str = "transformers",
        device: str = "auto",
        dtype: str | None = None,
        kv_dtype: str | None = None,
        disk_budget: int | str | None = None,
        memory_budget: int | str | None = None,
        *,
        cpu_budget: int | str | None = None,
        device_budget: int | str | None = None,
        prefix_budget: int | str | None = None,
        eviction: str | None = None,
        learned_ttl: float | str | None = None,
        shared_store: str | None = None,
        embedder: str | None = None,
        sglang_url: str | None = None,
        sglang_args: Sequence[str] = (),
    ) -> None:
        folder = StoreFolder(store)
        settings = folder.settings.overridden(**Settings.from_arguments(locals()))
        choice = EngineChoice(engine, sglang_url, sglang_args)
        self._open_runtime: Runtime | None = Runtime.open(folder, settings, choice, device, embedder)
        self._open_runtime.warn_at_start()

    def add(
        self, paths: Paths, *, tenant: str | None = None, precompute: bool = True, progress: bool = False
    ) -> IndexReport:
        """Index files and folders. Files that have not changed since the last `add` are not indexed again."""
        roots = absolute_paths(paths, must_exist=True)
        return self._runtime.add(roots, check_tenant(tenant), precompute=precompute, progress=progress)

    def remove(self, paths: Paths, *, tenant: str | None = None) -> int:
        """Undo `add`, KV included. The files need not exist. Returns the number of documents removed."""
        corpus, tenant = self._runtime.corpus, check_tenant(tenant)
        removed = corpus.remove(tenant, corpus.under(absolute_paths(paths, must_exist=False), tenant))
        self._runtime.drop_removed_text()
        return removed

    def precompute(
        self,
        passages: Iterable[Any],
        *,
        tenant: str | None = None,
        method: str | Selector = DEFAULT_METHOD,
        progress: bool = False,
    ) -> int:
        """Cache the KV of whole passages, without making them retrievable. Returns how many were new."""
        sources, tenant = as_sources(passages), check_tenant(tenant)
        return self._runtime.precompute(sources, lambda source: source, method, tenant, progress=progress)

    def forget(self, passages: Iterable[Any], *, tenant: str | None = None) -> int:
        """Undo `precompute`, for every model and method. Returns the number of KV entries removed."""
        return self._runtime.forget(as_sources(passages), check_tenant(tenant))

    def search(
        self,
        query: Question,
        *,
        top_k: int = DEFAULT_TOP_K,
        filter: Mapping[str, Any] | None = None,
        min_score: float | None = None,
        tenant: str | None = None,
    ) -> list[Source]:
        """Return the chunks that `ask` would retrieve, best first."""
        checked_query = Query.of(query, top_k=top_k, filter=filter, min_score=min_score, tenant=tenant)
        sources = self._runtime.search(checked_query)
        warn_of_outdated(self._runtime.corpus.catalogue, checked_query.tenant, sources)
        return sources

    def ask(self, question: Question, **options: Any) -> Answer:
        """Answer a question, given as a string or as chat messages. docs/python.md lists the options."""
        return self._generate(question, options).finish()

    def stream(self, question: Question, **options: Any) -> Stream:
        """Like `ask`, but returns as soon as the first token is known."""
        return Stream(self._generate(question, options))

    def score(self, question: Question, answer: str, **options: Any) -> Score:
        """Return the log-probability of each token of `answer` as the reply. It takes `ask`'s options."""
        if not (tokens := self._runtime.prompts.text_tokens(check_text(answer, "The answer"))):
            raise RequestError("The answer is empty. Give the text to score.")
        # The engine scores `tokens` apart from decoding, so the one generated token goes unused.
        generation = self._generate(question, options | {"max_tokens": 1}, tokens)
        result = generation.finish()
        assert generation.scored is not None
        logprobs = generation.scored[range(len(tokens)), list(tokens)].tolist()
        return Score(list(tokens), logprobs, result.sources, result.stats)

    def close(self) -> None:
        """Release the model and the store."""
        runtime, self._open_runtime = self._open_runtime, None
        if runtime:
            runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(
        self, question: Question, options: Mapping[str, Any], scored: tuple[int, ...] = ()
    ) -> Generation:
        trace = Trace()
        if unknown := options.keys() - OPTIONS:
            raise TypeError(f"There is no option {min(unknown)!r}.")
        generation = self._runtime.generate(query := Query.of(question, **options, scored=scored), trace)
        if query.passages is None:
            warn_of_outdated(self._runtime.corpus.catalogue, query.tenant, generation.sources)
        return generation

    @property
    def _runtime(self) -> Runtime:
        if self._open_runtime is None:
            raise RequestError("This QCFuse has been closed. Make a new one.")
        return self._open_runtime
