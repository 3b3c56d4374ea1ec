"""`qcfuse bench cache`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import print_json, printable, writing
from qcfuse.errors import RequestError

_GENERATED = "generated"


def cache(
    trace: Annotated[
        str, Argument(metavar="TRACE", help=f"A file in Mooncake's format, or the word {_GENERATED}.")
    ],
    policies: Annotated[
        str, Option(help="With commas between. The word ablations adds SAECache less each learned part.")
    ] = "lru,lfu,saecache,belady",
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
    if unknown := [name for name in names if name not in replay.NAMES]:
        raise RequestError(f"There is no policy {unknown[0]!r}. Choose from {', '.join(replay.NAMES)}.")
    if trace == _GENERATED:
        label, visits = "Generated RAG, chat and agent traffic", traffic.generate_traffic(sessions, seed)
    else:
        label, visits = Path(trace).name, traffic.read_trace(Path(trace), block_tokens)
    result = {"traffic": label, **replay.compare(visits, list(dict.fromkeys(names)), capacities)}
    if as_json:
        print_json(result)
    else:
        print(printable(replay.describe(result)))
    if plot:
        from qcfuse_eval.plots import plot_hit_rates

        with writing(plot):
            plot_hit_rates(result, plot)
