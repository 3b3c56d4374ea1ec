"""The service under concurrent clients, fused against unfused."""

import json
import os
import random
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import product
from time import perf_counter
from typing import Annotated, Any

import httpx
import numpy as np
from typer import Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_METHOD, DEFAULT_RATIO
from qcfuse.errors import EngineError, RequestError
from qcfuse.example import Example
from qcfuse.utils.terminal import track
from qcfuse_eval.bench.harness import AnyEngine, Json, Report, documents, scratch_folder, user_message
from qcfuse_eval.bench.servers import local_service
from qcfuse_eval.data.datasets import load_or_sample
from qcfuse_eval.tables import table


@dataclass(frozen=True)
class Timing:
    """One streamed reply, as its client saw it."""

    ttft_ms: float
    between_ms: list[float]
    text: str
    stats: Json


@dataclass
class Side:
    """The timings of all fused requests, or of all unfused ones."""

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


@dataclass(frozen=True)
class LoadGenerator:
    """Sends and times concurrent requests. It makes the service forget the passages that it has sent."""

    http: httpx.Client
    method: str
    ratio: float
    max_tokens: int
    clients: int

    def measure(self, examples: Sequence[Example], limit: int, rates: Sequence[float], turns: int) -> Json:
        """Ask `limit` questions at each of the hit `rates`, and then hold a chat of `turns` turns."""
        return {
            "model": self.http.get("/v1/models").raise_for_status().json()["data"][0]["id"],
            "method": self.method,
            "ratio": self.ratio,
            "clients": self.clients,
            "hit_rates": self._hit_rates(examples[:limit], rates),
            "chat": self._chat(examples, turns),
        }

    def _hit_rates(self, examples: Sequence[Example], rates: Sequence[float]) -> list[Json]:
        """The sides take turns, a wave of `clients` questions at a time."""
        draw, methods = random.Random(0), {"fused": self.method, "unfused": "full"}
        sides = {rate: {name: Side() for name in methods} for rate in rates}
        waves = [examples[start : start + self.clients] for start in range(0, len(examples), self.clients)]
        with ThreadPoolExecutor(self.clients) as pool:
            for turn, (rate, wave) in enumerate(track(list(product(rates, waves)), "Timing", enabled=True)):
                for name, method in list(methods.items())[:: -1 if turn % 2 else 1]:
                    # The prefix cache holds the system prompt, and no earlier order of the passages.
                    salt = uuid.uuid4().hex
                    self._ask([user_message("Ready?")], [{"text": salt}], "full", salt, max_tokens=1)
                    orders = [draw.sample(documents(e), len(e.passages)) for e in wave]
                    for order in orders:
                        cached = draw.sample(order, round(rate * len(order)))
                        self._post("precompute", cached, method=self.method, cache_salt=salt)
                    started = perf_counter()
                    asked = [
                        pool.submit(self._ask, [user_message(example.question)], order, method, salt)
                        for example, order in zip(wave, orders, strict=True)
                    ]
                    sides[rate][name].timings += [future.result() for future in asked]
                    sides[rate][name].seconds += perf_counter() - started
                    for order in orders:
                        self._post("forget", order)
        return [{"hits": rate, **{name: sides[rate][name].summary() for name in methods}} for rate in rates]

    def _chat(self, examples: Sequence[Example], turns: int) -> list[Json]:
        """Hold one chat on each side, with the same history, and with new passages at each turn."""
        salts = {method: uuid.uuid4().hex for method in (self.method, "full")}
        history: list[Json] = []
        rows = []
        for turn in track(range(turns), "Chatting", enabled=True):
            example = examples[turn % len(examples)]
            self._post("precompute", documents(example), method=self.method, cache_salt=salts[self.method])
            history.append(user_message(example.question))
            fused, unfused = (self._ask(history, documents(example), m, salt) for m, salt in salts.items())
            history.append({"role": "assistant", "content": unfused.text})
            self._post("forget", documents(example))
            times = {"fused_ms": fused.ttft_ms, "unfused_ms": unfused.ttft_ms}
            rows.append(times | {"cached_prefix_tokens": fused.stats["cached_prefix_tokens"]})
        return rows

    def _post(self, route: str, passages: list[Json], **fields: str) -> None:
        _check(self.http.post(f"/v1/{route}", json={"documents": passages, **fields}))

    def _ask(
        self, messages: list[Json], passages: list[Json], method: str, salt: str, **overrides: Any
    ) -> Timing:
        body = {"messages": messages, "documents": passages, "method": method, "cache_salt": salt}
        fields = {"ratio": self.ratio, "max_tokens": self.max_tokens, "stream": True}
        arrivals, text, stats = [], "", dict[str, Any]()
        started = perf_counter()
        with self.http.stream("POST", "/v1/chat/completions", json=body | fields | overrides) as reply:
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
        # The stream's opening chunk is sent together with the first token.
        return Timing((arrivals[0] - started) * 1000, (np.diff(arrivals[1:]) * 1000).tolist(), text, stats)


def _check(reply: httpx.Response) -> httpx.Response:
    if reply.is_error:
        raise EngineError(f"The service answered {reply.status_code}: {reply.read().decode()[:300]}")
    return reply


def _describe(result: Json) -> str:
    columns = {"hits": "{:.0%}", "side": "{}", "TTFT p50": "{:.0f}", "p90": "{:.0f}", "p99": "{:.0f}"}
    columns |= {"between tokens": "{:.0f}", "requests/s": "{:.2f}", "speed-up": "{:.2f}x"}
    rows = []
    for row, name in product(result["hit_rates"], ("unfused", "fused")):
        ttft, pace = row[name]["ttft_ms"], (row[name]["between_tokens_ms"], row[name]["requests_per_s"])
        gain = row["unfused"]["ttft_ms"]["p50"] / ttft["p50"] if name == "fused" else None
        rows.append((row["hits"], name, *ttft.values(), *pace, gain))
    title = f"{result['model']}, {result['clients']} at a time, {result['method']} at ratio {result['ratio']}"
    lines = [title, "", table(columns, rows), "", "Times are in ms."]
    if chat := result["chat"]:
        last = chat[-1]
        lines.append(
            f"Turn {len(chat)} of a chat: unfused {last['unfused_ms']:.0f}, fused {last['fused_ms']:.0f} "
            f"({last['unfused_ms'] / last['fused_ms']:.2f}x)."
        )
    return "\n".join(lines)


def measure(
    target: AnyEngine,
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
) -> Report:
    if not all(part.strip().isdecimal() and int(part) <= 100 for part in hits.split(",")):
        raise RequestError(f"--hits is {hits!r}. Give whole percentages, such as 0,50,100.")
    if method == "full":
        raise RequestError("Method 'full' is the unfused side. Choose another for the fused one.")
    examples, rates = load_or_sample(data), [int(part) / 100 for part in hits.split(",")]
    headers = {"Authorization": f"Bearer {key}"} if url and (key := os.environ.get("OPENAI_API_KEY")) else {}
    with ExitStack() as stack:
        if url is None:
            store = stack.enter_context(scratch_folder())
            url = stack.enter_context(
                local_service([*target.arguments, "--store", store, "--max-queue", clients])
            )
        try:
            with httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as http:
                result = LoadGenerator(http, method, ratio, max_tokens, clients).measure(
                    examples, limit, rates, turns
                )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise EngineError(f"The service at {url} does not answer: {error}") from error
    return Report(result, _describe(result))
