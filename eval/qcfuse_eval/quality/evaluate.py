"""The entry point of `qcfuse eval`: ask every question with every method, and write the report."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from qcfuse.engines.choice import EngineChoice
from qcfuse.errors import RequestError
from qcfuse.example import Example
from qcfuse.fusion import registry
from qcfuse.fusion.methods import QueryAttention
from qcfuse.fusion.registry import resolve_method, settings_of
from qcfuse.models.embedder import DEFAULT_EMBEDDER, Embedder
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.messages import render_passage
from qcfuse.runtime import Runtime
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Passage
from qcfuse.utils.hashing import digest
from qcfuse.utils.terminal import track
from qcfuse_eval.data.datasets import TaskOptions, load_task
from qcfuse_eval.quality.journal import Row, open_journal
from qcfuse_eval.quality.report import write_results
from qcfuse_eval.quality.summary import Line, Tolerance
from qcfuse_eval.quality.trials import Conditions, TrialRunner
from qcfuse_eval.quality.variants import CONTROLS, Variant, variants

NEIGHBOURS_METHOD = "fusionrag-neighbours"
_NEIGHBOURS, _MAX_TOKENS = 3, 1024


@dataclass(frozen=True, kw_only=True)
class FusionRag(QueryAttention):
    """FusionRAG with its offline step: each passage is encoded behind the passages that are most like it.

    Its KV then holds something of their text, whoever may see them, so only an evaluation offers this method.
    """

    primers: Path
    """A JSON file that maps the hash of each passage's tokens to its neighbours' tokens."""

    @cached_property
    def _by_passage(self) -> dict[str, list[int]]:
        return json.loads(self.primers.read_bytes())

    def primer_for(self, tokens: Sequence[int]) -> Sequence[int]:
        return self._by_passage.get(digest(tokens), ())


def with_neighbours(passages: Sequence[Passage], prompts: PromptBuilder, file: Path) -> FusionRag:
    """Make the method for a pool of passages, and save their neighbours in `file`, with the nearest last."""
    by_text = {render_passage(passage): prompts.chunk(passage, "").tokens for passage in passages}
    texts, tokens = list(by_text), list(by_text.values())
    vectors, primers = Embedder(DEFAULT_EMBEDDER, "cpu").documents(texts), {}
    for number, passage_tokens in enumerate(tokens):
        nearest = [i for i in np.argsort(vectors @ vectors[number]).tolist() if i != number][-_NEIGHBOURS:]
        primers[digest(passage_tokens)] = list(chain.from_iterable(tokens[i] for i in nearest))[-_MAX_TOKENS:]
    file.write_text(json.dumps(primers))
    settings: dict[str, Any] = {**settings_of(resolve_method("fusionrag")), "name": NEIGHBOURS_METHOD}
    return FusionRag(**settings, primers=file)


class Setup(NamedTuple):
    """What is evaluated. None leaves a setting to the store, and with no store a temporary one is made."""

    model: str | None
    store: Path | None
    engine: str
    device: str
    dtype: str | None
    kv_dtype: str | None = None


def run_evaluation(
    setup: Setup,
    data: Sequence[str],
    shape: TaskOptions,
    methods: Sequence[tuple[str, float | None]],
    conditions: Conditions,
    tolerance: Tolerance,
    out: Path,
) -> dict[str, list[Line]]:
    """Run what the journal in `out` lacks, write the report there, and return its summary."""
    methods = [(m, r) for name, r in methods for m in (registry.methods() if name == "all" else [name])]
    for name in dict(methods).keys() - {*CONTROLS, NEIGHBOURS_METHOD}:
        registry.resolve_method(name)
    with ExitStack() as stack:
        journal = stack.enter_context(open_journal(out))
        folder = StoreFolder(setup.store or stack.enter_context(TemporaryDirectory(prefix=".kv-", dir=out)))
        settings = folder.settings.overridden(model=setup.model, dtype=setup.dtype, kv_dtype=setup.kv_dtype)
        prompts = PromptBuilder(ModelSpec.find(settings.model))
        tasks = {name: load_task(name, shape, lambda text: len(prompts.text_tokens(text))) for name in data}
        examples, fitted = [example for task in tasks.values() for example in task], []
        if NEIGHBOURS_METHOD in dict(methods):
            passages = [passage for example in examples for passage in example.passages]
            fitted.append(with_neighbours(passages, prompts, out / "journal" / "neighbours.json"))

        # Memory tiers would favour whichever method goes last.
        runtime = Runtime.open(folder, settings, EngineChoice(setup.engine), setup.device, tiers=False)
        stack.enter_context(closing(runtime))
        runner = TrialRunner(runtime, journal, conditions)
        compared = variants(runtime.profile, methods, fitted)
        with runner.pool(examples):
            rows = run_all(runner, tasks, compared)
        described = {**runner.settings, "profile": asdict(runtime.profile), "data": data, **asdict(shape)}
        return write_results(out, rows, compared, described, tolerance)


def run_all(
    runner: TrialRunner, tasks: Mapping[str, Sequence[Example]], fused: Sequence[Variant]
) -> list[Row]:
    """Run every question. The data sets take turns, so that an interrupted run has covered them evenly."""
    questions = [(n, name, e) for name, examples in tasks.items() for n, e in enumerate(examples, 1)]
    rows: dict[str, list[Row]] = {name: [] for name in tasks}
    for number, name, example in track(sorted(questions, key=lambda q: q[0]), "Asking", enabled=True):
        about = {"data": name, "number": number, "question": example.question, "answers": example.answers}
        try:
            rows[name] += [about | row for row in runner.run(example, fused)]
        except RequestError as error:
            raise RequestError(f"{name}, question {number}: {error}") from error
    return [row for task_rows in rows.values() for row in task_rows]
