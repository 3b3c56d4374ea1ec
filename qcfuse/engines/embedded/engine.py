"""The embedded engine, which takes a request through the prefix cache, the fusion pipeline and decoding."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from qcfuse.cache.costs import ModelSizes
from qcfuse.cache.eviction import make_policy
from qcfuse.cache.eviction.lpc import TopicEmbedder
from qcfuse.cache.kv_cache import KVCache
from qcfuse.cache.planner import Planner
from qcfuse.cache.transfer import IODeadline
from qcfuse.config import Settings
from qcfuse.engines.background_encoder import BackgroundEncoder
from qcfuse.engines.chunk_store import ChunkStore, warn_on_write_failure
from qcfuse.engines.embedded.decode import (
    SPARE_TOKENS,
    Grammars,
    Sampler,
    SequenceKV,
    decode,
    extend,
    last_row,
    score,
)
from qcfuse.engines.embedded.h2o import HeavyHitters
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.engines.embedded.prefix_cache import MIN_PREFIX_HIT, PrefixCache, PrefixMatch, restore
from qcfuse.engines.pipeline import LOOK_ALIKES_REASON, FusionTask, Pipeline
from qcfuse.errors import RequestError
from qcfuse.fusion.correction import CorrectionLookup, make_correction_lookup
from qcfuse.fusion.encode import find_quant_scales
from qcfuse.fusion.hybrid import StatesByPosition
from qcfuse.fusion.interface import KV, RecurrentState, as_ids, synchronize_stream
from qcfuse.fusion.recompute import PrefillWindow
from qcfuse.fusion.refresh import DecodeRecomputer
from qcfuse.fusion.select import ScoredPrompt
from qcfuse.models.spec import ModelSpec, choose_kv_dtype
from qcfuse.outputs import PrefillInfo, ScoredLogprobs, TokenOutput, TokenStream
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.tokens import Chunk, ContextWindow
from qcfuse.request import EncodeParams, Request
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passage_tables import RemovalLog
from qcfuse.utils.hashing import BLOCK_TOKENS
from qcfuse.utils.trace import Trace
from qcfuse_kernels.quantise import INT4

_FUSED_PHASES = ("prefix", "probe", "drift", "select", "recompute")


class _Prefilled(NamedTuple):
    """The result of a prefill, whether fused or full."""

    hidden: Tensor
    """The final hidden state of the prompt's last token."""
    prefill: PrefillInfo
    exact_end: int | None = None
    """Where the exact KV ends, or None if all of it is exact."""
    decode_recomputer: DecodeRecomputer | None = None


class EmbeddedEngine:
    """The `Engine` on a Transformers model in this process. Thread-safe: each request has its own KV."""

    def __init__(
        self,
        model: TransformersModel,
        chunks: ChunkStore,
        corrections: CorrectionLookup,
        planner: Planner,
        prefixes: PrefixCache,
        window: ContextWindow,
        grammars: Grammars,
    ) -> None:
        self._grammars = grammars
        self.model, self.chunks, self._corrections = model, chunks, corrections
        self.planner, self.prefixes, self.window = planner, prefixes, window
        self.stored_kv_spec, self.memory = chunks.kv_spec, chunks.cache.budgets.description
        self._spare: KV | None = None
        self._sequences: dict[int, SequenceKV] = {}
        """The KV of each running request, by `id(request)`."""
        running: set[object] = set()  # The callbacks avoid `self`: that cycle would keep the model alive.
        self._running = running
        self._lock = threading.Lock()
        self._background_encoder = BackgroundEncoder(
            lambda missed, encode_params: warn_on_write_failure(
                chunks.precompute(missed, encode_params, IODeadline())
            ),
            busy=lambda: bool(running),
        )

    @classmethod
    def open(
        cls,
        spec: ModelSpec,
        model: TransformersModel,
        folder: StoreFolder,
        settings: Settings,
        tokenizer: Tokenizer,
    ) -> "EmbeddedEngine":
        fingerprint, dtype = spec.fingerprint(), model.kv_spec.dtype
        cache = KVCache.on_disk(folder.kv, settings, model.device)
        kv_dtype = choose_kv_dtype(settings.kv_dtype, dtype)
        if kv_dtype == INT4:
            model.quant_scales = find_quant_scales(model, PromptBuilder(spec).primer(None))
        topic = TopicEmbedder(tokenizer) if settings.eviction == "lpc" else None
        return cls(
            model,
            ChunkStore(model, cache, fingerprint, kv_dtype),
            make_correction_lookup(model, folder.path, fingerprint),
            Planner(model, ModelSizes.of(spec, dtype, kv_dtype), spec.context_window, cache.readers),
            PrefixCache(settings.prefix_budget, make_policy(settings.eviction), topic),
            ContextWindow(spec.context_window, f"context window of {spec.name}"),
            Grammars(tokenizer, spec.config.vocab_size),
        )

    def generate(self, request: Request, trace: Trace) -> TokenStream:
        self._running.add(ticket := object())
        try:
            yield from (self._answer_within_budget if request.kv_budget else self._answer)(request, trace)
        finally:
            self._running.remove(ticket)
        flushed = self.chunks.cache.flush()
        if request.on_miss == "inline":  # Wait, so that the next request sees the same store in every run.
            flushed.result()

    def score(self, request: Request) -> tuple[PrefillInfo | None, Tensor]:
        first, *_, last = self.generate(request, Trace())
        assert isinstance(first, TokenOutput) and isinstance(last, ScoredLogprobs)
        return first.prefill, last.logprobs

    def swap_out(self, request: Request, folder: Path) -> bool:
        sequence = self._sequences.get(id(request))  # None with a `kv_budget`: there is little to free.
        return sequence is None or sequence.swap_out(folder)

    def inspect(self, request: Request) -> ScoredPrompt:
        """Score the cached tokens. The result refers to the KV buffer, so that buffer is not reused."""
        kv, states = self._allocate(length := len(request.prompt.tokens)), self._state_checkpoints(request)
        task = FusionTask(request, Trace(), self._restore_prefix(request, kv, states).length, length)
        return self._pipeline(kv).inspect(self._prompt_window(task, states), task)

    def precompute(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> int:
        return self.chunks.precompute(chunks, encode_params, IODeadline()).result()

    def encode_later(self, chunks: Sequence[Chunk], encode_params: EncodeParams) -> None:
        self._background_encoder.add(chunks, encode_params)

    def forget(self, passage_ids: Sequence[str]) -> int:
        self._background_encoder.cancel(passage_ids)
        self._spare = None
        return self.chunks.cache.forget(passage_ids).result()

    def catch_up(self, removed: Callable[[int | None], RemovalLog], epochs: Collection[str]) -> None:
        """Drop only stale prefixes. This engine is never down, so it has missed no call of `forget`."""
        self.prefixes.keep_epochs(epochs)

    def can_correct(self, name: str, primer: tuple[int, ...]) -> bool:
        return self._corrections(name, primer) is not None

    def warm_up(self) -> None:
        self.planner.warm_up()

    def check(self) -> None:
        """There is nothing to check, since the engine runs for as long as this process does."""

    require_alive = check

    def close(self) -> None:
        self._background_encoder.close()
        self.chunks.cache.close()

    def _answer(self, request: Request, trace: Trace) -> TokenStream:
        """Prefill the prompt, stream the answer, and offer the KV to the prefix cache."""
        model, prompt, scored = self.model, request.prompt, request.scored
        sampler, length, states = self._sampler(request), len(prompt.tokens), self._state_checkpoints(request)
        capacity = length + max(min(request.sampling.max_tokens, SPARE_TOKENS), len(scored))
        sequence = self._sequences[id(request)] = SequenceKV(model, self._allocate(capacity), length, states)
        try:
            hidden, prefill, exact_end, sequence.decode_recomputer = self._prefill(
                request, sequence.kv, states, trace
            )
            # This method changes the prompt's KV while decoding, so `scored` has to be scored first.
            logprobs = (
                sequence.score_in_steps(hidden, scored) if scored and sequence.decode_recomputer else None
            )
            steps = decode(model, sequence.advance, length, hidden, sampler)
            answer: list[int] = []
            try:
                for step in steps:
                    answer.append(step.token)
                    info = prefill if len(answer) == 1 else None
                    yield replace(step, prefill=info, refreshed_rows=sequence.refreshed_rows)
            finally:
                self._publish(request, answer[:-1], sequence.kv, hidden, exact_end, states)
            if logprobs is not None:
                yield ScoredLogprobs(logprobs)
            elif scored:
                logits = model.next_logits(hidden)
                yield ScoredLogprobs(score(model, sequence.kv, prompt.tokens, logits, scored, states))
        finally:
            self._sequences.pop(id(request), None)
            self._spare = sequence.kv

    def _answer_within_budget(self, request: Request, trace: Trace) -> TokenStream:
        """Like `_answer`, but after the first token it keeps the KV of only `request.kv_budget` tokens."""
        assert request.kv_budget
        if self.model.is_hybrid or any(layer.kv_layout for layer in self.model.attention_options):
            raise RequestError("kv_budget needs a model with plain KV heads at every layer. Leave it out.")
        if request.recomputes_while_decoding:
            raise RequestError(
                "kv_budget drops KV that this method would recompute while decoding. Leave it out."
            )
        prompt, sampling = request.prompt, request.sampling
        sampler, kv = self._sampler(request), self._allocate(len(prompt.tokens))
        hidden, prefill, exact_end, _ = self._prefill(request, kv, {}, trace)
        steps = decode(
            self.model,
            lambda token, position: kept.advance(token, position),  # `kept` is made after the first token.
            len(prompt.tokens),
            hidden,
            sampler,
        )
        yield replace(first := next(steps), prefill=prefill)
        self._publish(request, (), kv, hidden, exact_end, {})
        if not first.ends and sampling.max_tokens > 1:
            budget = min(request.kv_budget, len(prompt.tokens) + sampling.max_tokens)
            kept = HeavyHitters(self.model, kv, prompt.tokens, budget)
            del kv
            yield from steps

    def _state_checkpoints(self, request: Request) -> StatesByPosition:
        """Choose where a hybrid model saves its state for reuse: before the passages and the question."""
        if not self.model.is_hybrid:
            return {}
        prompt = request.prompt
        question_start = max((start for start, role in prompt.roles if role == "user"), default=0)
        shared_ends = [question_start] if prompt.find_mode or not prompt.spans else []
        shared_ends += [prompt.extent.start] if prompt.spans else []
        return {end - end % BLOCK_TOKENS: dict[int, RecurrentState]() for end in shared_ends} | {
            0: dict(enumerate(self.model.initial_states))
        }

    def _sampler(self, request: Request) -> Sampler:
        return Sampler(request.sampling, self._grammars.matcher(request.sampling), self.model.device)

    def _allocate(self, tokens: int) -> KV:
        """Return stacked KV for `tokens` tokens. It reuses the last request's, since new pages are slow."""
        with self._lock:
            kv, self._spare = self._spare, None
        if kv is not None and kv.keys.shape[1] >= tokens:
            return kv
        del kv
        return self.model.kv_spec.pool(tokens + SPARE_TOKENS, self.model.device)

    def _prefill(self, request: Request, kv: KV, states: StatesByPosition, trace: Trace) -> _Prefilled:
        """Fill `kv` with the prompt's KV: from the prefix cache, then by fusion or else by a full prefill."""
        prompt, length = request.prompt, len(request.prompt.tokens)
        _, cached, exact_prefix, needs_full_prefill = self._restore_prefix(request, kv, states)
        task = FusionTask(request, trace, cached, length, resumed=cached > exact_prefix)
        if needs_full_prefill:  # See `should_prefill_in_full`.
            task.fall_back(LOOK_ALIKES_REASON)
        pipeline, fused = self._pipeline(kv), None
        if request.selector:
            trace.end_phase("lookup")
            fused = pipeline.run([self._prompt_window(task, states)], [task])
            if task.pinned_entries:
                self._background_encoder.add(
                    task.pinned_entries.to_encode_later(), request.encode_params, task.prompt.spans
                )
        if fused:
            hidden = last_row(fused[1])
            # Wait for the device, or the phase would end when its kernels were only queued.
            synchronize_stream(self.model.device)
            trace.end_phase("recompute")
            pipeline.learn(task, sum(trace.phases_ms.get(phase, 0.0) for phase in _FUSED_PHASES) / 1000)
        else:
            cached = cached if cached >= MIN_PREFIX_HIT else 0
            started = perf_counter()
            hidden = extend(self.model, kv, prompt.tokens[cached:], cached, states)
            synchronize_stream(self.model.device)
            self.planner.observe_full_prefill([range(cached, length)], perf_counter() - started)
            trace.end_phase("prefill")
        if not request.selector:
            return _Prefilled(hidden, PrefillInfo(recomputed=prompt.context, cached_prefix=cached))
        exact_end = None
        if task.resumed:
            exact_end = exact_prefix
        elif task.fused:
            exact_end = task.prompt.extent.start
        return _Prefilled(
            hidden, replace(task.outcome(), cached_prefix=cached), exact_end, task.decode_recomputer()
        )

    def _restore_prefix(self, request: Request, kv: KV, states: StatesByPosition) -> PrefixMatch:
        """Copy what the prefix cache has of the prompt into `kv`."""
        match = self.prefixes.match_prefix(request, needs_state=self.model.is_hybrid)
        if self.model.is_hybrid and match.blocks:
            states.setdefault(match.length, {}).update(match.blocks[-1].state or {})
        restore(match.blocks, kv)
        return match

    def _publish(
        self,
        request: Request,
        answer: Sequence[int],
        kv: KV,
        hidden: Tensor,
        exact_end: int | None,
        states: StatesByPosition,
    ) -> None:
        namespace, prompt = request.prefix_namespace, request.prompt
        self.prefixes.publish(
            namespace, prompt, answer, kv, hidden, exact_end, request.fused_namespace, request.epoch, states
        )

    def _pipeline(self, kv: KV) -> Pipeline:
        return Pipeline(self.chunks, self._corrections, kv.layers().__getitem__, self.planner, IODeadline())

    def _prompt_window(self, task: FusionTask, states: StatesByPosition) -> PrefillWindow:
        tokens = as_ids(task.request.prompt.tokens)
        slots = torch.arange(len(tokens), device=self.model.device)
        return PrefillWindow(tokens, slots, range(task.cached_prefix, len(tokens)), states=states)
