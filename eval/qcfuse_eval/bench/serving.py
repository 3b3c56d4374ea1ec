"""The service under concurrent clients, fused against unfused."""

import json
import random
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter
from typing import Any

import httpx
import numpy as np

from qcfuse.errors import EngineError
from qcfuse.progress import track
from qcfuse_eval.data.layouts import Example

Json = dict[str, Any]


@dataclass(frozen=True)
class Timing:
    ttft_ms: float
    between_ms: list[float]
    text: str
    stats: Json


@dataclass
class Side:
    timings: list[Timing] = field(default_factory=list)
    seconds: float = 0.0

    def summary(self) -> Json:
        ttft = np.percentile([timing.ttft_ms for timing in self.timings], [50, 90, 99])
        between = [gap for timing in self.timings for gap in timing.between_ms]
        hits, misses = (sum(t.stats[name] for t in self.timings) for name in ("chunk_hits", "chunk_misses"))
        return {
            "ttft_ms": dict(zip(("p50", "p90", "p99"), ttft.tolist(), strict=True)),
            "between_tokens_ms": float(np.mean(between)) if between else 0.0,
            "requests_per_s": len(self.timings) / self.seconds,
            "chunk_hit_rate": hits / max(hits + misses, 1),
            "fused_share": float(np.mean([t.stats["method_used"] != "full" for t in self.timings])),
        }


class Load:
    """Times are the client's. It removes the KV of the passages that it is given."""

    def __init__(self, http: httpx.Client, method: str, ratio: float, max_tokens: int) -> None:
        self._http, self._method = http, method
        self._options = {"ratio": ratio, "max_tokens": max_tokens, "stream": True}

    def hit_rates(self, examples: Sequence[Example], rates: Sequence[float], clients: int) -> list[Json]:
        """The sides take turns, a wave of `clients` questions at a time."""
        draw, turns = random.Random(0), count()
        sides = {(rate, method): Side() for rate in rates for method in (self._method, "full")}
        waves = [examples[start : start + clients] for start in range(0, len(examples), clients)]
        with ThreadPoolExecutor(clients) as pool:
            for rate, wave in track([(r, w) for r in rates for w in waves], "Timing", enabled=True):
                for method in (self._method, "full")[:: -1 if next(turns) % 2 else 1]:
                    # The prefix cache holds the system prompt, and no earlier order of the passages.
                    salt = uuid.uuid4().hex
                    self._ask([_user("Ready?")], [{"text": salt}], "full", salt, max_tokens=1)
                    orders = [draw.sample(_documents(e), len(e.passages)) for e in wave]
                    for order in orders:
                        self._post(
                            "precompute", draw.sample(order, round(rate * len(order))), self._method, salt
                        )
                    started = perf_counter()
                    asked = [
                        pool.submit(self._ask, [_user(example.question)], order, method, salt)
                        for example, order in zip(wave, orders, strict=True)
                    ]
                    sides[rate, method].timings += [future.result() for future in asked]
                    sides[rate, method].seconds += perf_counter() - started
                    for order in orders:
                        self._post("forget", order)
        return [
            {
                "hits": rate,
                "fused": sides[rate, self._method].summary(),
                "unfused": sides[rate, "full"].summary(),
            }
            for rate in rates
        ]

    def chat(self, examples: Sequence[Example], turns: int) -> list[Json]:
        """One chat on each side, with the same history, and other passages at each turn."""
        salts = {method: uuid.uuid4().hex for method in (self._method, "full")}
        history: list[Json] = []
        rows = []
        for turn in track(range(turns), "Chatting", enabled=True):
            example = examples[turn % len(examples)]
            self._post("precompute", _documents(example), self._method, salts[self._method])
            history.append(_user(example.question))
            fused, unfused = (self._ask(history, _documents(example), m, salt) for m, salt in salts.items())
            history.append({"role": "assistant", "content": unfused.text})
            self._post("forget", _documents(example))
            cached = fused.stats["cached_prefix_tokens"]
            rows.append(
                {"fused_ms": fused.ttft_ms, "unfused_ms": unfused.ttft_ms, "cached_prefix_tokens": cached}
            )
        return rows

    def _post(
        self, route: str, documents: list[Json], method: str | None = None, salt: str | None = None
    ) -> None:
        _check(
            self._http.post(
                f"/v1/{route}", json={"documents": documents, "method": method, "cache_salt": salt}
            )
        )

    def _ask(
        self, messages: list[Json], documents: list[Json], method: str, salt: str, **more: Any
    ) -> Timing:
        body = {"messages": messages, "documents": documents, "method": method, "cache_salt": salt}
        arrivals, text, stats = [], "", dict[str, Any]()
        started = perf_counter()
        with self._http.stream("POST", "/v1/chat/completions", json=body | self._options | more) as reply:
            for line in _check(reply).iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise EngineError(f"The service failed: {chunk['error']['message']}")
                    delta = chunk["choices"][0]["delta"]
                    if delta:
                        arrivals.append(perf_counter())
                    text += delta.get("content", "")
                    stats = chunk.get("qcfuse", {}).get("stats", stats)
        # The opening chunk leaves with the first token.
        return Timing((arrivals[0] - started) * 1000, (np.diff(arrivals[1:]) * 1000).tolist(), text, stats)


def _check(reply: httpx.Response) -> httpx.Response:
    if reply.is_error:
        raise EngineError(f"The service answered {reply.status_code}: {reply.read().decode()[:300]}")
    return reply


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _documents(example: Example) -> list[Json]:
    return [{"text": passage.text, "title": passage.title} for passage in example.passages]


def describe(result: Json) -> str:
    lines = [
        f"{result['model']}, {result['clients']} at a time, {result['method']} at ratio {result['ratio']}",
        "",
        "hits  side     TTFT p50    p90    p99  between tokens  requests/s  speed-up",
    ]
    for row in result["hit_rates"]:
        for name in ("unfused", "fused"):
            side, ttft = row[name], row[name]["ttft_ms"]
            gain = f"{row['unfused']['ttft_ms']['p50'] / ttft['p50']:9.2f}x" if name == "fused" else ""
            lines.append(
                f"{row['hits']:4.0%}  {name:7} {ttft['p50']:9.0f} {ttft['p90']:6.0f} {ttft['p99']:6.0f} "
                f"{side['between_tokens_ms']:15.0f} {side['requests_per_s']:11.2f}{gain}"
            )
    lines += ["", "Times are in ms."]
    if chat := result["chat"]:
        last = chat[-1]
        lines.append(
            f"Turn {len(chat)} of a chat: unfused {last['unfused_ms']:.0f}, fused {last['fused_ms']:.0f} "
            f"({last['unfused_ms'] / last['fused_ms']:.2f}x)."
        )
    return "\n".join(lines)
