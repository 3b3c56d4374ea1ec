"""What audits cost the requests around them."""

import time
from collections.abc import Sequence
from itertools import cycle, islice
from statistics import median
from typing import Any

from fastapi.testclient import TestClient

from qcfuse.progress import track
from qcfuse.server.app import create_app
from qcfuse.server.service import Service
from qcfuse_eval.data.layouts import Example
from qcfuse_eval.machine import hardware
from qcfuse_eval.report import table

Json = dict[str, Any]

_MAX_TOKENS = 4


def measure_audits(
    service: Service, examples: Sequence[Example], rate: float, block: int, pause_s: float
) -> Json:
    """Four blocks of so many requests on one service: without audits, with them twice, and without again."""
    times: dict[float, list[float]] = {0.0: [], rate: []}
    with TestClient(create_app(service, {}, 1, local=False)) as http:

        def ask(example: Example) -> float:
            body = {
                "messages": [{"role": "user", "content": example.question}],
                "documents": [{"title": passage.title, "text": passage.text} for passage in example.passages],
                "max_tokens": _MAX_TOKENS,
                "on_miss": "inline",
            }
            time.sleep(pause_s)
            reply = http.post("/v1/chat/completions", json=body).raise_for_status()
            return reply.json()["qcfuse"]["stats"]["ttft_ms"]

        for example in [*examples] * 2:  # Encodes its passages, and then brings their anchors into memory.
            ask(example)
        for share in track([0.0, rate, rate, 0.0], "Timing", enabled=True):
            service.auditor.rate = share
            while not share and service.metrics.total("audit_waiting"):
                time.sleep(0.05)
            times[share] += map(ask, islice(cycle(examples), block))
    sides = [
        {"audit_rate": share, "requests": len(own), "median_ms": median(own), "worst_ms": max(own)}
        for share, own in times.items()
    ]
    return {
        "model": service.runtime.spec.name,
        "hardware": hardware(service.runtime.device),
        "ratio": service.ratio,
        "sides": sides,
        "rise": sides[1]["median_ms"] / sides[0]["median_ms"] - 1,
        "audits": int(service.metrics.total("audit_divergence_count")),
    }


def describe(result: Json) -> str:
    columns = {"audited": "{:.0%}", "requests": "{:d}", "median TTFT, ms": "{:,.0f}", "worst, ms": "{:,.0f}"}
    title = f"{result['model']} on {result['hardware']}, at ratio {result['ratio']}"
    rows = table(columns, [list(side.values()) for side in result["sides"]])
    return (
        f"{title}\n\n{rows}\n\nWith {result['audits']} audits, the median changed by {result['rise']:+.1%}."
    )
