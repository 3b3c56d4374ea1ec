"""`qcfuse bench`. Each command checks its arguments, and only then imports what it measures."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from qcfuse.cli import bench_search, bench_service, bench_ttft, options
from qcfuse.cli.output import show, writing
from qcfuse.config import Settings, parse_size
from qcfuse.errors import EngineError, RequestError
from qcfuse.query import DEFAULT_METHOD, DEFAULT_RATIO, check_number

_GENERATED = "generated"
_TINY = "A hub name or a folder.  [default: a tiny random model]"

app = Typer(help="Measure speed.", no_args_is_help=True)
app.command()(bench_ttft.ttft)
app.command()(bench_search.search)
app.command()(bench_search.recall)
app.command()(bench_service.upload)
app.command()(bench_service.audit)
app.command()(bench_service.plugin)


@app.command()
def kernel(
    keys: Annotated[
        str | None, Option(help="Prompt lengths.  [default: 8192,16384,32768, or on a CPU 1024,2048]")
    ] = None,
    ratio: options.TimedRatio = DEFAULT_RATIO,
    heads: Annotated[int, Option(min=1, help="Query heads.")] = 32,
    kv_heads: Annotated[int, Option(min=1, help="KV heads.")] = 8,
    head_size: Annotated[int, Option(min=8, max=256, help="Their size.")] = 128,
    peers: Annotated[str, Option(help="Masked SDPA, and FlexAttention, which compiles first.")] = "sdpa,flex",
    device: options.Device = "auto",
    dtype: Annotated[str | None, Option(help="[default: bfloat16, or on a CPU float32]")] = None,
    as_json: options.Json = False,
) -> None:
    """Time the attention kernel against masked SDPA and FlexAttention, on the same rows."""
    lengths = options.whole_numbers(keys, "--keys") if keys else None
    if heads % kv_heads:
        raise RequestError(f"{heads} heads cannot share {kv_heads} KV heads evenly. Give a multiple.")
    from qcfuse_eval.bench.kernels import PEERS, describe, measure_kernel

    names = [options.one_of(PEERS, name.strip(), "peer") for name in peers.split(",")]
    result = measure_kernel(lengths, ratio, (heads, kv_heads, head_size), names, device, dtype)
    show(result, describe(result), as_json)


@app.command()
def load(
    shape: Annotated[str, Option(help="A model's shape. It needs no weights.")] = "Llama-3.1-8B",
    context_tokens: Annotated[int, Option(min=1, help="Passage tokens, in chunks of 400.")] = 8000,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each side.")] = 5,
    device: options.Device = "auto",
    kv_dtype: Annotated[str, Option(help="Stored KV: bfloat16, float16 or int8.")] = "auto",
    as_json: options.Json = False,
) -> None:
    """Time the host's share of a request from each tier, beside plain reads of the same bytes."""
    from qcfuse.models.spec import choose_device
    from qcfuse_eval.bench import scratch_folder
    from qcfuse_eval.bench.load import describe, measure_load

    with scratch_folder() as scratch:
        result = measure_load(Path(scratch), shape, context_tokens, choose_device(device), kv_dtype, repeats)
    show(result, describe(result), as_json)


@app.command()
def planner(
    data: options.Data = None,
    limit: options.Limit = 5,
    slowdowns: Annotated[
        str, Option(help="The time that reads take, in percent of a full prefill's.")
    ] = "25,50,100,200,500,2000",
    model: options.TimedModel = Settings.model,
    ratio: options.TimedRatio = DEFAULT_RATIO,
    device: options.Device = "auto",
    dtype: options.TimedDtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Time the service with its reads capped: planned, always fused, and never fused."""
    caps = [0, *(percent / 100 for percent in options.whole_numbers(slowdowns, "--slowdowns"))]
    examples = options.examples(data)[:limit]
    from qcfuse.server.service import Service
    from qcfuse_eval.bench.planner import describe, measure_planner
    from qcfuse_eval.bench.running import open_runtime

    opening = open_runtime(None, device, model=model, dtype=dtype, cpu_budget=0, device_budget=0)
    with ExitStack() as stack:
        service = Service(lambda: stack.enter_context(opening), embedded=True, running=1)
        result = measure_planner(service, examples, ratio, caps)
    show(result, describe(result), as_json)


@app.command()
def find(
    data: options.Data = None,
    limit: options.Limit = 30,
    known: Annotated[int, Option(min=0, help="How many other passages are known.")] = 100_000,
    model: options.TimedModel = Settings.model,
    ratio: options.TimedRatio = DEFAULT_RATIO,
    device: options.Device = "auto",
    dtype: options.TimedDtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Compare passages that are found in a prompt with the same ones given as documents."""
    examples = options.examples(data, answered=True)[:limit]
    from qcfuse_eval.bench.finding import describe, measure_finding
    from qcfuse_eval.bench.running import open_runtime

    with open_runtime(None, device, model=model, dtype=dtype) as runtime:
        result = measure_finding(runtime, examples, ratio, known)
    show(result, describe(result), as_json)


@app.command()
def scale(
    chunks: Annotated[int, Option(min=1, help="The size of the small store.")] = 1000,
    largest: Annotated[int, Option(min=1, help="The size of the store that has little KV.")] = 200_000,
    limit: options.Limit = 200,
    embedder: options.Embedder = None,
    as_json: options.Json = False,
) -> None:
    """Time retrieval and the first token on a tiny model, as the store grows."""
    from qcfuse_eval.bench import scratch_folder
    from qcfuse_eval.bench.scale import describe, measure_scale

    with scratch_folder() as scratch:
        result = measure_scale(Path(scratch), chunks, largest, limit, embedder)
    show(result, describe(result), as_json)


@app.command()
def cache(
    trace: Annotated[
        str, Argument(metavar="TRACE", help=f"A file in Mooncake's format, or the word {_GENERATED}.")
    ],
    policies: Annotated[
        str, Option(help="With commas between. The word ablations adds SAECache less each learned part.")
    ] = "lru,lfu,lpc,saecache,belady",
    capacity: Annotated[str, Option(metavar="BLOCKS", help="One or more.")] = "2000,5000,10000,20000",
    block_tokens: Annotated[int, Option(min=1, help="The size of the trace's blocks.")] = 512,
    sessions: Annotated[int, Option(min=1, help="How many to generate.")] = 4000,
    seed: Annotated[int, Option(help="For generated traffic.")] = 0,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Replay traffic through the eviction policies, and compare their hit rates."""
    capacities = options.whole_numbers(capacity, "--capacity")
    from qcfuse_eval.bench import replay, traffic

    names = [part.strip() for part in policies.split(",")]
    names = [own for name in names for own in (replay.ABLATIONS if name == "ablations" else [name])]
    names = [options.one_of(replay.NAMES, name, "policy") for name in dict.fromkeys(names)]
    if trace == _GENERATED:
        label, visits = "Generated RAG, chat and agent traffic", traffic.generate_traffic(sessions, seed)
    else:
        label, visits = Path(trace).name, traffic.read_trace(Path(trace), block_tokens)
    result = {"traffic": label, **replay.compare(visits, names, capacities)}
    show(result, replay.describe(result), as_json)
    if plot:
        from qcfuse_eval.plots import plot_hit_rates

        with writing(plot):
            plot_hit_rates(result, plot)


@app.command()
def decode(
    data: options.Data = None,
    limit: options.Limit = 10,
    kv_budgets: Annotated[str, Option(help="Shares of the prompt's KV to keep, or nothing.")] = "0.5,0.2",
    max_tokens: Annotated[int, Option(min=2, help="The longest answer.")] = 32,
    stock: Annotated[bool, Option(help="Time stock Transformers too.")] = True,
    model: options.TimedModel = Settings.model,
    method: options.Method = DEFAULT_METHOD,
    device: options.Device = "auto",
    dtype: options.TimedDtype = "auto",
    store: options.KeptStore = None,
    as_json: options.Json = False,
) -> None:
    """Compare decoding with stock Transformers', and within KV budgets (H2O)."""
    shares = options.shares(kv_budgets, "KV budget") if kv_budgets else []
    examples = options.examples(data)[:limit]
    from qcfuse_eval.bench.decoding import describe, measure_decoding
    from qcfuse_eval.bench.running import open_runtime

    with open_runtime(store, device, model=model, dtype=dtype) as runtime:
        result = measure_decoding(runtime, examples, method, shares, max_tokens, stock)
    show(result, describe(result), as_json)


@app.command()
def index(
    size: Annotated[str, Option("--size", metavar="SIZE", help="The smaller amount of text.")] = "1MB",
    model: Annotated[str | None, Option(help=_TINY)] = None,
    embedder: Annotated[str | None, Option(help=_TINY)] = None,
    as_json: options.Json = False,
) -> None:
    """Time indexing, and take its peak memory, for some text and for ten times as much."""
    smaller = parse_size(size, "size")
    check_number(smaller, "size", 1, whole=True)
    from qcfuse_eval.bench.indexing import describe, measure_indexing

    result = measure_indexing([smaller, 10 * smaller], model, embedder)
    show(result, describe(result), as_json)


@app.command()
def prefix(
    lengths: Annotated[str, Option(help="Context lengths, in tokens.")] = "512,1024,2048",
    repeats: Annotated[int, Option(min=1, help="Timed runs of each case.")] = 3,
    model: options.TimedModel = Settings.model,
    ratio: options.TimedRatio = DEFAULT_RATIO,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.TimedDtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Time the first token against prompt length: with no cache, a prefix cache, and fusion."""
    if len(tokens := sorted(options.whole_numbers(lengths, "--lengths"))) < 2:
        raise RequestError(f"--lengths is {lengths!r}. Give two or more whole numbers, such as 512,1024.")
    from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype
    from qcfuse_eval.bench.prefix import describe, measure_prefix
    from qcfuse_eval.bench.running import open_runtime

    spec = ModelSpec.find(model)
    token_bytes = spec.geometry(choose_dtype(dtype, choose_device(device), spec)).token_bytes
    room = token_bytes * (3 * tokens[-1] + 2048)  # Both orders of the longest prompt, and some to spare.
    with open_runtime(None, device, engine, model=model, dtype=dtype, prefix_budget=room) as runtime:
        result = measure_prefix(runtime, tokens, ratio, repeats)
    show(result, describe(result), as_json)


@app.command()
def serve(
    data: options.Data = None,
    limit: Annotated[int, Option(min=1, help="Questions for each side, at each hit rate.")] = 8,
    clients: Annotated[int, Option(min=1, help="Requests at a time.")] = 4,
    hits: Annotated[str, Option(help="Percentages of passages that are cached.")] = "0,50,70,100",
    turns: Annotated[int, Option(min=0, help="The length of the chat that is timed last.")] = 10,
    max_tokens: options.MaxTokens = 16,
    method: options.Method = DEFAULT_METHOD,
    ratio: options.TimedRatio = DEFAULT_RATIO,
    _plugins: options.Plugins = None,
    url: Annotated[
        str | None, Option(help="Use this running service, with $OPENAI_API_KEY if it is set.")
    ] = None,
    model: options.TimedModel = Settings.model,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.TimedDtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Time the service under concurrent clients, fused against unfused."""
    if not all(part.strip().isdecimal() and int(part) <= 100 for part in hits.split(",")):
        raise RequestError(f"--hits is {hits!r}. Give whole percentages, such as 0,50,100.")
    if method == "full":
        raise RequestError("Method 'full' is the unfused side. Choose another for the fused one.")
    examples, rates = options.examples(data), [int(part) / 100 for part in hits.split(",")]
    import httpx

    from qcfuse_eval.bench import scratch_folder
    from qcfuse_eval.bench.local_service import local_service
    from qcfuse_eval.bench.serving import Load, describe

    key = os.environ.get("OPENAI_API_KEY") if url else None
    with ExitStack() as stack:
        if url is None:
            store = stack.enter_context(scratch_folder())
            arguments = ["--store", store, "--model", model, "--engine", engine, "--device", device]
            arguments += ["--dtype", dtype, "--max-queue", str(clients), "--log-level", "warning"]
            url = stack.enter_context(local_service(arguments))
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            with httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as http:
                result = Load(http, method, ratio, max_tokens, clients).measure(examples, limit, rates, turns)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EngineError(f"The service at {url} does not answer: {error}") from error
    show(result, describe(result), as_json)
