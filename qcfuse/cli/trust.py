"""`qcfuse trust`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import show
from qcfuse.config import DEFAULT_METHOD

_SUITE = ("sample", "look-alikes", "edits", "tables", "tools", "german", "chinese")
_OUT = Path("results/trust")
_ANSWER_TOKENS = 16


def _judged(summary: dict[str, list[dict[str, Any]]]) -> dict[str, dict[str, Any]]:
    """The default's line for each task, with its verdict."""
    from qcfuse_eval.quality.summary import POOLED, fused_facts
    from qcfuse_eval.quality.verdict import LOSES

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
    out: Annotated[Path, Option(metavar="DIR", help="For the full report. A run there resumes.")] = _OUT,
    store: Annotated[Path | None, Option(metavar="DIR", help="Use this store's calibration.")] = None,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """See in a few minutes whether the default loses a model's answers, on any kind of prompt."""
    from qcfuse_eval.data.tasks import Shape
    from qcfuse_eval.quality.evaluate import Setup, evaluation
    from qcfuse_eval.quality.summary import Tolerance
    from qcfuse_eval.quality.tables import markdown
    from qcfuse_eval.quality.trials import Conditions
    from qcfuse_eval.quality.verdict import MOST_LOST

    summary = evaluation(
        Setup(model, store, engine, device, dtype),
        [*_SUITE, *(data or ())],
        Shape(limit),
        [(DEFAULT_METHOD, None)],
        Conditions(_ANSWER_TOKENS, None, "memory", keep_kv=False, answers="short"),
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
        f"To keep the facts it must be at most {MOST_LOST:.0%}. A higher --limit narrows it."
    )
    show(lines, f"{markdown(grid)}\n\n{key}\nEvery answer is in {out / 'results.jsonl'}.", as_json)
