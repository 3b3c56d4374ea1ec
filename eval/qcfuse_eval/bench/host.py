"""The host's floor: the overhead that a fused request would have even if the device's arithmetic were free.

The model has the depth of Llama-3.1-8B and almost no width. Each prompt holds known passages in a new order,
for find mode to locate. Times are also given in passes: one is an eager forward pass of stock Transformers
over one token of that model.
"""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from types import SimpleNamespace
from typing import Annotated, Any
from unittest.mock import patch

import httpx
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from typer import Option

import qcfuse_kernels
from qcfuse import QCFuse
from qcfuse import cli_options as options
from qcfuse.cache.kv_cache import KVCache
from qcfuse.cache.transfer import Uploader
from qcfuse.config import DEFAULT_METHOD, DEFAULT_TENANT, PLUGINS_VARIABLE, Settings
from qcfuse.engines.choice import EngineChoice
from qcfuse.engines.sglang.launch import launch
from qcfuse.errors import RequestError
from qcfuse.models.spec import ModelSpec, choose_device
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.messages import render_passage
from qcfuse.query import Query
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Passage
from qcfuse.utils.trace import Trace
from qcfuse_eval.bench.baselines import StockTransformers
from qcfuse_eval.bench.harness import Report, Target, user_message
from qcfuse_eval.bench.inputs import corpus_words, random_question, unique_passages
from qcfuse_eval.bench.shapes import save_random_calibration, save_random_model
from qcfuse_eval.machine import hardware
from qcfuse_eval.tables import table
from qcfuse_kernels import triton_attention, triton_place

Phases = dict[str, Counter[str]]
"""Each phase's `ms`, and its `operations` and `waits` if they were counted."""

_SYNCING_READS = (
    Tensor.item,
    Tensor.tolist,
    Tensor.nonzero,
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__float__,
)
Ask = Callable[[Sequence[str], bool], Phases]
"""Sends prompts as one batch and returns their phases. The flag says whether to count operations."""

_TIERS = ("device", "cpu")
_TIER_BYTES = 10**9
_WARM_UPS = 3
_QUESTION_CHARACTERS = 60
_SETTLING_S = 0.3
"""The pause in which SGLang's server learns from the prompts."""
_PLUGIN = """
from pathlib import Path
from qcfuse import QueryAttention
from qcfuse_eval.bench.host import watch_sglang

watch_sglang(Path({log!r}), Path({counting!r}))
METHOD = QueryAttention(name="unused")
"""


class _OperationCounter(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._counts["operations"] += not function.is_view
        return function(*args, **kwargs or {})


class _SyncCounter(TorchFunctionMode):
    """Counts waits for the device. Without a GPU it counts every `.cpu()`, even of a host tensor."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.cpu or function in _SYNCING_READS:
            self._counts["waits"] += (
                args[0].is_cuda if torch.cuda.is_initialized() else function is Tensor.cpu
            )
        return function(*args, **kwargs or {})


class _LaunchCounter:
    """Counts a Triton kernel's launches. Without a GPU it launches nothing, and attention gives zeros."""

    def __init__(self, kernel: Any, counts: Counter[str]) -> None:
        self._kernel, self._counts = kernel, counts

    def __getitem__(self, grid: Any) -> Callable[..., object]:
        self._counts["launches"] += 1
        return self._kernel[grid] if torch.cuda.is_initialized() else self._skip

    def _skip(self, *arguments: Any, **_: Any) -> None:
        if "result" in (names := self._kernel.arg_names):
            arguments[names.index("result")].numpy().fill(0)


class PhaseMeter:
    """Measures a request by phase. While installed, this process takes the Triton path on any device."""

    def __init__(self) -> None:
        self._counts, self._last = Counter[str](), perf_counter()
        self._phases: Phases = defaultdict(Counter)

    def install(self) -> ExitStack:
        lap, patches = Trace.end_phase, ExitStack()

        def charged_lap(trace: Trace, phase: str, *others: Any) -> None:
            self._charge(phase)
            lap(trace, phase, *others)

        patches.enter_context(patch.object(Trace, "end_phase", charged_lap))
        if not torch.cuda.is_initialized():
            uploader = Uploader(torch.device("cpu"))
            patches.enter_context(patch.object(KVCache, "uploader", property(lambda _: uploader)))
            patches.enter_context(
                patch.object(qcfuse_kernels, "_triton", SimpleNamespace(get=lambda _: True))
            )
        for module, name in ((triton_attention, "attention_kernel"), (triton_place, "place_kernel")):
            patches.enter_context(
                patch.object(module, name, _LaunchCounter(getattr(module, name), self._counts))
            )
        return patches

    @contextmanager
    def running(self, rest: str, *, counting: bool) -> Iterator[Phases]:
        """Measure a block, charging what follows the last phase to `rest`. Counting distorts the times."""
        self._phases = defaultdict(Counter)
        with ExitStack() as modes:
            for mode in (_OperationCounter, _SyncCounter) if counting else ():
                modes.enter_context(mode(self._counts))
            self._counts.clear()
            self._last = perf_counter()
            yield self._phases
            self._charge(rest)

    def _charge(self, phase: str) -> None:
        self._counts["operations"] += self._counts.pop("launches", 0)
        self._phases[phase].update(self._counts, ms=1000 * (perf_counter() - self._last))  # type: ignore[call-overload]
        self._counts.clear()
        self._last = perf_counter()


def watch_sglang(log: Path, counting: Path) -> None:
    """In one of SGLang's processes: add a line of phases to `log` for each call that SGLang makes of QCFuse.

    Operations and waits are counted while the file `counting` exists.
    """
    from qcfuse.engines.sglang import finding, scheduler

    (meter := PhaseMeter()).install().pop_all()

    def logged(function: Callable[..., Any], rest: str) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            with meter.running(rest, counting=counting.exists()) as phases:
                result = function(*arguments, **named)
            with log.open("a") as file:
                print(json.dumps({"call": function.__name__, "phases": phases}), file=file)
            return result

        return call

    calls = (
        (finding, "attach_job", "find"),
        (scheduler, "_kind", "lookup"),
        (scheduler, "prefill", "first_token"),
    )
    for module, name, rest in calls:
        setattr(module, name, logged(getattr(module, name), rest))


@dataclass(frozen=True)
class _Setup:
    spec: ModelSpec
    prompts: PromptBuilder
    store: Path
    device: torch.device
    budgets: dict[str, Any]
    ratio: float | None
    passages: Sequence[Passage]


@contextmanager
def _embedded(setup: _Setup) -> Iterator[Ask]:
    def ask(texts: Sequence[str], counting: bool) -> Phases:
        (text,) = texts
        query = Query.of(text, context="find", ratio=setup.ratio, max_tokens=1, on_miss="background")
        with meter.running("first_token", counting=counting) as phases:
            generation = runtime.generate(query)
        assert generation.prefill.fused, generation.prefill.fallback_reason
        measured = {name: Counter(counts) for name, counts in phases.items()}
        generation.finish()
        runtime.finder.finish(DEFAULT_TENANT)
        runtime.engine.chunks.cache.flush().result()
        started = perf_counter()
        assert setup.prompts.tokenizer.encode(text).ids
        measured["prompt"]["ms"] -= 1000 * (perf_counter() - started)  # type: ignore[assignment]
        return measured

    runtime: Any
    target, meter = Target(str(setup.spec.folder), str(setup.device), "float32"), PhaseMeter()
    with target.runtime(setup.store, **setup.budgets) as runtime, meter.install():
        runtime.engine.planner.enabled = False  # So little arithmetic is never worth saving.
        runtime.precompute(setup.passages, lambda passage: passage, DEFAULT_METHOD, DEFAULT_TENANT)
        yield ask


@contextmanager
def _sglang(setup: _Setup) -> Iterator[Ask]:
    """Measure on SGLang. Only the time in QCFuse's hooks counts, which includes the model's passes."""
    log, counting, plugin = (setup.store.with_name(name) for name in ("phases.jsonl", "counting", "meter.py"))
    plugin.write_text(_PLUGIN.format(log=str(log), counting=str(counting)))

    def ask(texts: Sequence[str], counts: bool) -> Phases:
        ids = [setup.prompts.build([user_message(text)], (), {}).tokens for text in texts]
        counting.touch() if counts else counting.unlink(missing_ok=True)
        log.write_text("")
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}}  # They are queued together.
        replies = http.post("/generate", json=body).raise_for_status().json()
        assert all(reply["meta_info"]["cached_tokens"] for reply in replies)
        sleep(_SETTLING_S)
        phases: Phases = defaultdict(Counter)
        for line in map(json.loads, log.read_text().splitlines()):
            for name, figures in line["phases"].items():
                phases[name].update(figures)
        return phases

    variables = {"QCFUSE_FIND": "1", "QCFUSE_PLANNER": "off", PLUGINS_VARIABLE: str(plugin)}
    variables |= {} if setup.ratio is None else {"QCFUSE_RATIO": str(setup.ratio)}
    arguments = ["--max-total-tokens", "400000"]
    server = launch(
        setup.spec, setup.store, Settings(**setup.budgets), setup.device, torch.float32, arguments, variables
    )
    with ExitStack() as stack:
        stack.callback(server.stop)
        http = stack.enter_context(closing(httpx.Client(base_url=server.url, trust_env=False, timeout=600)))
        with QCFuse(
            setup.spec.folder, setup.store, engine="sglang", sglang_url=server.url, device="cpu"
        ) as rag:
            rag.precompute(setup.passages)
        yield ask


def _case(
    ask: Ask, stock: StockTransformers, passages: Sequence[Passage], batch: int, repeats: int
) -> dict[str, Any]:
    words, draw = corpus_words(), random.Random(f"{len(passages)} {batch}")

    def run(counting: bool = False) -> Phases:
        contexts = ("".join(map(render_passage, draw.sample(passages, len(passages)))) for _ in range(batch))
        questions = (random_question(words, draw, _QUESTION_CHARACTERS) for _ in range(batch))
        # Each prompt opens with a random number, so that its passages never hit the prefix cache.
        pairs = zip(contexts, questions, strict=True)
        return ask(
            [f"Context {draw.randrange(10**6, 10**7)}:\n{c}Question: {q}?" for c, q in pairs], counting
        )

    rounds = [(run(), min(stock.ttft_ms([1]) for _ in range(2))) for _ in range(_WARM_UPS + repeats)]
    runs, passes_ms = zip(*rounds[_WARM_UPS:], strict=True)
    phases = {
        name: {"ms": median(sample.get(name, Counter())["ms"] for sample in runs)}
        | {count: counted[count] for count in ("operations", "waits")}
        for name, counted in run(counting=True).items()
    }
    host_ms = median(sum(phase["ms"] for phase in sample.values()) for sample in runs)
    return {
        "host_ms": host_ms,
        "pass_ms": median(passes_ms),
        "passes": host_ms / median(passes_ms),
        "phases": phases,
    }


def _describe(cases: Sequence[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for case in cases for name in case["phases"]))
    columns = {"tier": "{}", "tokens": "{:,}", "batch": "{:d}", "host, ms": "{:.1f}", "passes": "{:.2f}"}
    rows = [
        [case[name] for name in ("tier", "tokens", "batch", "host_ms", "passes")]
        + [
            (phase := case["phases"].get(name)) and "{ms:.1f} / {operations} / {waits}".format(**phase)
            for name in names
        ]
        for case in cases
    ]
    return table(columns | dict.fromkeys(names, "{:s}"), rows)


def measure(
    scratch: Path,
    context_tokens: Annotated[str, Option(help="Lengths of the context.")] = "1000,3000,10000,30000",
    tier: Annotated[str, Option(help="Where the KV is: device, cpu or both.")] = "device,cpu",
    batch: Annotated[str, Option(help="Requests in one batch, on SGLang.")] = "1",
    ratio: Annotated[float | None, Option(min=0, max=1, help="0 needs no probe.  [default: 0.1]")] = None,
    repeats: Annotated[int, Option(min=1, help="Timed requests of each kind.")] = 9,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
) -> Report:
    lengths = options.parse_ints(context_tokens, "--context-tokens")
    batches = options.parse_ints(batch, "--batch")
    tiers = [options.one_of(_TIERS, name, "tier") for name in tier.split(",")]
    if (in_process := EngineChoice(engine).in_process) and batches != [1]:
        raise RequestError(
            "Only SGLang runs requests in batches. Give --engine sglang, or leave --batch out."
        )
    torch_device, cases = choose_device(device), list[dict[str, Any]]()
    spec = ModelSpec.find(str(save_random_model(scratch.resolve() / "model", "thin")))
    prompts, stock = PromptBuilder(spec), StockTransformers(spec.folder, torch_device, torch.float32)
    contexts = [unique_passages(prompts, seed, tokens) for seed, tokens in enumerate(lengths)]
    for name in tiers:
        save_random_calibration(folder := StoreFolder(scratch.resolve() / name), spec)
        budgets = {f"{level}_budget": _TIER_BYTES * (level == name) for level in _TIERS}
        known = [passage for context in contexts for passage in context]
        setup = _Setup(spec, prompts, folder.path, torch_device, budgets, ratio, known)
        with (_embedded if in_process else _sglang)(setup) as ask:
            cases += [
                {"tier": name, "tokens": tokens, "batch": size} | _case(ask, stock, passages, size, repeats)
                for tokens, passages in zip(lengths, contexts, strict=True)
                for size in batches
            ]
    pass_ms, machine = median(case["pass_ms"] for case in cases), hardware(torch_device)
    return Report(
        {"engine": engine, "hardware": machine, "cases": cases},
        f"The host's floor on {machine}, with the {engine} engine. One pass takes {pass_ms:.1f} ms.\n"
        f"Each phase has its ms / operations / waits for the device.\n\n{_describe(cases)}",
    )
