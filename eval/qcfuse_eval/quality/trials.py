"""Asking one question with each method, and scoring the answers against the gold one and full prefill's."""

import json
import random
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from torch import Tensor

from qcfuse.engines.pipeline import LOOK_ALIKES_REASON, MAX_FORCED_SHARE
from qcfuse.errors import EngineError
from qcfuse.example import Example
from qcfuse.generation import Generation
from qcfuse.prompt.messages import render_passage
from qcfuse.prompt.tokens import Prompt
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse.types import Source
from qcfuse.utils.hashing import digest
from qcfuse.utils.trace import Trace
from qcfuse_eval.machine import drop_pages, hardware
from qcfuse_eval.quality.journal import Journal, Row, correction_digest, method_digest
from qcfuse_eval.quality.scores import grade, kl, terms_lost
from qcfuse_eval.quality.variants import FULL, QuestionFormatter, Variant
from qcfuse_kernels.quantise import dtype_name

TENANT = "qcfuse-eval"
"""This tenant keeps an evaluation's KV apart from that of the store's documents."""
NO_THINKING = {"enable_thinking": False}
_FUSION_SETTINGS = ("kv_dtype", "tier", "equal", "context")
_CALL_TOKENS = 128
_MAX_SCORED = 128
"""The most tokens of a long gold answer that are scored, since each takes a vocabulary-wide row."""


@dataclass(frozen=True)
class Conditions:
    """The settings that all trials of an evaluation share."""

    max_tokens: int
    system: str | None
    tier: str
    """With "disk", KV is dropped from the page cache before each request. With "memory" it is left there."""
    keep_kv: bool
    answers: str = "free"
    equal: str = "ratio"
    """With "cost", a variant's ratio is the share of full prefill's rows that it may spend in all."""
    context: str = "passages"
    """With "find", the passages are pasted into the prompt. Edits and tools always are."""
    instruction: str | None = None
    opening: str | None = None
    temperature: float = 0.0
    think: bool = False


def _rows(generation: Generation) -> float:
    """The tokens computed from the first passage to the first token, plus the method's extra rows."""
    prompt, prefill = generation.request.prompt, generation.prefill
    method_rows = prefill.selection_rows + generation.generated[-1].refreshed_rows
    return len(prompt.tokens) - len(prompt.prefix) - prefill.loaded(prompt) + method_rows


class TrialRunner:
    """Runs trials on a loaded engine and journals them. A trial is one question with one variant."""

    def __init__(self, runtime: Runtime, journal: Journal, conditions: Conditions) -> None:
        self._runtime, self._journal, self._conditions = runtime, journal, conditions
        self._warm = False
        self._prefix_cached = False
        self._wording = QuestionFormatter(
            runtime.prompts,
            conditions.system,
            short=conditions.answers == "short",
            instruction=conditions.instruction,
            opening=conditions.opening,
        )
        packages = dict.fromkeys(("qcfuse", "torch", "transformers", runtime.choice.name))
        self.settings: dict[str, Any] = {
            "model": runtime.spec.name,
            "weights": runtime.spec.fingerprint(),
            "engine": runtime.choice.name,
            "dtype": str(runtime.dtype).removeprefix("torch."),
            "kv_dtype": dtype_name(runtime.engine.stored_kv_spec.dtype),
            "hardware": hardware(runtime.device),
            "max_tokens": conditions.max_tokens,
            "system": conditions.system,
            "tier": conditions.tier,
            "answers": conditions.answers,
            "instruction": conditions.instruction,
            "opening": conditions.opening,
            "temperature": conditions.temperature,
            "think": conditions.think,
            "equal": conditions.equal,
            "context": conditions.context,
            "versions": {package: version(package) for package in packages},
        }

    @contextmanager
    def pool(self, examples: Sequence[Example]) -> Iterator[None]:
        """Make all passages known in a seeded order, so that none gets a template primer from its prompt."""
        runtime = self._runtime
        given = (p for example in examples if not self._uses_find_mode(example) for p in example.passages)
        passages = list({render_passage(passage): passage for passage in given}.values())
        random.Random(0).shuffle(passages)
        runtime.finder.add(runtime.prompts.chunks(passages, TENANT), TENANT, "")
        try:
            yield
        finally:
            if not self._conditions.keep_kv:
                runtime.forget(passages, TENANT)

    def run(self, example: Example, fused: Sequence[Variant]) -> list[Row]:
        """Return full prefill's row and then each variant's, running only what the journal lacks."""
        journal, question = self._journal, self._question_key(example)
        is_long = self._conditions.answers == "long"
        keys = [self._key(question, variant) for variant in fused]
        due = [(key, variant) for key, variant in zip(keys, fused, strict=True) if not journal.get(key)]
        reference = journal.reference(question) if due else None
        if not journal.get(question) or (due and reference is None):
            row, reference = self._trial(example, FULL)
            journal.put_reference(question, reference)
            journal.put(question, row | {"kl": 0.0})
        for variant in (
            variant for _, variant in due if variant.selector and not self._uses_find_mode(example)
        ):
            self._prepare(example, variant)
        turn = int(question, 16) % max(1, len(due))  # So that no method always goes first.
        for key, variant in due[turn:] + due[:turn]:
            row, logprobs = self._trial(example, variant)
            assert reference is not None
            journal.put(key, row | {"kl": kl(reference, logprobs) / (len(logprobs) if is_long else 1)})
        if due and not self._conditions.keep_kv:
            self._runtime.forget(self._known(example), TENANT)
            self._prefix_cached = False
        rows = [journal.get(key) or {} for key in (question, *keys)]
        return [
            {
                "method": variant.name,
                "ratio": variant.ratio,
                "by_default": variant.by_default,
                "unfused": float(not variant.selector),
                **row,
                **grade(row["text"], example),
            }
            | {"encoding": variant.selector.encoding if variant.selector else None}
            | {"same": float(row["text"] == rows[0]["text"])}
            | (terms_lost(row["text"], rows[0]["text"]) if is_long else {})
            for variant, row in zip((FULL, *fused), rows, strict=True)
        ]

    def query(self, example: Example, variant: Variant) -> Query:
        passages, finds = variant.passages(example), self._uses_find_mode(example)
        options: dict[str, Any] = {"context": "find"} if finds else {"passages": passages}
        sampling: dict[str, Any] = {"seed": 0} if self._conditions.temperature else {}
        if example.tools:
            messages, variables = self._wording.with_tools(example.question, example.tools)
            options |= {"max_tokens": max(self._conditions.max_tokens, _CALL_TOKENS)}
        else:
            messages, variables = self._wording.messages(example, passages * finds), {}
            options |= {"max_tokens": self._conditions.max_tokens}
            sampling |= {"end_tokens": self._wording.end_tokens}
        scored = self._runtime.prompts.text_tokens(" " * bool(example.opening) + example.answers[0])
        return Query.of(
            messages,
            **options,
            method=variant.selector or "full",
            ratio=None if variant.by_default and self._conditions.equal == "ratio" else variant.ratio,
            chat_template_kwargs={"enable_thinking": self._conditions.think} | variables,
            tenant=TENANT,
            # A prefix cache must not hand one trial's exact KV to another that is compared with it.
            salt="" if variant.selector else uuid.uuid4().hex,
            scored=scored[:_MAX_SCORED] if self._conditions.answers == "long" else scored,
            sampling=sampling,
            temperature=self._conditions.temperature,
        )

    def _uses_find_mode(self, example: Example) -> bool:
        return self._conditions.context == "find" or bool(example.known or example.tools)

    @staticmethod
    def _known(example: Example) -> list[Source]:
        tools = [Source(json.dumps(tool, ensure_ascii=False)) for tool in example.tools]
        return list(example.known) or tools or example.passages

    def _prompt(self, query: Query) -> Prompt:
        prompts = self._runtime.prompts
        chunks = [prompts.chunk(passage, TENANT) for passage in query.passages or ()]
        return prompts.build(
            query.messages, chunks, {**query.chat_template_kwargs, **prompts.fixed_date_options}
        )

    def _question_key(self, example: Example) -> str:
        prompt = self._prompt(query := self.query(example, FULL))
        settings = {name: value for name, value in self.settings.items() if name not in _FUSION_SETTINGS}
        starts, known = [span.start for span in prompt.spans], map(render_passage, example.known)
        return digest(json.dumps(settings), prompt.tokens, starts, query.scored, *known)

    def _key(self, question: str, variant: Variant) -> str:
        if variant.selector is None:
            return digest(question, variant.name)
        return digest(
            question,
            method_digest(variant.selector),
            self._runtime.encode_params(variant.selector, TENANT, "").primer,
            self._runtime.profile.critical_layers,
            correction_digest(self._runtime.profile.correction_for(variant.selector)),
            repr(variant.ratio) + " by default" * variant.by_default,
            *(self.settings[name] for name in _FUSION_SETTINGS),
        )

    def _prepare(self, example: Example, variant: Variant) -> None:
        """Precompute the example's KV and, if the engine is in this process, load its anchors into memory."""
        runtime, engine = self._runtime, self._runtime.engine
        assert variant.selector is not None
        runtime.precompute(example.passages, lambda passage: passage, variant.selector, TENANT)
        if engine.chunks:
            chunks = runtime.chunks(example.passages, TENANT, "")
            engine.chunks.load_anchors(chunks, runtime.encode_params(variant.selector, TENANT, ""))

    def _may_fall_back(self, query: Query) -> bool:
        request, _ = self._runtime.request(query, Trace())
        return len(request.forced_positions) > MAX_FORCED_SHARE * len(request.prompt.context)

    def _make_known(self, example: Example, query: Query) -> None:
        """Precompute under a trial's new salt, which it has because it may leave exact KV behind."""
        runtime, known = self._runtime, self._known(example)
        if not example.tools:
            runtime.precompute(known, lambda passage: passage, query.method, TENANT, query.salt)
            return
        # Tools are made known, and are also seen in two other orders. Their KV is computed if it is used.
        runtime.finder.add([runtime.prompts.chunk(tool, TENANT) for tool in known], TENANT, query.salt)
        for number, tools in enumerate((example.tools[::-1], example.tools[1:] + example.tools[:1])):
            earlier = self.query(replace(example, question=f"Task {number}.", tools=tools), FULL)
            runtime.finder.find(self._prompt(earlier), TENANT, query.salt, lambda _: None, wait=True)

    def _cache_prefix(self, query: Query) -> None:
        """Prefill the system prompt and earlier turns, so that no method pays for them, as in a service."""
        self._runtime.generate(
            replace(query, passages=[Source("-")], method="full", max_tokens=1, scored=())
        ).finish()

    def _within_cost(self, query: Query) -> Query:
        """Lower the ratio until all the rows, selection included, are that share of full prefill's."""

        def rows_at(ratio: float) -> tuple[float, Prompt]:
            generation = self._runtime.generate(replace(query, ratio=ratio, max_tokens=1, scored=()))
            generation.finish()
            return _rows(generation), generation.request.prompt

        share = query.ratio or 0.0
        rows, prompt = rows_at(share)
        min_ratio = 1 / len(prompt.context)
        slope = (rows - rows_at(min_ratio)[0]) / (share - min_ratio) if share > min_ratio else 0
        excess = rows - share * (len(prompt.tokens) - len(prompt.prefix))
        return replace(query, ratio=min(max(share - excess / slope, 0), 1)) if slope else query

    def ask(self, example: Example, variant: Variant, top_logprobs: int) -> Generation:
        """Run a trial without saving it, and return its generation for the caller to inspect."""
        if variant.selector and not self._uses_find_mode(example):
            self._prepare(example, variant)
        (generation := self._generate(example, variant, top_logprobs)).finish()
        return generation

    def _generate(self, example: Example, variant: Variant, top_logprobs: int = 0) -> Generation:
        if not self._warm:
            self._runtime.generate(replace(self.query(example, variant), salt=uuid.uuid4().hex)).close()
            self._warm = True
        query = self.query(example, variant)
        if variant.selector and (self._uses_find_mode(example) or self._may_fall_back(query)):
            query = replace(query, salt=uuid.uuid4().hex)
            self._make_known(example, query)
        elif variant.selector and self._conditions.equal == "cost" and 0 < variant.ratio < 1:
            query = self._within_cost(query)
        if query.passages and (query.salt or example.history or not self._prefix_cached):
            self._cache_prefix(query)
            self._prefix_cached = not (query.salt or example.history)
        if variant.selector and self._conditions.tier == "disk":
            drop_pages(self._runtime.folder.kv, self._known(example), TENANT)
        return self._runtime.generate(replace(query, top_logprobs=top_logprobs))

    def _trial(self, example: Example, variant: Variant) -> tuple[Row, Tensor]:
        answer = (stream := self._generate(example, variant)).finish()
        stats = answer.stats
        # Declining to fuse is a method's own decision. Anything else would put a figure under the wrong name.
        declined = (
            stats.fallback_reason == LOOK_ALIKES_REASON or not stream.request.prompt.spans or example.tools
        )
        if variant.selector and not declined and (stats.fallback_reason or stats.chunk_misses):
            cause = stats.fallback_reason or "its KV was not kept, so raise the store's disk budget"
            raise EngineError(f"Method {variant.name!r} was not measured as it should run: {cause}.")
        assert stream.scored is not None
        row = {
            "text": self._wording.text(stream),
            "finish_reason": answer.finish_reason,
            "prompt_tokens": stats.prompt_tokens,
            "context_tokens": stats.context_tokens,
            "recomputed_tokens": stats.recomputed_tokens,
            "unfused": float(stats.method_used == "full"),
            "rows": _rows(stream),
            "recomputed_positions": answer.recomputed_positions if variant.selector else None,
            "tier_hits": stats.tier_hits,
            "ttft_ms": stats.ttft_ms,
            "phases_ms": stats.phases_ms,
        }
        return row, stream.scored
