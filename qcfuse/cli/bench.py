"""`qcfuse bench`."""

import os
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from typer import Option

from qcfuse.cli import (
    bench_cache,
    bench_decode,
    bench_index,
    bench_kernel,
    bench_prefix,
    bench_scale,
    bench_ttft,
    options,
)
from qcfuse.cli.output import print_json
from qcfuse.config import Settings
from qcfuse.errors import EngineError, RequestError
from qcfuse.query import DEFAULT_METHOD, DEFAULT_RATIO, check_number

app = typer.Typer(help="Measure speed.", no_args_is_help=True)
app.command()(bench_ttft.ttft)
app.command()(bench_kernel.kernel)
app.command()(bench_scale.scale)
app.command()(bench_cache.cache)
app.command()(bench_decode.decode)
app.command()(bench_index.index)
app.command()(bench_prefix.prefix)


@app.command()
def serve(
    data: options.Data = None,
    limit: Annotated[int, Option(min=1, help="Questions for each side, at each hit rate.")] = 8,
    clients: Annotated[int, Option(min=1, help="Requests at a time.")] = 4,
    hits: Annotated[str, Option(help="Percentages of passages that are cached.")] = "0,50,70,100",
    turns: Annotated[int, Option(min=0, help="The length of the chat that is timed last.")] = 10,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 16,
    method: options.Method = DEFAULT_METHOD,
    ratio: options.TimedRatio = DEFAULT_RATIO,
    _plugins: options.Plugins = None,
    url: Annotated[
        str | None, Option(help="Use this running service, with $OPENAI_API_KEY if it is set.")
    ] = None,
    model: Annotated[str, Option(help="A hub name or a folder.")] = Settings.model,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "auto",
    as_json: options.Json = False,
) -> None:
    """Time the service under concurrent clients, fused against unfused."""
    check_number(ratio, "ratio", 0, 1)
    if not all(part.strip().isdecimal() and int(part) <= 100 for part in hits.split(",")):
        raise RequestError(f"--hits is {hits!r}. Give whole percentages, such as 0,50,100.")
    if method == "full":
        raise RequestError("Method 'full' is the unfused side. Choose another for the fused one.")
    import httpx

    from qcfuse_eval.bench.local_service import local_service
    from qcfuse_eval.bench.serving import Load, describe
    from qcfuse_eval.data.datasets import load_examples, sample_examples

    examples = load_examples(data) if data else sample_examples()
    key = os.environ.get("OPENAI_API_KEY") if url else None
    with ExitStack() as stack:
        if url is None:
            store = stack.enter_context(TemporaryDirectory(prefix=".qcfuse-bench-", dir="."))
            arguments = ["--store", store, "--model", model, "--engine", engine, "--device", device]
            url = stack.enter_context(local_service([*arguments, "--dtype", dtype, "--max-queue", clients]))
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            http = stack.enter_context(
                httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False)
            )
            served = http.get("/v1/models").raise_for_status().json()["data"][0]["id"]
            load = Load(http, method, ratio, max_tokens)
            rows = load.hit_rates(examples[:limit], [int(part) / 100 for part in hits.split(",")], clients)
            chat = load.chat(examples, turns)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EngineError(f"The service at {url} does not answer: {error}") from error
    result = {
        "model": served,
        "method": method,
        "ratio": ratio,
        "clients": clients,
        "hit_rates": rows,
        "chat": chat,
    }
    if as_json:
        print_json(result)
    else:
        print(describe(result))
