"""`qcfuse bench prefix`."""

from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

import qcfuse
from qcfuse.cli import options
from qcfuse.cli.output import print_json
from qcfuse.config import Settings
from qcfuse.errors import RequestError
from qcfuse.query import DEFAULT_RATIO, check_number


def prefix(
    lengths: Annotated[str, Option(help="Context lengths, in tokens.")] = "512,1024,2048",
    repeats: Annotated[int, Option(min=1, help="Timed runs of each case.")] = 3,
    model: Annotated[str, Option(help="A hub name or a folder.")] = Settings.model,
    ratio: options.TimedRatio = DEFAULT_RATIO,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "auto",
    as_json: options.Json = False,
) -> None:
    """Time the first token against prompt length: with no cache, a prefix cache, and fusion."""
    check_number(ratio, "ratio", 0, 1)
    if len(tokens := sorted(options.whole_numbers(lengths, "--lengths"))) < 2:
        raise RequestError(f"--lengths is {lengths!r}. Give two or more whole numbers, such as 512,1024.")
    from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype
    from qcfuse_eval.bench.prefix import describe, measure_prefix

    spec = ModelSpec.find(model)
    token_bytes = spec.geometry(choose_dtype(dtype, choose_device(device), spec)).token_bytes
    room = token_bytes * (3 * tokens[-1] + 2048)  # Both orders of the longest prompt, and some to spare.
    with (
        TemporaryDirectory(prefix=".qcfuse-bench-", dir=".") as store,
        qcfuse.QCFuse(model, store, engine, device, dtype, prefix_budget=room) as rag,
    ):
        result = measure_prefix(rag, tokens, ratio, repeats)
    if as_json:
        print_json(result)
    else:
        print(describe(result))
