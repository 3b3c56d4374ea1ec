"""A whole evaluation: every question with every method."""

from collections.abc import Mapping, Sequence

from qcfuse.errors import RequestError
from qcfuse.models.profile import Profile
from qcfuse.progress import track
from qcfuse_eval.data.layouts import Example
from qcfuse_eval.quality.journal import Row
from qcfuse_eval.quality.summary import Line, summarise
from qcfuse_eval.quality.trials import TrialRunner
from qcfuse_eval.quality.variants import Variant, variants


def run_all(
    runner: TrialRunner, tasks: Mapping[str, Sequence[Example]], fused: Sequence[Variant]
) -> list[Row]:
    """The data sets take turns, so that a run that is stopped has covered them evenly."""
    questions = [(n, name, e) for name, examples in tasks.items() for n, e in enumerate(examples, 1)]
    rows: dict[str, list[Row]] = {name: [] for name in tasks}
    for number, name, example in track(sorted(questions, key=lambda q: q[0]), "Asking", enabled=True):
        about = {"data": name, "number": number, "question": example.question, "answers": example.answers}
        try:
            rows[name] += [about | row for row in runner.run(example, fused)]
        except RequestError as error:
            raise RequestError(f"{name}, question {number}: {error}") from error
    return [row for own in rows.values() for row in own]


def compare(
    profile: Profile, runner: TrialRunner, examples: Sequence[Example], methods: Sequence[tuple[str, float]]
) -> list[Line]:
    """Full prefill's line, and then that of each method at its ratio."""
    (lines,) = summarise(run_all(runner, {"calibration": examples}, variants(profile, methods))).values()
    return lines
