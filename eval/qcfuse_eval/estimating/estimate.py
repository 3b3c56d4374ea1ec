"""Running a log through a `Replay`, and saying what came of it."""

import gc
import multiprocessing
from collections.abc import Iterator, Mapping
from itertools import chain, islice, pairwise
from multiprocessing.connection import Connection
from typing import Any

import torch
from rich.filesize import decimal

from qcfuse.cache.costs import Sizes
from qcfuse.errors import DocumentError, QCFuseError
from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype, choose_kv_dtype, gpu_dtype
from qcfuse.utils.terminal import notice
from qcfuse_eval.estimating import forecast
from qcfuse_eval.estimating.finding import Encoded, Event, Expired, Traffic, events_of
from qcfuse_eval.estimating.log import BadLines
from qcfuse_eval.estimating.replay import Replay
from qcfuse_eval.planning import card_named
from qcfuse_eval.tables import table
from qcfuse_kernels.quantise import dtype_name

_LONG_BYTES = 2 << 20
_EVENTS_AT_ONCE = 64
"""So that a slow request in one half does not hold up the other."""
_STEPS = 20
_WORTH_IT, _WARM = 1.1, 0.9
_REQUESTS_A_NOTICE = 10_000
_WORK = ("computed_tokens", "encoded_tokens", "probe_tokens")
_PARTS = {
    "cached_prefix_tokens": "came from the prefix cache",
    "reused_tokens": "came from cached passages",
    "unknown_tokens": "were no known passage",
    "missed_tokens": "were passages whose KV was not on the disk",
    "look_alike_tokens": "were passages that look alike",
    "recomputed_tokens": "were recomputed",
}


def _send_events(traffic: Traffic, pipe: Connection) -> None:
    gc.freeze()  # Each full collection would otherwise walk all that has been imported.
    events = events_of(traffic)
    try:
        while batch := list(islice(events, _EVENTS_AT_ONCE)):
            pipe.send(batch)
    except QCFuseError as error:
        pipe.send([error])


def _from_another_process(traffic: Traffic) -> Iterator[Event]:
    """The two halves take about as long, so a second core halves the time."""
    torch.set_num_threads(1)  # Its tensors are tiny, and more threads would only spin on the other's core.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    with theirs:
        (process := context.Process(target=_send_events, args=(traffic, theirs), daemon=True)).start()
    gc.freeze()
    try:
        events = chain.from_iterable(iter(ours.recv, None))
        while not isinstance(event := next(events), BadLines):
            if isinstance(event, QCFuseError):
                raise event
            yield event
        yield event
    except EOFError:
        raise DocumentError(
            f"The process that read {traffic.log} has died. Memory may have run out."
        ) from None
    finally:
        gc.unfreeze()
        process.kill()
        process.join()


def replay_log(replay: Replay, traffic: Traffic) -> tuple[list[tuple[float, ...]], BadLines]:
    """After each request: the seconds so far, and the tokens computed without fusion and with it."""
    course, log = list[tuple[float, ...]](), traffic.log
    is_long = (
        sum(file.stat().st_size for file in (log.glob("*.jsonl") if log.is_dir() else [log])) > _LONG_BYTES
    )
    for event in _from_another_process(traffic) if is_long else events_of(traffic):
        if isinstance(event, Encoded):
            replay.encode(event)
        elif isinstance(event, Expired):
            replay.expire(event)
        elif isinstance(event, BadLines):
            bad = event
        else:
            replay.serve(event)
            course.append(
                (event.seconds, replay.counts["prefix_tokens"], replay.disk.counts["computed_tokens"])
            )
            if len(course) % _REQUESTS_A_NOTICE == 0:
                notice(f"{len(course):,} requests so far.")
    if not course:
        causes = "".join(f" At line {lines[0]}, {cause}." for cause, lines in [*bad.lines.items()][:3])
        raise DocumentError(f"{traffic.log} has no request that can be served.{causes}")
    return course, bad


def _warm_up(course: list[tuple[float, ...]]) -> dict[str, Any]:
    """It is warm from the first stretch that has nine tenths of the saving of the log's second half."""
    totals = [(0.0, 0.0, 0.0), *course]

    def gain(first: int, last: int) -> float:
        return (totals[last][1] - totals[first][1]) / (totals[last][2] - totals[first][2])

    edges = sorted({len(course) * step // _STEPS for step in range(_STEPS + 1)})
    steps = [
        {"requests": last, "seconds": totals[last][0], "gain": gain(first, last)}
        for first, last in pairwise(edges)
    ]
    late = gain(len(course) // 2, len(course))
    warm = next((step for step in steps if 1 - 1 / step["gain"] >= _WARM * (1 - 1 / late)), steps[-1])
    return {
        "requests": warm["requests"],
        "seconds": warm["seconds"],
        "gain_in_second_half": late,
        "steps": steps,
    }


def _verdict(result: Mapping[str, Any]) -> str:
    fused, best = result["fused"], result["disk_budgets"][-1]
    if result["gain"] < 1:
        verdict = "Fusion does harm on this traffic: it computes more tokens than a prefix cache alone."
    elif result["gain"] < _WORTH_IT:
        part = max(("unknown_tokens", "missed_tokens", "look_alike_tokens"), key=fused.get)
        verdict = f"Fusion will not pay on this traffic: most of the tokens that it computes {_PARTS[part]}."
        if result["warm_up"]["gain_in_second_half"] >= _WORTH_IT:
            verdict += " It does better in the second half, so try a longer log."
    elif result["gain_with_encoding"] < 1:
        verdict = (
            "Fusion will not pay on a busy server: first tokens come sooner, but encoding costs more than "
            "they save."
        )
    elif not result["pays"]:
        verdict = (
            f"Fusion will not pay on one {result['forecast']['gpu'].upper()}: it computes fewer tokens, but "
            "that card prefills these prompts about as soon as their KV can be loaded and fused."
        )
    else:
        verdict = "Fusion pays on this traffic."
    if best["gain"] >= _WORTH_IT * result["gain"]:
        verdict += (
            f" A disk budget of {decimal(best['disk_bytes'])} would raise the gain to {best['gain']:.2f}x."
        )
    return verdict


def estimate(
    traffic: Traffic, device: str, gpu: str | None = None, ttft_bound_s: float = 1.0
) -> dict[str, Any]:
    """With its folder's settings, calibration and passages. It writes nothing."""
    spec = ModelSpec.find((settings := traffic.folder.settings).model)
    card = None if gpu is None else card_named(gpu)
    dtype = (
        gpu_dtype(settings.dtype, spec) if card else choose_dtype(settings.dtype, choose_device(device), spec)
    )
    kv_dtype = choose_kv_dtype(settings.kv_dtype, dtype)
    course, bad = replay_log(replay := Replay(traffic.folder, spec, spec.kv_spec(dtype), kv_dtype), traffic)
    counts, alone = replay.counts, replay.counts["prefix_tokens"]
    budgets = [
        {
            "disk_budget": disk.budget,
            "disk_bytes": disk.most_bytes,
            "computed_tokens": (computed := disk.counts["computed_tokens"]),
            "encoded_tokens": disk.counts["encoded_tokens"],
            "probe_tokens": disk.counts["probe_tokens"],
            "gain": alone / computed,
            "busy": (work := {name: busy.counts[name] for name in _WORK}),
            "gain_with_encoding": alone / sum(work.values()),
        }
        for disk, busy in zip(replay.disks, replay.busy_disks, strict=True)
    ]
    fused = dict(budgets[replay.disks.index(replay.disk)])
    counts["recomputed_tokens"] = counts["prompt_tokens"] - sum(counts[part] for part in _PARTS)
    result: dict[str, Any] = {
        "model": spec.name,
        "kv_dtype": dtype_name(kv_dtype),
        "requests": counts["requests"],
        "bad_lines": {"count": bad.counts.total(), "causes": bad.listed()},
        "prompt_tokens": counts["prompt_tokens"],
        "prefix": {"computed_tokens": alone},
        **{name: fused.pop(name) for name in ("gain", "gain_with_encoding")},
        "fused": fused
        | {name: counts[name] for name in _PARTS}
        | {"requests": counts["fused_requests"], "indexed_tokens": replay.disk.counts["indexed_tokens"]},
        "warm_up": _warm_up(course),
        "disk_budgets": budgets,
    }
    if card:
        arrivals = [seconds for seconds, *_ in course]
        times = forecast.forecast(
            replay.served, arrivals, Sizes.of(spec, dtype, kv_dtype), card, ttft_bound_s
        )
        result["forecast"] = {"gpu": str(gpu).lower(), **times}
    least_gain = min(result["gain"], result["forecast"]["time_gain"]) if card else result["gain"]
    result["pays"] = least_gain >= _WORTH_IT and result["gain_with_encoding"] >= 1
    return result | {"verdict": _verdict(result)}


def describe(result: Mapping[str, Any]) -> str:
    fused, whole, warm = result["fused"], result["prompt_tokens"], result["warm_up"]
    alone, computed = result["prefix"]["computed_tokens"], fused["computed_tokens"]
    columns = {"disk budget": "{}", "used": "{}", "encoded tokens": "{:,}"}
    columns |= {"gain": "{:.2f}x", "with encoding": "{:.2f}x"}
    names = ("encoded_tokens", "gain", "gain_with_encoding")
    rows = [
        (decimal(own["disk_budget"]), decimal(own["disk_bytes"]), *map(own.get, names))
        for own in result["disk_budgets"]
    ]
    lines = [
        f"{result['requests']:,} requests have {whole:,} prompt tokens for {result['model']}.",
        f"With a prefix cache alone, {alone:,} are computed ({alone / whole:.0%}).",
        f"With fusion, {computed:,} are ({computed / whole:.0%}), for a gain of {result['gain']:.2f}x.",
        "Of all tokens,",
        *(f"  {fused[part] / whole:6.1%} {wording}" for part, wording in _PARTS.items()),
        f"Probing takes {fused['probe_tokens']:,} more, and encoding {fused['encoded_tokens']:,} when idle.",
        f"A server that is never idle encodes only {fused['busy']['encoded_tokens']:,}. "
        f"With all its work counted, it gains {result['gain_with_encoding']:.2f}x.",
        f"It is warm within {warm['requests']:,} requests, and gains {warm['gain_in_second_half']:.2f}x "
        "in the log's second half.",
        f"Its {result['kv_dtype']} KV takes up to {decimal(fused['disk_bytes'])}.",
        f"\n{table(columns, rows)}\n",
    ]
    if "forecast" in result:
        lines.append(forecast.describe(result["forecast"]))
    for own in result["bad_lines"]["causes"]:
        named = ", ".join([*map(str, own["lines"]), *["..."] * (own["count"] > len(own["lines"]))])
        lines.append(f"Lines left out: {own['count']:,}, since {own['cause']}: {named}")
    return "\n".join([*lines, result["verdict"]])
