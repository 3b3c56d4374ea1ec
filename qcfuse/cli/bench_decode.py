"""`qcfuse bench decode`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

import qcfuse
from qcfuse.cli import options
from qcfuse.cli.output import print_json
from qcfuse.config import Settings
from qcfuse.query import DEFAULT_METHOD


def decode(
    data: options.Data = None,
    limit: Annotated[int, Option(min=1, help="How many questions.")] = 10,
    kv_budgets: Annotated[str, Option(help="Shares of the prompt's KV to keep, or nothing.")] = "0.5,0.2",
    max_tokens: Annotated[int, Option(min=2, help="The longest answer.")] = 32,
    stock: Annotated[bool, Option(help="Time stock Transformers too.")] = True,
    model: Annotated[str, Option(help="A hub name or a folder.")] = Settings.model,
    method: options.Method = DEFAULT_METHOD,
    device: options.Device = "auto",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "auto",
    store: options.KeptStore = None,
    as_json: options.Json = False,
) -> None:
    """Compare decoding with stock Transformers', and within KV budgets (H2O)."""
    shares = options.shares(kv_budgets, "KV budget") if kv_budgets else []
    from qcfuse_eval.data.datasets import load_examples, sample_examples

    examples = (load_examples(data) if data else sample_examples())[:limit]

    from qcfuse_eval.bench.decoding import describe, measure_decoding

    with (
        TemporaryDirectory(prefix=".qcfuse-bench-", dir=".") as scratch,
        qcfuse.QCFuse(model, store or Path(scratch), device=device, dtype=dtype) as rag,
    ):
        result = measure_decoding(rag, examples, method, shares, max_tokens, stock)
    if as_json:
        print_json(result)
    else:
        print(describe(result))
