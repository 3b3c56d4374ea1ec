"""`qcfuse bench`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from qcfuse._query import DEFAULT_METHOD, DEFAULT_RATIO, check_number
from qcfuse.cli import options
from qcfuse.cli.output import print_json
from qcfuse.store.folder import Settings

app = typer.Typer(help="Measure speed.", no_args_is_help=True)

Data = Annotated[
    Path | None, Option(metavar="FILE", help="Questions with passages.  [default: the sample corpus]")
]


@app.command()
def ttft(
    data: Data = None,
    limit: Annotated[int, Option(min=1, help="How many questions.")] = 10,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each question, on each side.")] = 3,
    model: Annotated[str, Option(help="A hub name or a folder.")] = Settings.model,
    method: options.Method = DEFAULT_METHOD,
    ratio: options.Ratio = DEFAULT_RATIO,
    device: options.Device = "auto",
    dtype: Annotated[str, Option(help="Fusion's dtype. The baseline takes its own fastest.")] = "auto",
    store: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the KV here.  [default: a temporary folder]")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Time the first token against stock Transformers' prefill of the same tokens."""
    check_number(ratio, "ratio", 0, 1)
    from qcfuse_eval.datasets import load_examples, sample_examples

    examples = (load_examples(data) if data else sample_examples())[:limit]

    from qcfuse_eval.ttft import describe, measure_ttft

    result = measure_ttft(examples, model, method, ratio, repeats, device, dtype, store)
    if as_json:
        print_json(result)
    else:
        print(describe(result))
