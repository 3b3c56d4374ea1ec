"""The entry point of `qcfuse estimate`: replay a log, and report whether fusion would pay."""

import gc
import multiprocessing
from collections.abc import Iterator, Mapping
from itertools import chain, islice, pairwise
from multiprocessing.connection import Connection
from typing import Any

import torch
from rich.filesize import decimal

from qcfuse.cache.costs import ModelSizes
from qcfuse.errors import DocumentError, QCFuseError
from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype, choose_kv_dtype, gpu_dtype
from qcfuse.utils.terminal import notice
from qcfuse_eval.estimating import forecast
from qcfuse_eval.estimating.finding import EncodeEvent, Event, ExpireEvent, Traffic, events_of
from qcfuse_eval.estimating.log import BadLines
from qcfuse_eval.estimating.replay import Replay
from qcfuse_eval.planning import gpu_spec_named
from qcfuse_eval.tables import table
from qcfuse_kernels.quantise import dtype_name

_LONG_LOG_BYTES = 2 << 20
_EVENTS_PER_BATCH = 64
"""Events are sent in batches, so that a slow request in one process does not hold up the other."""
_WARM_UP_STEPS = 20
_MIN_GAIN, _WARM_SHARE = 1.1, 0.9
_NOTICE_EVERY = 10_000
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
        while batch := list(islice(events, _EVENTS_PER_BATCH)):
            pipe.send(batch)
    except QCFuseError as error:
        pipe.send([error])
    finally:
        gc.unfreeze()  # Triton reports frozen objects as leaks when the process exits.


def _from_another_process(traffic: Traffic) -> Iterator[Event]:
    """Find passages in a child process. That takes about as long as the replay, so it halves the time."""
    torch.set_num_threads(1)  # The tensors are tiny, and more threads would only spin on the child's core.
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    with sender:
        (process := context.Process(target=_send_events, args=(traffic, sender), daemon=True)).start()
    gc.freeze()
    try:
        events = chain.from_iterable(iter(receiver.recv, None))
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
    """Replay a log. Returns (seconds, tokens computed without fusion, and with it) as of each request."""
    totals, log = list[tuple[float, ...]](), traffic.log
    is_long = (
        sum(file.stat().st_size for file in (log.glob("*.jsonl") if log.is_dir() else [log]))
        > _LONG_LOG_BYTES
    )
    for event in _from_another_process(traffic) if is_long else events_of(traffic):
        if isinstance(event, EncodeEvent):
            replay.encode(event)
        elif isinstance(event, ExpireEvent):
            replay.expire(event)
        elif isinstance(event, BadLines):
            bad = event
        else:
            replay.serve(event)
            totals.append(
                (event.seconds, replay.counts["prefix_tokens"], replay.disk.counts["computed_tokens"])
            )
            if len(totals) % _NOTICE_EVERY == 0:
                notice(f"{len(totals):,} requests so far.")
    if not totals:
        causes = "".join(f" At line {lines[0]}, {cause}." for cause, lines in [*bad.lines.items()][:3])
        raise DocumentError(f"{traffic.log} has no request that can be served.{causes}")
    return totals, bad


def _warm_up(history: list[tuple[float, ...]]) -> dict[str, Any]:
    """Find when the cache is warm: the first stretch with 90% of the saving of the log's second half."""
    totals = [(0.0, 0.0, 0.0), *history]

    def gain(first: int, last: int) -> float:
        return (totals[last][1] - totals[first][1]) / (totals[last][2] - totals[first][2])

    edges = sorted({len(history) * step // _WARM_UP_STEPS for step in range(_WARM_UP_STEPS + 1)})
    steps = [
        {"requests": last, "seconds": totals[last][0], "gain": gain(first, last)}
        for first, last in pairwise(edges)
    ]
    late = gain(len(history) // 2, len(history))
    warm = next((step for step in steps if 1 - 1 / step["gain"] >= _WARM_SHARE * (1 - 1 / late)), steps[-1])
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
    elif result["gain"] < _MIN_GAIN:
        part = max(("unknown_tokens", "missed_tokens", "look_alike_tokens"), key=fused.get)
        verdict = f"Fusion will not pay on this traffic: most of the tokens that it computes {_PARTS[part]}."
        if result["warm_up"]["gain_in_second_half"] >= _MIN_GAIN:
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
    if best["gain"] >= _MIN_GAIN * result["gain"]:
        verdict += (
            f" A disk budget of {decimal(best['disk_bytes'])} would raise the gain to {best['gain']:.2f}x."
        )
    return verdict


def estimate(
    traffic: Traffic, device: str, gpu: str | None = None, ttft_bound_s: float = 1.0
) -> dict[str, Any]:
    """Estimate the gain with the store's settings, calibration and passages. It writes nothing."""
    spec = ModelSpec.find((settings := traffic.folder.settings).model)
    card = None if gpu is None else gpu_spec_named(gpu)
    dtype = (
        gpu_dtype(settings.dtype, spec) if card else choose_dtype(settings.dtype, choose_device(device), spec)
    )
    kv_dtype = choose_kv_dtype(settings.kv_dtype, dtype)
    totals, bad = replay_log(replay := Replay(traffic.folder, spec, spec.kv_spec(dtype), kv_dtype), traffic)
    counts, unfused = replay.counts, replay.counts["prefix_tokens"]
    budgets = [
        {
            "disk_budget": disk.budget,
            "disk_bytes": disk.peak_disk_bytes,
            "computed_tokens": (computed := disk.counts["computed_tokens"]),
            "encoded_tokens": disk.counts["encoded_tokens"],
            "probe_tokens": disk.counts["probe_tokens"],
            "gain": unfused / computed,
            "busy": (work := {name: busy.counts[name] for name in _WORK}),
            "gain_with_encoding": unfused / sum(work.values()),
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
        "prefix": {"computed_tokens": unfused},
        **{name: fused.pop(name) for name in ("gain", "gain_with_encoding")},
        "fused": fused
        | {name: counts[name] for name in _PARTS}
        | {"requests": counts["fused_requests"], "indexed_tokens": replay.disk.counts["indexed_tokens"]},
        "warm_up": _warm_up(totals),
        "disk_budgets": budgets,
    }
    if card:
        arrivals = [seconds for seconds, *_ in totals]
        times = forecast.forecast(
            replay.served, arrivals, ModelSizes.of(spec, dtype, kv_dtype), card, ttft_bound_s
        )
        result["forecast"] = {"gpu": str(gpu).lower(), **times}
    min_gain = min(result["gain"], result["forecast"]["time_gain"]) if card else result["gain"]
    result["pays"] = min_gain >= _MIN_GAIN and result["gain_with_encoding"] >= 1
    return result | {"verdict": _verdict(result)}


def describe(result: Mapping[str, Any]) -> str:
    fused, total, warm = result["fused"], result["prompt_tokens"], result["warm_up"]
    unfused, computed = result["prefix"]["computed_tokens"], fused["computed_tokens"]
    columns = {"disk budget": "{}", "used": "{}", "encoded tokens": "{:,}"}
    columns |= {"gain": "{:.2f}x", "with encoding": "{:.2f}x"}
    names = ("encoded_tokens", "gain", "gain_with_encoding")
    rows = [
        (decimal(budget["disk_budget"]), decimal(budget["disk_bytes"]), *map(budget.get, names))
        for budget in result["disk_budgets"]
    ]
    lines = [
        f"{result['requests']:,} requests have {total:,} prompt tokens for {result['model']}.",
        f"With a prefix cache alone, {unfused:,} are computed ({unfused / total:.0%}).",
        f"With fusion, {computed:,} are ({computed / total:.0%}), for a gain of {result['gain']:.2f}x.",
        "Of all tokens,",
        *(f"  {fused[part] / total:6.1%} {wording}" for part, wording in _PARTS.items()),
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
    for entry in result["bad_lines"]["causes"]:
        named = ", ".join([*map(str, entry["lines"]), *["..."] * (entry["count"] > len(entry["lines"]))])
        lines.append(f"Lines left out: {entry['count']:,}, since {entry['cause']}: {named}")
    return "\n".join([*lines, result["verdict"]])
