"""The commands that measure quality: `qcfuse eval`, `report`, `explain` and `trust`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_METHOD, check_number
from qcfuse.errors import RequestError
from qcfuse.utils.terminal import notice, show, writing

ANSWER_TOKENS = 32
_LONG_TOKENS, _THINKING_TOKENS = 256, 1024
_OUT = Path("results")
_TOLERANCES = {"kl": 0.1, "f1": 1.0, "rouge_l": 1.0}

Metric = Annotated[str, Option(help="What the tolerance is of: kl, f1 or rouge_l.")]
Tolerance = Annotated[
    float | None, Option(help="The mean loss to allow.  [default: 0.1 nats of KL, or 1 point]")
]
Results = Annotated[Path, Argument(help="The folder of a finished `qcfuse eval`.")]

_TRUST_TASKS = ("sample", "look-alikes", "edits", "tables", "tools", "german", "chinese")
_TRUST_OUT = Path("results/trust")
_TRUST_ANSWER_TOKENS = 16


def checked_tolerance(metric: str, tolerance: float | None) -> float:
    options.one_of(_TOLERANCES, metric, "metric")
    tolerance = _TOLERANCES[metric] if tolerance is None else tolerance
    check_number(tolerance, "tolerance", 0)
    return tolerance


def _method_ratio_pairs(methods: str, ratios: str | None) -> list[tuple[str, float | None]]:
    """Pair each method with each ratio, or only with the one after its @, as in epic@0.2 or epic@default."""
    pairs: list[tuple[str, float | None]] = []
    for name, _, suffix in (method.strip().partition("@") for method in methods.split(",")):
        given = None if suffix == "default" else suffix or ratios
        pairs += (
            [(name, None)] if given is None else [(name, r) for r in options.parse_ratios(given, "ratio")]
        )
    return pairs


def evaluate(
    data: Annotated[
        list[str],
        Argument(
            metavar="DATA...",
            help="Files; hotpotqa, 2wikimqa, musique or hf:PATH[:CONFIG[:SPLIT]]; "
            "or a task that comes with QCFuse: look-alikes, roles, edits, tables, tools, german, chinese, "
            "sample, multi-key, multi-value or variable-tracking.",
        ),
    ],
    model: options.Model = None,
    methods: Annotated[
        str,
        Option(
            help="NAME[:SETTING=VALUE...][@RATIO], with commas between, or all. full always runs. "
            "shuffled and no-context are the controls."
        ),
    ] = "qcfuse,qcfuse-paper,cacheblend,cacheblend:encoding=primed,shuffled,no-context",
    ratios: Annotated[
        str | None, Option(help="Shares of passage tokens to recompute.  [default: the model's]")
    ] = None,
    equal: Annotated[
        str, Option(help="ratio, or cost to read each ratio as the share of full prefill's rows to spend.")
    ] = "ratio",
    answers: Annotated[
        str, Option(help="free; short, to ask for a few words and stop after them; or long.")
    ] = "free",
    instruction: Annotated[
        str | None, Option(help="What asks for a short answer.  [default: in the data's language]")
    ] = None,
    opening: Annotated[
        str | None, Option(help="What a short answer begins with, before its quote.  [default: likewise]")
    ] = None,
    context: Annotated[
        str, Option(help="passages, or find to paste them into the prompt and have them found.")
    ] = "passages",
    metric: Metric = "kl",
    tolerance: Tolerance = None,
    limit: Annotated[int | None, Option(min=1, help="Questions of each data set.  [default: all]")] = None,
    out: Annotated[Path, Option(metavar="DIR", help="For the results. A run there resumes.")] = _OUT,
    _plugins: options.Plugins = None,
    context_tokens: Annotated[
        int | None, Option(min=1, help="Add other questions' passages, or drop distractors, to reach this.")
    ] = None,
    min_context_tokens: Annotated[
        int, Option(min=0, help="Ask only the questions whose own passages have this many tokens.")
    ] = 0,
    later_turns: Annotated[
        bool, Option("--later-turns", help="Ask only the questions that follow an answer in a chat.")
    ] = False,
    distractors: Annotated[
        int, Option(min=0, max=1000, help="Passages to add to a question in SQuAD's layout.")
    ] = 2,
    chunk_tokens: Annotated[
        int | None, Option(min=16, help="Cut the context into chunks of this size.  [default: by passage]")
    ] = None,
    tier: Annotated[str, Option(help="Where KV is read from: disk, or memory (the page cache).")] = "disk",
    max_tokens: Annotated[
        int | None, Option(min=1, help="The longest answer.  [default: 32; 256 if long; 1024 with --think]")
    ] = None,
    temperature: Annotated[float, Option(min=0, help="Every method samples with the same seed.")] = 0,
    think: Annotated[bool, Option("--think", help="Let a reasoning model think before it answers.")] = False,
    system: Annotated[str | None, Option(help="The system prompt. No method is charged for it.")] = None,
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
    pairs = _method_ratio_pairs(methods, ratios)
    options.one_of(("disk", "memory"), tier, "tier")
    options.one_of(("free", "short", "long"), answers, "kind of answers")
    options.one_of(("ratio", "cost"), equal, "measure to keep equal")
    options.one_of(("passages", "find"), context, "context")
    if (context, equal) == ("find", "cost"):
        raise RequestError("--equal cost needs passages that are given. Leave out --context find.")
    if think and answers == "short":
        raise RequestError(
            "A short answer is begun for the model, which leaves no room to think. Use free or long."
        )
    check_number(temperature, "--temperature", 0)
    max_tokens = max_tokens or (
        _THINKING_TOKENS if think else _LONG_TOKENS if answers == "long" else ANSWER_TOKENS
    )
    max_loss = checked_tolerance(metric, tolerance)
    from qcfuse_eval.data.datasets import TaskOptions
    from qcfuse_eval.quality import summary
    from qcfuse_eval.quality.evaluate import Setup, run_evaluation
    from qcfuse_eval.quality.trials import Conditions

    lines = run_evaluation(
        Setup(model, store, engine, device, dtype, kv_dtype),
        data,
        TaskOptions(limit, context_tokens, chunk_tokens, seed, distractors, min_context_tokens, later_turns),
        pairs,
        Conditions(
            max_tokens,
            system,
            tier,
            store is not None,
            answers,
            equal,
            context,
            instruction,
            opening,
            temperature,
            think,
        ),
        summary.Tolerance(metric, max_loss),
        out,
    )
    show(lines, (out / "report.md").read_text("utf-8"), as_json)
    notice(f"The results and plots are in {out}.")


def report(results: Results, as_json: options.Json = False) -> None:
    """Make an evaluation's tables and plots again from its stored answers, with no model."""
    from qcfuse_eval.quality.report import read_results, write_report

    with writing(results):
        lines = write_report(results, *read_results(results))
    show(lines, (results / "report.md").read_text("utf-8"), as_json)


def explain(
    results: Results,
    question: Annotated[int, Option(min=1, metavar="N", help="Its `number` in results.jsonl.")],
    data: Annotated[str | None, Option(help="As it was given to `eval`.  [default: the first]")] = None,
    method: Annotated[str | None, Option(help="As the report names it.  [default: the first]")] = None,
    store: Annotated[Path | None, Option(metavar="DIR", help="The store that `eval` was given.")] = None,
    _plugins: options.Plugins = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Show where one answer diverges from full prefill's, and which cached tokens may have caused that."""
    from qcfuse_eval.quality import explain

    result = explain.explain(results, question, data, method, store, device)
    show(result, explain.describe(result), as_json)


def _judged(summary: dict[str, list[dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """The default method's summary line for each task, with its verdict."""
    from qcfuse_eval.quality.scores import LOSES
    from qcfuse_eval.quality.summary import POOLED, fused_facts

    lines = {
        task: line | {"verdict": facts.verdict, "most_lost": facts.most_lost}
        for task, (_, line) in summary.items()
        for facts in [fused_facts(line)]
    }
    if POOLED in lines and any(line["verdict"] == LOSES for line in lines.values()):
        lines[POOLED]["verdict"] = LOSES  # Wins on one kind of prompt do not make up for another.
    return lines


def trust(
    data: Annotated[
        list[str] | None, Argument(metavar="[DATA]...", help="More questions, as `eval` takes them.")
    ] = None,
    model: options.Model = None,
    limit: Annotated[int, Option(min=1, help="Questions of each task.")] = 8,
    out: Annotated[
        Path, Option(metavar="DIR", help="For the full report. A run there resumes.")
    ] = _TRUST_OUT,
    store: Annotated[Path | None, Option(metavar="DIR", help="Use this store's calibration.")] = None,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Check in a few minutes, on several kinds of prompt, whether fusion loses answers on this model."""
    from qcfuse_eval.data.datasets import TaskOptions
    from qcfuse_eval.quality.evaluate import Setup, run_evaluation
    from qcfuse_eval.quality.report import markdown
    from qcfuse_eval.quality.scores import MAX_LOST
    from qcfuse_eval.quality.summary import Tolerance
    from qcfuse_eval.quality.trials import Conditions

    summary = run_evaluation(
        Setup(model, store, engine, device, dtype),
        [*_TRUST_TASKS, *(data or ())],
        TaskOptions(limit),
        [(DEFAULT_METHOD, None)],
        Conditions(_TRUST_ANSWER_TOKENS, None, "memory", keep_kv=False, answers="short"),
        Tolerance("kl", 0.1),
        out,
    )
    lines = _judged(summary)
    grid = [
        {
            "task": Path(task).name,
            "fused": f"{line['fused_questions']} of {line['questions']}",
            "right": f"{line['right']} of {line['questions']}",
            **{name: str(line[name]) for name in ("lost", "won")},
            "may lose": f"{max(line['most_lost'], 0):.0%}" if line["fused_kept"] + line["fused_lost"] else "",
            "KL": f"{line['kl'].value:.3f}",
            "speed-up": f"{line['speedup']:.1f}x",
            "verdict": line["verdict"],
        }
        for task, line in lines.items()
    ]
    key = (
        "Facts are lost and won against full prefill. These prompts are short, so they gain little speed.\n"
        '"May lose" is the greatest net loss that fits the fused questions, with 95% confidence.\n'
        f"To keep the facts it must be at most {MAX_LOST:.0%}. A higher --limit narrows it."
    )
    show(lines, f"{markdown(grid)}\n\n{key}\nEvery answer is in {out / 'results.jsonl'}.", as_json)
