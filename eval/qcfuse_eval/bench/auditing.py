"""How much audits slow down the requests around them."""

import time
from itertools import cycle, islice
from statistics import median
from typing import Annotated

from typer import Option

from qcfuse import cli_options as options
from qcfuse.config import check_number
from qcfuse.example import Example
from qcfuse.utils.terminal import track
from qcfuse_eval.bench.harness import AnyEngine, Report, model_report
from qcfuse_eval.data.datasets import load_or_sample
from qcfuse_eval.tables import table


def measure(
    target: AnyEngine,
    data: options.Data = None,
    limit: options.Limit = 5,
    audit_rate: Annotated[float, Option(metavar="SHARE", help="The share that is audited.")] = 0.05,
    block: Annotated[int, Option(min=1, help="Requests in each of four blocks, two of them audited.")] = 20,
    pause: Annotated[
        float, Option(metavar="SECONDS", help="Between requests. Audits start after 0.25.")
    ] = 0.3,
    ratio: options.Ratio = None,
) -> Report:
    check_number(audit_rate, "--audit-rate", 0.001, 1)
    check_number(pause, "--pause", 0)
    check_number(ratio or 0, "ratio", 0, 1)
    examples, times = load_or_sample(data)[:limit], {0.0: list[float](), audit_rate: []}
    with target.service(ratio) as (service, ask):

        def ttft_ms(example: Example) -> float:
            time.sleep(pause)
            return ask(example, max_tokens=4, on_miss="inline")["ttft_ms"]

        for example in examples * 2:  # Encodes its passages, and then brings their anchors into memory.
            ttft_ms(example)
        for share in track([0.0, audit_rate, audit_rate, 0.0], "Timing", enabled=True):
            service.auditor.rate = share
            while not share and service.metrics.total("audit_waiting"):
                time.sleep(0.05)
            times[share] += map(ttft_ms, islice(cycle(examples), block))
    sides = [
        {
            "audit_rate": share,
            "requests": len(samples),
            "median_ms": median(samples),
            "worst_ms": max(samples),
        }
        for share, samples in times.items()
    ]
    rise = sides[1]["median_ms"] / sides[0]["median_ms"] - 1
    audits = int(service.metrics.total("audit_divergence_count"))
    columns = {"audited": "{:.0%}", "requests": "{:d}", "median TTFT, ms": "{:,.0f}", "worst, ms": "{:,.0f}"}
    return model_report(
        service.runtime,
        f"ratio {service.ratio}",
        {"ratio": service.ratio, "sides": sides, "rise": rise, "audits": audits},
        table(columns, map(dict.values, sides)),
        f"With {audits} audits, the median changed by {rise:+.1%}.",
    )
