"""`qcfuse calibrate`."""

import logging
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from qcfuse.cli import options
from qcfuse.cli.evaluate import ANSWER_TOKENS
from qcfuse.cli.output import show
from qcfuse.query import check_number
from qcfuse.store.folder import StoreFolder

log = logging.getLogger(__name__)

_TOLERANCES = {"kl": 0.1, "f1": 1.0, "rouge_l": 1.0}


def calibrate(
    store: options.Store = options.STORE,
    data: options.Data = None,
    limit: options.Limit = 30,
    ratios: Annotated[str, Option(help="The ratios to try, from the lowest up.")] = "0.1,0.2,0.3,0.4,0.6,0.8",
    metric: Annotated[str, Option(help="kl, f1 or rouge_l.")] = "kl",
    tolerance: Annotated[
        float | None, Option(help="The mean loss to allow.  [default: 0.1 nats of KL, or 1 point]")
    ] = None,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    model: options.Model = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Find the model's critical layer and the lowest safe ratio, and make them the store's defaults."""
    candidates = options.shares(ratios, "ratio")
    options.one_of(_TOLERANCES, metric, "metric")
    tolerance = _TOLERANCES[metric] if tolerance is None else tolerance
    check_number(tolerance, "tolerance", 0)
    folder = StoreFolder(store)
    examples = options.examples(data, answered=True)[:limit]
    from qcfuse.models.profile import Profile, save_profile
    from qcfuse.runtime import Runtime
    from qcfuse_eval.plots import plot_layers
    from qcfuse_eval.quality.calibration import critical_layer, layer_shares, sweep
    from qcfuse_eval.quality.journal import open_journal
    from qcfuse_eval.quality.tables import fidelity, markdown
    from qcfuse_eval.quality.trials import TENANT, Conditions, TrialRunner

    with ExitStack() as stack:
        runtime = Runtime(folder, folder.settings.overridden(model=model, dtype=dtype), device=device)
        stack.enter_context(closing(runtime))
        stack.callback(runtime.forget, [p for example in examples for p in example.passages], TENANT)
        out = folder.path / "calibration"
        conditions = Conditions(ANSWER_TOKENS, system, "memory", keep_kv=True)
        runner = TrialRunner(runtime, stack.enter_context(open_journal(out)), conditions)

        shares = layer_shares(runtime, runner, examples)
        runtime.profile = Profile((critical_layer(runtime, runner, examples, shares),))
        plot_layers(shares, runtime.profile.critical_layers, runtime.spec.name, out / "layers.png")
        ratio, lines = sweep(runtime, runner, examples, candidates, metric, tolerance)
        if ratio is None:
            log.warning("None of the ratios tried is within the tolerance, so the ratio is 1.")
        profile = replace(runtime.profile, ratio=1.0 if ratio is None else ratio)
        evidence = {"questions": len(examples), "metric": metric, "tolerance": tolerance}
        evidence |= {"layer_shares": shares}
        path = save_profile(folder, runtime.spec, profile, evidence)
    text = (
        f"{markdown(list(map(fidelity, lines)))}\n\nCritical layer {profile.critical_layers[0]}, ratio {profile.ratio:g}.\n"
        f"Saved in {path}. The profile by layer is in {out / 'layers.png'}."
    )
    show({**asdict(profile), **evidence, "lines": lines}, text, as_json)
