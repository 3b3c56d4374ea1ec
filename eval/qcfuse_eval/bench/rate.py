"""TTFT against the rate of requests on SGLang's own server, with the plugin on and off, beside the forecast.

SGLang's own load generator sends the requests, at random times. Each asks for one token.
"""

import json
import math
import random
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any, NamedTuple

import httpx
import numpy as np
from typer import Option

from qcfuse.cache.costs import ComputeRates, CostModel, ModelSizes
from qcfuse.errors import EngineError, RequestError
from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.messages import render_passage
from qcfuse.server.service import Defaults
from qcfuse.store.folder import StoreFolder
from qcfuse.types import Passage
from qcfuse.utils.terminal import notice
from qcfuse_eval.bench.harness import Json, Report, Target, run_in_subprocess, user_message
from qcfuse_eval.bench.servers import PLUGIN_OFF, PLUGIN_ON, SGLangArguments, generate, sglang_server
from qcfuse_eval.data.datasets import load_or_sample
from qcfuse_eval.estimating.estimate import replay_log
from qcfuse_eval.estimating.finding import Traffic
from qcfuse_eval.estimating.forecast import Queue, Seconds
from qcfuse_eval.estimating.log import BadLines
from qcfuse_eval.estimating.ragpulse import RagPulse
from qcfuse_eval.estimating.replay import Replay
from qcfuse_eval.machine import hardware
from qcfuse_eval.planning import measure_random_layers
from qcfuse_eval.tables import table

_SEED = 1
_BOUND_IN_PREFILLS = 5
_RATE_STEP, _MAX_STEPS = 1.3, 6
_OVERLOAD = 1.5
"""A server that is offered this many times what it completes is saturated."""
_FEW_ROWS, _REPEATS = 32, 3


class LoadResult(NamedTuple):
    """The throughput and TTFT of one run, measured or forecast."""

    offered: float
    """In requests a second, as is `completed`."""
    completed: float
    median_s: float
    p90_s: float


def _summarise_run(offered: float, duration_s: float, ttft_s: Seconds) -> LoadResult:
    return LoadResult(offered, len(ttft_s) / duration_s, *np.percentile(ttft_s, (50, 90)).tolist())


def highest_rate(
    run: Callable[[float], LoadResult], offered: float, bound_s: float
) -> tuple[float, list[LoadResult]]:
    """Find the highest rate at which 90% of first tokens come within the bound. Also returns the runs.

    It steps from `offered` until two runs straddle the bound, and interpolates. The rate counts completed
    requests, since a short run can be offered more than a server could sustain.
    """
    loads = [run(offered)]
    is_within = loads[0].p90_s <= bound_s
    while (loads[-1].p90_s <= bound_s) == is_within:
        if len(loads) > _MAX_STEPS or (is_within and loads[-1].offered > _OVERLOAD * loads[-1].completed):
            return loads[-1].completed * is_within, loads
        loads.append(run(loads[-1].offered * (_RATE_STEP if is_within else 1 / _RATE_STEP)))
    low, high = sorted(loads[-2:], key=lambda load: load.p90_s)
    return float(np.interp(bound_s, (low.p90_s, high.p90_s), (low.completed, high.completed))), loads


def _measured(http: httpx.Client, model: Path, log: Path, offered: float) -> LoadResult:
    """Run SGLang's load generator on the requests in `log`, at the `offered` rate."""
    (output := log.with_name("result.jsonl")).unlink(missing_ok=True)
    given = {
        "backend": "sglang-oai-chat",
        "base-url": str(http.base_url).rstrip("/"),
        "model": model,
        "dataset-name": "openai",
        "dataset-path": log,
        "num-prompts": len(log.read_bytes().splitlines()),
        "request-rate": offered,
        "seed": _SEED,
        "output-file": output,
    }
    command = [sys.executable, "-m", "sglang.benchmark.server_traffic", "--flush-cache", "--output-details"]
    command += ["--disable-stream", *(f"--{name}={value}" for name, value in given.items())]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise EngineError(f"SGLang's load generator failed: {done.stderr[-1000:]}")
    result = json.loads(output.read_bytes())
    if error := next(filter(None, result["errors"]), None):
        raise EngineError(f"SGLang refused a request: {error[:500]}")
    load = _summarise_run(offered, result["duration"], np.array(result["ttfts"]))
    notice(f"At {offered:.2f} requests a second, 90% of first tokens came within {load.p90_s:.2f} s.")
    return load


def _forecast(queue: Queue, offered: float) -> LoadResult:
    """Forecast a run, with the same arrival times as SGLang's load generator draws."""
    gaps = np.random.RandomState(_SEED).exponential(1 / offered, len(queue.seconds))
    ttft_s = queue.ttft_s(arrivals := gaps.cumsum() - gaps)
    return _summarise_run(offered, max(gaps.sum(), (arrivals + ttft_s).max()), ttft_s)


def _measure_sglang_compute(http: httpx.Client, sizes: ModelSizes, typical: range) -> ComputeRates:
    """Time a short and a `typical` prefill on SGLang, whose CPU kernels differ from QCFuse's."""
    draw = partial(random.Random(0).choices, range(99))

    def timed(positions: range) -> tuple[range, float]:
        prefix = draw(k=positions.start)
        replies = [generate(http, 1, input_ids=prefix + draw(k=len(positions))) for _ in range(_REPEATS)]
        return positions, median(reply["ms"] for reply in replies) / 1000

    return ComputeRates.between(sizes, sizes.kv_spec.layers, timed(range(_FEW_ROWS)), timed(typical))


def _requests(
    data: Path | None, limit: int, prompts: PromptBuilder
) -> tuple[list[list[Json]], list[Passage]]:
    """Each request's messages, and all the passages that the requests hold."""
    if data and data.is_dir():
        pulse = RagPulse(data, prompts)
        chats = [list(line.query.messages) for line in islice(pulse.requests(Defaults(), BadLines()), limit)]
        text = "\n".join(chat[0]["content"] for chat in chats)
        return chats, [passage for passage in pulse.passages() if passage.text in text]
    examples = load_or_sample(data)[:limit]
    chats = [
        [user_message("".join(map(render_passage, example.passages)) + example.question)]
        for example in examples
    ]
    return chats, [passage for example in examples for passage in example.passages]


def _replayed(log: Path, store: Path, spec: ModelSpec, sizes: ModelSizes, pool_tokens: int) -> Replay:
    folder = StoreFolder(store)
    folder.settings = folder.settings.overridden(prefix_budget=pool_tokens * sizes.kv_spec.token_bytes)
    replay = Replay(folder, spec, sizes.kv_spec, sizes.kv_dtype)
    replay_log(replay, Traffic(log, folder, Defaults("find"), rate=1, indexed=False))
    return replay


def _run_side(run: Callable[[float], LoadResult], queue: Queue, bound_s: float) -> Json:
    """Find one side's highest rate. Runs start near the forecast's, so that two are usually enough."""
    expected, tried = highest_rate(partial(_forecast, queue), 1 / queue.seconds.mean(), bound_s)
    highest, loads = highest_rate(run, min(load.offered for load in tried[-2:]), bound_s)
    return {
        "highest_rate": highest,
        "forecast_highest_rate": expected,
        "runs": [
            load._asdict() | {"forecast_median_s": _forecast(queue, load.offered).median_s}
            for load in sorted(loads)
        ],
    }


def _describe(result: Json) -> str:
    columns = {
        "plugin": "{}",
        "offered a second": "{:.2f}",
        "completed": "{:.2f}",
        "median TTFT, s": "{:.2f}",
    }
    columns |= {"90th percentile": "{:.2f}", "forecast median": "{:.2f}"}
    runs = [(side, *run.values()) for side in ("off", "on") for run in result[side]["runs"]]
    off, on = result["off"], result["on"]
    return (
        f"{result['model']} on {result['hardware']}, with {result['requests']} requests of about "
        f"{result['prompt_tokens']:,.0f} tokens\n\n{table(columns, runs)}\n\n"
        f"With 90% of first tokens within {result['ttft_bound_s']:.1f} s, SGLang holds "
        f"{on['highest_rate']:.3g} requests a second with the plugin, and {off['highest_rate']:.3g} without. "
        f"The forecast is {on['forecast_highest_rate']:.3g} and {off['forecast_highest_rate']:.3g}.\n"
        f"By the estimate, fusion computes {result['token_gain']:.2f} times fewer tokens."
    )


def measure(
    target: Target,
    scratch: Path,
    sglang_args: SGLangArguments = None,
    data: Annotated[
        Path | None,
        Option(metavar="PATH", help="Questions with passages, or RAGPulse's folder.  [default: the sample]"),
    ] = None,
    limit: Annotated[int, Option(min=2, help="Requests in each run.")] = 40,
    ttft_bound: Annotated[
        float | None,
        Option(
            min=0.001,
            metavar="SECONDS",
            help=f"For 90% of first tokens.  [default: {_BOUND_IN_PREFILLS} of SGLang's mean prefills]",
        ),
    ] = None,
) -> Report:
    """All passages are indexed beforehand, and each run starts with an empty radix cache."""
    spec, device, scratch = ModelSpec.find(target.model), choose_device(target.device), scratch.resolve()
    sizes = ModelSizes.of(spec, dtype := choose_dtype(target.dtype, device, spec), dtype)
    chats, passages = _requests(data, limit, PromptBuilder(spec))
    if len(chats) < 2:
        raise RequestError("It needs two requests or more.")
    bodies = (json.dumps({"messages": chat, "max_tokens": 1}) for chat in chats)
    (log := scratch / "requests.jsonl").write_text("\n".join(bodies))
    qcfuse_costs = CostModel(sizes, run_in_subprocess(measure_random_layers, spec, sizes, device))
    store = scratch / "store"
    # On a CPU, SGLang would hold a first token back until it had prefilled the next batch too.
    variables = {"SGLANG_DISABLE_OVERLAP_AFTER_PREFILL": "1"} if device.type == "cpu" else {}
    with sglang_server(target, store, PLUGIN_ON | variables, sglang_args, passages) as http:
        info = http.get("/server_info").json()
        replay = _replayed(log, store, spec, sizes, info["max_total_num_tokens"])
        start, tokens = (round(fmean(served.alone[i] for served in replay.served)) for i in (0, 1))
        typical = range(start, max(tokens, start + 2 * _FEW_ROWS))
        sglang_costs = CostModel(sizes, _measure_sglang_compute(http, sizes, typical))
        batch_rows = max(info["chunked_prefill_size"] or 0, 0) or info["max_prefill_tokens"]
        prefix_only, fused = (
            Queue.of(works, sglang_costs, qcfuse_costs, math.inf, batch_rows)
            for works in zip(*replay.served, strict=True)
        )
        bound_s = ttft_bound or _BOUND_IN_PREFILLS * float(prefix_only.seconds.mean())
        on = _run_side(partial(_measured, http, spec.folder, log), fused, bound_s)
    with sglang_server(target, store, PLUGIN_OFF | variables, sglang_args) as http:
        off = _run_side(partial(_measured, http, spec.folder, log), prefix_only, bound_s)
    result: dict[str, Any] = {
        "model": target.model,
        "hardware": hardware(device),
        "requests": len(chats),
        "prompt_tokens": tokens,
        "ttft_bound_s": bound_s,
        "token_gain": replay.counts["prefix_tokens"] / replay.disk.counts["computed_tokens"],
        "off": off,
        "on": on,
    }
    return Report(result, _describe(result))
