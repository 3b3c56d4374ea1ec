"""`qcfuse eval`."""

from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import show
from qcfuse.progress import notice
from qcfuse.query import DEFAULT_RATIO
from qcfuse.store.folder import StoreFolder

ANSWER_TOKENS = 32
_OUT = Path("results")


def _pairs(methods: str, ratios: str) -> list[tuple[str, float]]:
    """Each method with each ratio, or with the one after its @."""
    parts = (method.strip().partition("@") for method in methods.split(","))
    return [(name, ratio) for name, _, own in parts for ratio in options.shares(own or ratios, "ratio")]


def evaluate(
    data: Annotated[
        list[str],
        Argument(
            metavar="DATA...",
            help="Files; hotpotqa, 2wikimqa, musique or hf:PATH[:CONFIG[:SPLIT]]; "
            "or multi-key, multi-value or variable-tracking.",
        ),
    ],
    model: options.Model = None,
    methods: Annotated[
        str, Option(help="NAME[:SETTING=VALUE...][@RATIO], with commas between, or all. full always runs.")
    ] = "qcfuse,qcfuse-paper,cacheblend",
    ratios: Annotated[str, Option(help="Shares of passage tokens to recompute.")] = str(DEFAULT_RATIO),
    limit: Annotated[int | None, Option(min=1, help="Questions of each data set.  [default: all]")] = None,
    out: Annotated[Path, Option(metavar="DIR", help="For the results. A run there resumes.")] = _OUT,
    _plugins: options.Plugins = None,
    context_tokens: Annotated[
        int | None, Option(min=1, help="Add other questions' passages, or drop the last, to reach this.")
    ] = None,
    chunk_tokens: Annotated[
        int | None, Option(min=16, help="Cut the context into chunks of this size.  [default: by passage]")
    ] = None,
    tier: Annotated[str, Option(help="Where KV is read from: disk, or memory (the page cache).")] = "disk",
    max_tokens: options.MaxTokens = ANSWER_TOKENS,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    seed: Annotated[int, Option(help="For generated tasks and added passages.")] = 0,
    store: Annotated[
        Path | None, Option(metavar="DIR", help="Use this store's profile, and keep the KV there.")
    ] = None,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    kv_dtype: options.KVDtype = None,
    as_json: options.Json = False,
) -> None:
    """Compare methods with full prefill, in quality and in time."""
    pairs = _pairs(methods, ratios)
    options.one_of(("disk", "memory"), tier, "tier")
    from qcfuse.methods import registry
    from qcfuse.models.spec import ModelSpec
    from qcfuse.prompt.builder import PromptBuilder
    from qcfuse.runtime import Runtime
    from qcfuse_eval.data.tasks import Shape, load_task
    from qcfuse_eval.quality.evaluate import report, run_all
    from qcfuse_eval.quality.journal import open_journal
    from qcfuse_eval.quality.trials import Conditions, TrialRunner, variants

    pairs = [(own, r) for name, r in pairs for own in (registry.methods() if name == "all" else [name])]
    for name, _ in pairs:
        registry.resolve_method(name)
    with ExitStack() as stack:
        journal = stack.enter_context(open_journal(out))
        folder = StoreFolder(store or stack.enter_context(TemporaryDirectory(prefix=".kv-", dir=out)))
        settings = folder.settings.overridden(model=model, dtype=dtype, kv_dtype=kv_dtype)
        prompts = PromptBuilder(ModelSpec.find(settings.model))
        shape = Shape(limit, context_tokens, chunk_tokens, seed)
        tasks = {name: load_task(name, shape, lambda text: len(prompts.text_tokens(text))) for name in data}

        runtime = Runtime(folder, settings, engine, device)
        stack.enter_context(closing(runtime))
        conditions = Conditions(max_tokens, system, tier, keep_kv=store is not None)
        runner, fused = TrialRunner(runtime, journal, conditions), variants(runtime, pairs)
        rows = run_all(runner, tasks, fused)
        summary = report(out, rows, fused, {**runner.settings, "data": data, **asdict(shape)})
    show(summary, (out / "report.md").read_text("utf-8"), as_json)
    notice(f"The results and plots are in {out}.")
