"""Running a log through a `Replay`, and saying what came of it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from qcfuse.config import DEFAULT_TENANT
from qcfuse.correction.profile import load_profile
from qcfuse.errors import DocumentError, RequestError
from qcfuse.finding.finder import scope_of
from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype, choose_kv_dtype
from qcfuse.progress import notice
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.tokens import Chunk
from qcfuse.rag.catalogue import Catalogue
from qcfuse.server.service import Defaults
from qcfuse.store.folder import StoreFolder
from qcfuse.store.passages.index import PassageIndex
from qcfuse_eval.estimating.log import BadLines, Logged, cause_of, read_log
from qcfuse_eval.estimating.ragpulse import RagPulse
from qcfuse_eval.estimating.replay import Replay
from qcfuse_eval.report import table
from qcfuse_kernels.quantise import dtype_name

_START_S = 1.0
"""The index takes a time of 0 for none."""
_STEPS = 20
_WORTH_IT, _WARM = 1.1, 0.9
_REQUESTS_A_NOTICE = 10_000
_PARTS = {
    "cached_prefix_tokens": "came from the prefix cache",
    "reused_tokens": "came from cached passages",
    "unknown_tokens": "were no known passage",
    "missed_tokens": "were passages whose KV was not on the disk",
    "look_alike_tokens": "were passages that look alike",
    "recomputed_tokens": "were recomputed",
}


def _stored_chunks(folder: StoreFolder, prompts: PromptBuilder) -> Iterator[Chunk]:
    """The default tenant's documents, and what it has precomputed."""
    if folder.exists():
        catalogue = Catalogue(folder.catalogue)
        sources = (
            catalogue.source(DEFAULT_TENANT, number) for number in range(catalogue.added(DEFAULT_TENANT))
        )
        yield from (prompts.chunk(source, DEFAULT_TENANT) for source in sources if source)
        index = PassageIndex(folder.passages)
        own = index.owners() - {known.owner for known in index.learned()}
        for owner in sorted(own):
            for scope, text in index.texts([owner]):
                if scope == scope_of(DEFAULT_TENANT, prompts):
                    yield Chunk(tuple(text.tokens.tolist()), owner)


def _run(replay: Replay, requests: Iterable[Logged], rate: float, bad: BadLines) -> list[tuple[float, ...]]:
    """After each request: the seconds so far, and the tokens computed without fusion and with it."""
    now, origin, course = _START_S, None, list[tuple[float, ...]]()
    for line, time, query in requests:
        if time is not None and origin is None:
            origin = time - now
        now = now + 1 / rate if time is None or origin is None else max(now, time - origin)
        try:
            replay.serve(query, now)
        except RequestError as error:
            bad.add(line, cause_of(error))
            continue
        course.append((now - _START_S, replay.counts["prefix_tokens"], replay.disk.counts["computed_tokens"]))
        if len(course) % _REQUESTS_A_NOTICE == 0:
            notice(f"{len(course):,} requests so far.")
    replay.settle()
    return course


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
    if result["gain"] < _WORTH_IT:
        part = max(("unknown_tokens", "missed_tokens", "look_alike_tokens"), key=fused.get)
        verdict = f"Fusion will not pay on this traffic: most of the tokens that it computes {_PARTS[part]}."
        if result["warm_up"]["gain_in_second_half"] >= _WORTH_IT:
            verdict += " It does better in the second half, so try a longer log."
    elif result["gain_with_encoding"] < 1:
        verdict = (
            "Fusion will not pay on a busy server: first tokens come sooner, but encoding costs more than "
            "they save."
        )
    else:
        verdict = "Fusion pays on this traffic."
    if best["gain"] >= _WORTH_IT * result["gain"]:
        verdict += (
            f" A disk budget of {decimal(best['disk_bytes'])} would raise the gain to {best['gain']:.2f}x."
        )
    return verdict


def estimate(
    log: Path, folder: StoreFolder, defaults: Defaults, device: str, rate: float, *, indexed: bool
) -> dict[str, Any]:
    """With the `folder`'s settings, calibration and passages. It writes nothing."""
    spec, bad = ModelSpec.find(folder.settings.model), BadLines()
    dtype = choose_dtype(folder.settings.dtype, choose_device(device), spec)
    prompts, kv_dtype = PromptBuilder(spec), choose_kv_dtype(folder.settings.kv_dtype, dtype)
    pulse = RagPulse(log, prompts) if log.is_dir() else None
    replay = Replay(folder, spec, prompts, load_profile(folder, spec), (dtype, kv_dtype))
    with closing(replay.finder):
        replay.know(list(_stored_chunks(folder, prompts)), defaults.method)
        if pulse and indexed:
            replay.know(prompts.chunks(pulse.passages(), DEFAULT_TENANT), defaults.method)
        requests = pulse.requests(defaults, bad) if pulse else read_log(log, defaults, prompts, bad)
        if not (course := _run(replay, requests, rate, bad)):
            causes = "".join(f" At line {lines[0]}, {cause}." for cause, lines in [*bad.lines.items()][:3])
            raise DocumentError(f"{log} has no request that can be served.{causes}")
    counts, alone = replay.counts, replay.counts["prefix_tokens"]
    budgets = [
        {
            "disk_budget": disk.budget,
            "disk_bytes": disk.most_bytes,
            "computed_tokens": (computed := disk.counts["computed_tokens"]),
            "encoded_tokens": disk.counts["encoded_tokens"],
            "gain": alone / computed,
            "gain_with_encoding": alone / (computed + disk.counts["encoded_tokens"] + counts["probe_tokens"]),
        }
        for disk in replay.disks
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
        | {name: counts[name] for name in (*_PARTS, "probe_tokens")}
        | {"requests": counts["fused_requests"], "indexed_tokens": replay.disk.counts["indexed_tokens"]},
        "warm_up": _warm_up(course),
        "disk_budgets": budgets,
    }
    result["pays"] = result["gain"] >= _WORTH_IT and result["gain_with_encoding"] >= 1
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
        f"With fusion, {computed:,} are ({computed / whole:.0%}), which is {result['gain']:.2f}x fewer.",
        "Of all tokens,",
        *(f"  {fused[part] / whole:6.1%} {wording}" for part, wording in _PARTS.items()),
        f"Encoding takes {fused['encoded_tokens']:,} more and probing {fused['probe_tokens']:,}, "
        f"which leaves {result['gain_with_encoding']:.2f}x.",
        f"It is warm within {warm['requests']:,} requests, and gains {warm['gain_in_second_half']:.2f}x "
        "in the log's second half.",
        f"Its {result['kv_dtype']} KV takes up to {decimal(fused['disk_bytes'])}.",
        f"\n{table(columns, rows)}\n",
    ]
    for own in result["bad_lines"]["causes"]:
        named = ", ".join([*map(str, own["lines"]), *["..."] * (own["count"] > len(own["lines"]))])
        lines.append(f"Lines left out: {own['count']:,}, since {own['cause']}: {named}")
    return "\n".join([*lines, result["verdict"]])
