"""The measurements of `bench ttft`: fused and unfused TTFT in one interleaved run, and their peak memory."""

import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, cast

import torch

from qcfuse import QCFuse
from qcfuse.cache.transfer import ReaderPool
from qcfuse.config import DEFAULT_TENANT
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.errors import RequestError
from qcfuse.example import Example
from qcfuse.fusion.registry import resolve_method
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse.utils.terminal import track
from qcfuse.utils.trace import Interval, Trace
from qcfuse_eval.bench.baselines import LlamaCpp, StockTransformers, linear_layers_ms
from qcfuse_eval.bench.harness import run_in_subprocess
from qcfuse_eval.machine import drop_pages, memory_in_use, reset_peak_memory

Measurement = dict[str, Any]
"""The figures of one timed request."""


@dataclass(frozen=True)
class TimerSetup:
    """What to time, and under which conditions."""

    method: str
    ratios: Sequence[float | None]
    """None stands for the default ratio."""
    repeats: int
    cold: bool
    tier: str
    read_rate: float | str | None
    """A cap in bytes a second. "balanced" makes loading alone take as long as computing alone."""
    on_miss: str
    peers: bool = False
    """Whether to time QCFuse's full prefill too, and on a CPU the linear layers alone."""


@dataclass
class Timer:
    """Times fusion against an unfused prefill: that of stock Transformers, or SGLang's on that engine."""

    runtime: Runtime
    setup: TimerSetup
    spans: list[Interval] = field(default_factory=list)
    """The trace of the last fused request."""
    encoded_tokens: int = 0
    encoding_s: float = 0.0
    stock: StockTransformers | None = None
    llama_cpp: LlamaCpp | None = None
    _warm: bool = False

    @property
    def _readers(self) -> ReaderPool | None:
        return self.runtime.engine.chunks.cache.readers if self.runtime.engine.chunks else None

    def cases(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """Time the examples, and return a summary for each ratio."""
        questions = [self._question(example) for example in track(examples, "Timing", enabled=True)]
        default = self.runtime.profile.ratio_for(resolve_method(self.setup.method))
        return [
            _case(default if ratio is None else ratio, turns)
            for ratio, turns in zip(self.setup.ratios, zip(*questions, strict=True), strict=True)
        ]

    def _question(self, example: Example) -> list[Measurement]:
        setup = self.setup
        self._prepare(example)
        rounds = []
        for _ in range(setup.repeats):
            fused = [self._time_fused(example, ratio) for ratio in setup.ratios]
            rounds.append((self._baselines_ms(example, fused[0]["prompt"]), fused))
        baselines = {side: median(times[side] for times, _ in rounds) for side in rounds[0][0]}
        by_ratio = zip(*(fused for _, fused in rounds), strict=True)
        middle = [sorted(turns, key=lambda turn: turn["fused_ms"])[setup.repeats // 2] for turns in by_ratio]
        if setup.peers and self.runtime.device.type == "cpu":
            module = cast(EmbeddedEngine, self.runtime.engine).model.module
            for turn, ratio in zip(middle, setup.ratios, strict=True):
                turn["products_ms"] = linear_layers_ms(
                    module, partial(self._ask, example, setup.method, ratio)
                )
        return [{k: v for k, v in turn.items() if k != "prompt"} | baselines for turn in middle]

    def _prepare(self, example: Example) -> None:
        """Precompute the example's KV. Before the first question, also run each side once to warm it up."""
        runtime, setup = self.runtime, self.setup
        if selector := resolve_method(setup.method):
            started = perf_counter()
            encoded = runtime.precompute(example.passages, lambda passage: passage, selector, DEFAULT_TENANT)
            chunks = set(runtime.chunks(example.passages, DEFAULT_TENANT, ""))
            if self._warm and encoded == len(chunks):
                self.encoding_s += perf_counter() - started
                self.encoded_tokens += sum(len(chunk.tokens) for chunk in chunks)
            if runtime.engine.chunks:
                runtime.engine.chunks.load_anchors(
                    list(chunks), runtime.encode_params(selector, DEFAULT_TENANT, "")
                )
        on_gpu = runtime.device.type == "cuda"
        if not self._warm or setup.tier != "disk" or on_gpu:
            prompt = self._ask(example, setup.method, setup.ratios[0])["prompt"]
        if not self._warm and self._readers:
            self.stock = StockTransformers.fastest(runtime.spec.folder, runtime.device, prompt)
        if not self._warm or on_gpu:  # On a GPU, cuDNN makes a plan for each new length.
            self._baselines_ms(example, prompt)
        self._warm = True

    def _baselines_ms(self, example: Example, prompt: Sequence[int]) -> dict[str, float]:
        times = {"stock_ms": self.stock.ttft_ms(prompt) if self.stock else self._full_prefill_ms(example)}
        if self.setup.peers:
            times["own_ms"] = self._full_prefill_ms(example)
        if self.llama_cpp:
            times["llama_cpp_ms"] = self.llama_cpp.ttft_ms(prompt)
        return times

    def _full_prefill_ms(self, example: Example) -> float:
        salt = uuid.uuid4().hex  # A new salt misses the prefix cache.
        return self._ask(example, "full", 1, salt)["fused_ms"]

    def _time_fused(self, example: Example, ratio: float | None) -> Measurement:
        rate, readers, alone = self.setup.read_rate, self._readers, {}
        if readers and rate:
            readers.cap = None
            uncapped = self._ask(example, self.setup.method, ratio)
            if not uncapped["bytes_read"]:
                raise RequestError("No KV is read from disk in this run, so there are no reads to cap.")
            size, compute_ms = uncapped["bytes_read"], uncapped["fused_ms"]
            readers.cap = rate = size / compute_ms * 1000 if isinstance(rate, str) else rate
            alone = {"compute_ms": compute_ms, "load_ms": 1000 * size / float(rate)}
        if self.setup.cold:
            drop_pages(self.runtime.folder.kv, example.passages, DEFAULT_TENANT)
        return self._ask(example, self.setup.method, ratio) | alone

    def _ask(self, example: Example, method: str, ratio: float | None, salt: str = "") -> Measurement:
        before = self._readers.bytes_read if self._readers else 0
        options: dict[str, Any] = {"method": method, "ratio": ratio, "max_tokens": 1, "salt": salt}
        options["on_miss"] = self.setup.on_miss
        query = Query.of(example.question, passages=example.passages, **options)
        stream = self.runtime.generate(query, trace := Trace())
        answer = stream.finish()
        if self.runtime.engine.chunks:  # Finish promoting chunks before the next timing.
            self.runtime.engine.chunks.cache.flush().result()
        stats = answer.stats
        self.spans = self.spans if salt else trace.intervals
        return {
            "prompt": answer.prompt_token_ids,
            "prompt_tokens": stats.prompt_tokens,
            "recomputed_tokens": stats.recomputed_tokens,
            "plan": stats.plan and asdict(stats.plan),
            "chunk_misses": stats.chunk_misses,
            "tier_hits": stats.tier_hits,
            "fused_ms": stats.ttft_ms,
            "phases_ms": stats.phases_ms,
            "rows": stats.prompt_tokens - stream.cached_tokens,
            "probe_rows": stream.prefill.selection_rows,
            "bytes_needed": stats.reused_tokens * self.runtime.engine.stored_kv_spec.token_bytes,
            "bytes_read": self._readers.bytes_read - before if self._readers else None,
        }


def _case(ratio: float, questions: Sequence[Measurement]) -> dict[str, Any]:
    """Take medians over the questions. A phase's floor is its rows times the unfused time for one row."""
    figures = [name for name, value in questions[0].items() if isinstance(value, int | float)]
    case = {"ratio": ratio, **{name: median(q[name] for q in questions) for name in figures}}
    phases = dict.fromkeys(phase for question in questions for phase in question["phases_ms"])
    floors = {
        phase: median(q["stock_ms"] * q[rows] / q["prompt_tokens"] for q in questions)
        for phase, rows in (("probe", "probe_rows"), ("recompute", "rows"))
    }
    choosing = [
        sum(q["phases_ms"].get(p, 0) for p in ("probe", "drift", "select")) / q["fused_ms"] for q in questions
    ]
    if "load_ms" in case:
        case["over_the_larger"] = median(
            q["fused_ms"] / max(q["load_ms"], q["compute_ms"]) for q in questions
        )
    return case | {
        "speedup": case["stock_ms"] / case["fused_ms"],
        "best_speedup": case["stock_ms"] / sum(floors.values()),
        "selection_share": median(choosing),
        "phases_ms": {phase: median(q["phases_ms"].get(phase, 0.0) for q in questions) for phase in phases},
        "floors_ms": floors,
        "questions": list(questions),
    }


def _fused_peak(
    store: Path, device: torch.device, example: Example, method: str, ratio: float | None
) -> tuple[int, list[int]]:
    with QCFuse(store=store, device=str(device)) as rag:
        reset_peak_memory(device)
        answer = rag.ask(
            example.question, passages=example.passages, method=method, ratio=ratio, max_tokens=1
        )
        return memory_in_use(device, peak=True), answer.prompt_token_ids


def _stock_peak(folder: Path, device: torch.device, dtype: torch.dtype, prompt: Sequence[int]) -> int:
    stock = StockTransformers(folder, device, dtype)
    reset_peak_memory(device)  # Loading may hold the weights twice.
    stock.ttft_ms(prompt)
    return memory_in_use(device, peak=True)


def measure_peaks(
    store: Path,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    example: Example,
    method: str,
    ratio: float | None,
) -> dict[str, int]:
    """Measure each side's peak memory in a new process. `store` has the example's KV and names the model."""
    fused, prompt = run_in_subprocess(_fused_peak, store, device, example, method, ratio)
    return {"fused": fused, "stock": run_in_subprocess(_stock_peak, folder, device, dtype, prompt)}
