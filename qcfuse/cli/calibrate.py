"""`qcfuse calibrate`."""

import random
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Option

from qcfuse import cli_options as options
from qcfuse.cli.evaluate import ANSWER_TOKENS, Metric, checked_tolerance
from qcfuse.config import DEFAULT_TENANT
from qcfuse.errors import RequestError
from qcfuse.query import check_tenant
from qcfuse.rag.files import absolute_paths
from qcfuse.store.folder import StoreFolder
from qcfuse.utils.files import make_folder
from qcfuse.utils.terminal import notice, show

if TYPE_CHECKING:
    from qcfuse.example import Example
    from qcfuse.runtime import Runtime
    from qcfuse.types import Source

_PROFILED_QUESTIONS = 4
"""How many questions are profiled when the critical layer is known, and the profile is only for the plot."""


def _sample_passages(runtime: "Runtime", roots: list[Path], tenant: str | None) -> list["Source"]:
    from qcfuse.calibration.data import MIN_PASSAGES
    from qcfuse.rag import sampling
    from qcfuse_eval.data.sample import CORPUS

    if not roots:
        if tenant:
            runtime.corpus.catalogue.require_documents(tenant)
        stored = sampling.from_store(runtime.corpus.catalogue, tenant or DEFAULT_TENANT)
        if tenant or len({passage.text for passage in stored}) >= MIN_PASSAGES:
            return stored
        notice(
            "The store has too few chunks of its own, so the sample corpus is used. --text names other text."
        )
    return sampling.from_files(roots or [CORPUS], lambda part: len(runtime.prompts.text_tokens(part)))


def _training_examples(path: Path, limit: int, checked: list["Example"]) -> list["Example"]:
    from qcfuse_eval.data.datasets import load_examples

    held_out = {example.question for example in checked}
    found = [
        item for item in load_examples(path, answered=True) if item.passages and item.question not in held_out
    ]
    if not found:
        raise RequestError(f"{path} has no question with passages, apart from those that --data checks on.")
    return random.Random(0).sample(found, min(limit, len(found)))


def calibrate(
    store: options.Store = options.STORE,
    text: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Documents to fit on.  [default: the store's]")
    ] = None,
    tenant: Annotated[str | None, Option(help="Fit on this tenant's documents.")] = None,
    questions: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Real questions, with their answers, to fit on too.")
    ] = None,
    prompts: Annotated[int, Option(min=1, help="Prompts to fit on, from the text and from each file.")] = 24,
    data: Annotated[
        Path | None, Option(metavar="FILE", help="Questions and answers to check on.  [default: made up]")
    ] = None,
    limit: options.Limit = 21,
    ratios: Annotated[
        str, Option(help="The ratios to try, from the lowest up.")
    ] = "0.1,0.125,0.15,0.2,0.25,0.3,0.4,0.6,0.8",
    metric: Metric = "kl",
    tolerance: Annotated[
        float | None,
        Option(
            help="The mean loss to allow.  [default: that of no correction at ratio 0.3; with --data or "
            "--metric, 0.1 nats of KL or 1 point]"
        ),
    ] = None,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    model: options.Model = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Fit the model's correction, find its critical layer and the lowest safe ratio, and save them."""
    candidates, max_loss = options.parse_ratios(ratios, "ratio"), checked_tolerance(metric, tolerance)
    if text and tenant:
        raise RequestError("Give --text or --tenant, not both.")
    roots, tenant = (
        absolute_paths(text or [], must_exist=True),
        None if tenant is None else check_tenant(tenant),
    )
    folder = StoreFolder(store)
    from qcfuse_eval.data.datasets import load_examples

    examples = load_examples(data, answered=True)[:limit] if data else []
    real = [item for path in questions or () for item in _training_examples(path, prompts, examples)]
    from qcfuse.calibration.calibrator import Calibrator
    from qcfuse.calibration.data import hold_out
    from qcfuse.engines.embedded.engine import EmbeddedEngine
    from qcfuse.model_profile import has_shipped_profile, remove_unused_corrections, save_profile
    from qcfuse.runtime import Runtime
    from qcfuse_eval.plots import plot_layers
    from qcfuse_eval.quality.calibration import TrialEvaluator
    from qcfuse_eval.quality.journal import open_journal
    from qcfuse_eval.quality.report import fidelity, markdown
    from qcfuse_eval.quality.summary import Tolerance
    from qcfuse_eval.quality.trials import TENANT, Conditions, TrialRunner

    with ExitStack() as stack:
        runtime = Runtime.open(
            folder, folder.settings.overridden(model=model, dtype=dtype), device=device, tiers=False
        )
        stack.enter_context(closing(runtime))
        to_fit, held_out = hold_out(_sample_passages(runtime, roots, tenant))
        with suppress(OSError):  # `open_journal` reports what is wrong with the folder.
            make_folder(out := folder.calibration)
        conditions = Conditions(1 if metric == "kl" else ANSWER_TOKENS, system, "memory", keep_kv=True)
        runner = TrialRunner(runtime, stack.enter_context(open_journal(out)), conditions)
        engine, evaluator = cast(EmbeddedEngine, runtime.engine), TrialEvaluator(runtime, runner, system)
        calibrator = Calibrator(engine, runtime.prompts, folder, evaluator, runtime.profile)
        stack.callback(remove_unused_corrections, folder, runtime.spec, calibrator.corrections)

        if not examples:
            examples = calibrator.questions(held_out, limit)
            examples = examples if metric == "kl" else calibrator.answered(examples)
        stack.callback(runtime.forget, [p for example in examples for p in example.passages], TENANT)
        choose_layer = data is not None or not has_shipped_profile(runtime.spec)
        shares = calibrator.profile_layers(examples if choose_layer else examples[:_PROFILED_QUESTIONS])
        if choose_layer:
            calibrator.choose_layer(examples, shares)
        plot_layers(shares, calibrator.profile.critical_layers, runtime.spec.name, out / "layers.png")
        calibrator.fit(to_fit, prompts, real)
        divergences = calibrator.keep_best_correction(examples)
        if tolerance is None and data is None and metric == "kl":
            metric, max_loss = "typical_kl", divergences["none"]
        ratio, lines = calibrator.choose_ratio(examples, candidates, Tolerance(metric, max_loss).allows)

        profile = calibrator.profile
        evidence = {
            "questions": len(examples),
            "metric": metric,
            "tolerance": max_loss,
            "layer_shares": shares,
        }
        evidence |= {"typical_kl_by_correction": divergences}
        path = save_profile(folder, runtime.spec, profile, evidence)
    summary = (
        f"{markdown(list(map(fidelity, lines)))}\n\nCritical layer {profile.critical_layers[0]}, ratio "
        f"{ratio:g}, {'with a' if profile.correction else 'with no'} correction.\n"
        f"Saved in {path}. The profile by layer is in {out / 'layers.png'}."
    )
    show({**asdict(profile), "ratio": ratio, **evidence, "lines": lines}, summary, as_json)
