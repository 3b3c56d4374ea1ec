"""The steps of a calibration, in order."""

import logging
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from math import ceil

from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.hashing import digest
from qcfuse.methods.query_attention import QueryAttention
from qcfuse.models.corrections import file_name, fitted_for, serialise
from qcfuse.models.profile import Fitted
from qcfuse.progress import notice, track
from qcfuse.query import DEFAULT_METHOD, DEFAULT_RATIO, Query
from qcfuse.runtime import Runtime
from qcfuse.types import Source
from qcfuse_eval.calibration.fitting import fit
from qcfuse_eval.calibration.questions import make_up
from qcfuse_eval.calibration.text import contexts
from qcfuse_eval.data.layouts import Example
from qcfuse_eval.quality.evaluate import compare
from qcfuse_eval.quality.summary import Line, Tolerance
from qcfuse_eval.quality.trials import NO_THINKING, TENANT, TrialRunner
from qcfuse_eval.quality.wording import Wording

log = logging.getLogger(__name__)

_FITTED_TOKENS = (700, 1100, 1500, 500, 900, 1300, 700, 3000)
_SHORT_ANSWERS = (True, False, True, False, True)
"""For each of the questions that are asked of one prompt's passages."""
_CHECKED_TOKENS = (1300,)
"""A shorter context gets more than the default ratio, so it would choose one that is too high."""
_ORDERS = 3
"""The passages of a check serve this many questions, each in another order, and are encoded only once."""
_ANSWER_TOKENS = 12
_UNCORRECTED = f"{DEFAULT_METHOD}:corrected=false"
_LEAST_GAIN = 0.05


class Calibrator:
    """Each step changes the profile of the runtime, and saves none of it."""

    def __init__(self, runtime: Runtime, runner: TrialRunner, system: str | None) -> None:
        self._runtime, self._runner = runtime, runner
        self._wordings = {short: Wording(runtime.prompts, system, short=short) for short in (False, True)}
        self.corrections = {"earlier": runtime.profile.correction} if runtime.profile.correction else {}

    def fit(self, passages: Sequence[Source], prompts: int) -> None:
        runtime, engine = self._runtime, self._runtime.engine
        assert isinstance(engine, EmbeddedEngine)
        draw = random.Random(0)
        groups = [
            [self._query(make_up(context, draw, short=short), short=short) for short in _SHORT_ANSWERS]
            for context in self._contexts(passages, _FITTED_TOKENS, prompts)
        ]
        primer = runtime.recipe(QueryAttention(), TENANT, "").primer
        content = serialise(fit(runtime, groups), fitted_for(engine.fingerprint, primer))
        fitted = self.corrections["new"] = Fitted(digest(content), DEFAULT_RATIO)
        runtime.folder.write(runtime.folder.path / file_name(fitted.name), content)
        runtime.profile = replace(runtime.profile, correction=fitted)

    def questions(self, passages: Sequence[Source], count: int) -> list[Example]:
        draw, shared = random.Random(0), self._contexts(passages, _CHECKED_TOKENS, ceil(count / _ORDERS))
        orders = [draw.sample(context, len(context)) for context in islice(cycle(shared), count)]
        return [make_up(order, draw, short=True) for order in orders]

    def answered(self, examples: Sequence[Example]) -> list[Example]:
        """With the start of full prefill's answer as the right one. A made-up one would score next to 0."""
        found = []
        for example in track(examples, "Answering", enabled=True):
            answer = self._runtime.generate(replace(self._query(example, short=False), scored=())).finish()
            found.append(replace(example, answers=(answer.text or ".",)))
        return found

    def keep_the_best(self, examples: Sequence[Example]) -> dict[str, float]:
        """Of the new correction, the earlier one and none. Returns the typical KL with each."""
        runtime = self._runtime
        candidates = {"none": None, **self.corrections}
        divergences = {}
        for label, correction in candidates.items():
            runtime.profile = replace(runtime.profile, correction=correction)
            method = DEFAULT_METHOD if correction else _UNCORRECTED
            divergences[label] = self._lines(examples, [(method, DEFAULT_RATIO)])[1]["typical_kl"]
        best = min(candidates, key=divergences.__getitem__)
        if divergences[best] > (1 - _LEAST_GAIN) * divergences["none"]:
            best = "none"
        if best != "new":
            notice(f"The new correction is not kept: on the text that was held out, {best} did as well.")
        runtime.profile = replace(runtime.profile, correction=candidates[best])
        return divergences

    def choose_ratio(
        self, examples: Sequence[Example], ratios: Sequence[float], tolerance: Tolerance
    ) -> tuple[float, list[Line]]:
        """The lowest of `ratios` whose loss is allowed, or else 1, and the lines of all up to it."""
        profile, lines, tried = self._runtime.profile, list[Line](), []
        for ratio in sorted(set(ratios)):
            tried.append((DEFAULT_METHOD if profile.correction else _UNCORRECTED, ratio))
            if tolerance.allows((lines := self._lines(examples, tried))[-1]):
                break
        else:
            log.warning("None of the ratios tried is within the tolerance, so the ratio is 1.")
            ratio = 1.0
        if profile.correction:
            fitted = replace(profile.correction, ratio=ratio)
            self._runtime.profile = replace(profile, ratio=max(ratio, DEFAULT_RATIO), correction=fitted)
        else:
            self._runtime.profile = replace(profile, ratio=ratio)
        return ratio, lines

    def _lines(self, examples: Sequence[Example], methods: Sequence[tuple[str, float]]) -> list[Line]:
        return compare(self._runtime.profile, self._runner, examples, methods)

    def _contexts(self, passages: Sequence[Source], lengths: Sequence[int], count: int) -> list[list[Source]]:
        prompts, room = self._runtime.prompts, self._runtime.window[0] // 2
        fitting = [min(length, room) for length in islice(cycle(lengths), count)]
        return contexts(passages, fitting, lambda text: len(prompts.text_tokens(text)))

    def _query(self, example: Example, *, short: bool) -> Query:
        return Query.of(
            self._wordings[short].messages(example.question),
            passages=example.passages,
            method="full",
            max_tokens=_ANSWER_TOKENS,
            chat_template_kwargs=NO_THINKING,
            tenant=TENANT,
            scored=self._runtime.prompts.text_tokens(example.answers[0]),
        )
