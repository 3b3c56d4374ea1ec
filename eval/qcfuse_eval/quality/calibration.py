"""Calibration's `Evaluator`. It runs the trials of an evaluation, so that a calibration can resume too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from qcfuse.example import Example
from qcfuse.fusion.method_api import Selector
from qcfuse.model_profile import ModelProfile
from qcfuse.query import Query
from qcfuse.request import Request
from qcfuse.runtime import Runtime
from qcfuse.utils.trace import Trace
from qcfuse_eval.quality.evaluate import run_all
from qcfuse_eval.quality.summary import Line, summarise
from qcfuse_eval.quality.trials import NO_THINKING, TENANT, TrialRunner
from qcfuse_eval.quality.variants import QuestionFormatter, variants

_ANSWER_TOKENS = 12


@dataclass(frozen=True)
class TrialEvaluator:
    """Evaluates profiles with a `TrialRunner`. The runtime is left with the last profile that was given."""

    runtime: Runtime
    runner: TrialRunner
    system: str | None

    def request(self, profile: ModelProfile, example: Example, method: Selector, *, short: bool) -> Request:
        self.runtime.profile, scored = profile, self.runtime.prompts.text_tokens(example.answers[0])
        query = replace(self._query(example, short), method=method, ratio=1.0, scored=scored)
        return self.runtime.request(query, Trace())[0]

    def answer(self, example: Example) -> str:
        return self.runtime.generate(self._query(example, short=False)).finish().text

    def compare(
        self, profile: ModelProfile, examples: Sequence[Example], methods: Sequence[tuple[str, float]]
    ) -> list[Line]:
        self.runtime.profile = profile
        (lines,) = summarise(
            run_all(self.runner, {"calibration": examples}, variants(profile, methods))
        ).values()
        return lines

    @cached_property
    def _wordings(self) -> dict[bool, QuestionFormatter]:
        return {
            short: QuestionFormatter(self.runtime.prompts, self.system, short=short)
            for short in (False, True)
        }

    def _query(self, example: Example, short: bool) -> Query:
        return Query.of(
            self._wordings[short].messages(example),
            passages=example.passages,
            method="full",
            max_tokens=_ANSWER_TOKENS,
            chat_template_kwargs=NO_THINKING,
            tenant=TENANT,
        )
