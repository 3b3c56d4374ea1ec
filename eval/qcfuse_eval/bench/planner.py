"""The service's TTFT under the planner, against always fusing and never, as reads slow down."""

from collections.abc import Sequence
from statistics import median
from time import perf_counter
from typing import Any

from fastapi.testclient import TestClient

from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.progress import track
from qcfuse.server.app import create_app
from qcfuse.server.service import Service
from qcfuse_eval.data.layouts import Example
from qcfuse_eval.machine import hardware
from qcfuse_eval.report import table

_SIDES = {"planned": {}, "never": {"method": "full"}, "always": {"on_miss": "inline"}}
_HOPELESS = 3
"""Where always fusing is this many times slower than never, one question is enough to show it."""


def measure_planner(
    service: Service, examples: Sequence[Example], ratio: float, slowdowns: Sequence[float]
) -> dict[str, Any]:
    """At a slowdown of n, reading a question's KV takes n times as long as its full prefill. 0 is no cap.

    The planner is told nothing, and at each new rate its request goes first.
    """
    engine = service.runtime.engine
    assert isinstance(engine, EmbeddedEngine)
    readers, cases = engine.chunks.cache.readers, []
    with TestClient(create_app(service, {}, 1, local=False)) as http:

        def ask(example: Example, side: str) -> tuple[float, dict[str, Any]]:
            body = {
                "messages": [{"role": "user", "content": example.question}],
                "documents": [{"title": passage.title, "text": passage.text} for passage in example.passages],
                "ratio": ratio,
                "max_tokens": 1,
            }
            started = perf_counter()
            reply = http.post("/v1/chat/completions", json=body | _SIDES[side]).raise_for_status()
            return 1000 * (perf_counter() - started), reply.json()["qcfuse"]["stats"]

        for example in examples:  # Encodes its passages, and then brings their anchors into memory.
            ask(example, "always"), ask(example, "always")
        full = [ask(example, "never") for example in examples]
        tokens_per_s = median(1000 * stats["context_tokens"] / ms for ms, stats in full)
        for slowdown in track(sorted(slowdowns), "Timing", enabled=True):
            readers.cap = tokens_per_s * engine.stored_geometry.token_bytes / slowdown if slowdown else None
            turns: dict[str, list[float]] = {side: [] for side in _SIDES}
            plans = []
            for example in examples:
                for side, own in turns.items():
                    if side != "always" or not own or own[0] < _HOPELESS * turns["never"][0]:
                        ms, stats = ask(example, side)
                        own.append(ms)
                        plans += [stats["plan"]] if side == "planned" else []
            shares = [plan["loaded"] / (plan["loaded"] + plan["computed"]) for plan in plans]
            medians = {f"{side}_ms": median(own) for side, own in turns.items()}
            over = medians["planned_ms"] / min(medians["never_ms"], medians["always_ms"])
            case = {"slowdown": slowdown, "bytes_per_s": readers.cap, "loaded": median(shares)}
            cases.append(case | medians | {"over_the_better": over})
    return {"model": service.runtime.spec.name, "hardware": hardware(engine.model.device), "cases": cases}


def describe(result: dict[str, Any]) -> str:
    columns = {"slowdown": "{:g}", "bytes/s": "{:,.0f}", "loaded": "{:.0%}"}
    columns |= {f"{side}, ms": "{:,.0f}" for side in _SIDES} | {"over the better": "{:.2f}x"}
    rows = [list(case.values()) for case in result["cases"]]
    return f"{result['model']} on {result['hardware']}: median TTFT\n\n{table(columns, rows)}"
