"""The service's TTFT under the planner, against always fusing and never, as reads slow down."""

from statistics import median
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_RATIO
from qcfuse.example import Example
from qcfuse.utils.terminal import track
from qcfuse_eval.bench.harness import Report, Target, model_report
from qcfuse_eval.data.datasets import load_or_sample
from qcfuse_eval.tables import table

_SIDES = {"planned": {}, "never": {"method": "full"}, "always": {"on_miss": "inline"}}
_HOPELESS = 3
"""Where always fusing is this many times slower than never, one question is enough to show it."""


def measure(
    target: Target,
    data: options.Data = None,
    limit: options.Limit = 5,
    slowdowns: Annotated[
        str, Option(help="The time that reads take, in percent of a full prefill's.")
    ] = "25,50,100,200,500,2000",
    ratio: options.TimedRatio = DEFAULT_RATIO,
) -> Report:
    """The planner is not told of the cap on reads, and goes first at each new one. Slowdown 0 is no cap."""
    caps = [0, *sorted(percent / 100 for percent in options.parse_ints(slowdowns, "--slowdowns"))]
    examples, cases = load_or_sample(data)[:limit], []
    with target.service(ratio, tiers=False) as (service, stats_of):

        def ask(example: Example, side: str) -> tuple[float, dict[str, Any]]:
            started, stats = perf_counter(), stats_of(example, max_tokens=1, **_SIDES[side])
            return 1000 * (perf_counter() - started), stats

        chunks = service.runtime.engine.chunks
        assert chunks
        for example in examples * 2:  # Encodes its passages, and then brings their anchors into memory.
            ask(example, "always")
        full, readers = [ask(example, "never") for example in examples], chunks.cache.readers
        tokens_per_s = median(1000 * stats["context_tokens"] / ms for ms, stats in full)
        for slowdown in track(caps, "Timing", enabled=True):
            readers.cap = tokens_per_s * chunks.kv_spec.token_bytes / slowdown if slowdown else None
            times: dict[str, list[float]] = {side: [] for side in _SIDES}
            plans = []
            for example in examples:
                for side, samples in times.items():
                    if side != "always" or not samples or samples[0] < _HOPELESS * times["never"][0]:
                        ms, stats = ask(example, side)
                        samples.append(ms)
                        plans += [stats["plan"]] if side == "planned" else []
            shares = [plan["loaded"] / (plan["loaded"] + plan["computed"]) for plan in plans]
            medians = {f"{side}_ms": median(samples) for side, samples in times.items()}
            over = medians["planned_ms"] / min(medians["never_ms"], medians["always_ms"])
            case = {"slowdown": slowdown, "bytes_per_s": readers.cap, "loaded": median(shares)}
            cases.append(case | medians | {"over_the_better": over})
    columns = {"slowdown": "{:g}", "bytes/s": "{:,.0f}", "loaded": "{:.0%}"}
    columns |= {f"{side}, ms": "{:,.0f}" for side in _SIDES} | {"over the better": "{:.2f}x"}
    return model_report(
        service.runtime, "median TTFT", {"cases": cases}, table(columns, map(dict.values, cases))
    )
