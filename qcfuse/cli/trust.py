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
_MOST_LOST = 0.03


def _verdict(line: dict[str, Any]) -> str:
    """On so few questions, one fact either way is chance."""
    if line["stale"] or line["lost"] - line["won"] > max(1, _MOST_LOST * line["questions"]):
        return "loses facts"
    return "keeps the facts" if line["right"] + line["lost"] - line["won"] else "full prefill fails too"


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
    """See in a few minutes whether the default keeps a model's answers, on every kind of prompt."""
    from qcfuse_eval.data.tasks import Shape
    from qcfuse_eval.quality.evaluate import Setup, evaluation
    from qcfuse_eval.quality.summary import Tolerance
    from qcfuse_eval.quality.tables import markdown
    from qcfuse_eval.quality.trials import Conditions

    summary = evaluation(
        Setup(model, store, engine, device, dtype),
        [*_SUITE, *(data or ())],
        Shape(limit),
        [(DEFAULT_METHOD, None)],
        Conditions(_ANSWER_TOKENS, None, "memory", keep_kv=False, answers="short"),
        Tolerance("kl", 0.1),
        out,
    )
    lines: dict[str, dict[str, Any]] = {
        task: fused | {"verdict": _verdict(fused)} for task, (_, fused) in summary.items()
    }
    grid = [
        {
            "task": Path(task).name,
            "right": f"{line['right']} of {line['questions']}",
            **{name: str(line[name]) for name in ("lost", "won")},
            "KL": f"{line['kl'].value:.3f}",
            "not fused": f"{line['unfused']:.0%}",
            "speed-up": f"{line['speedup']:.1f}x",
            "verdict": line["verdict"],
        }
        for task, line in lines.items()
    ]
    key = "Facts are lost and won against full prefill. These prompts are short, so they gain little speed."
    show(lines, f"{markdown(grid)}\n\n{key}\nEvery answer is in {out / 'results.jsonl'}.", as_json)
