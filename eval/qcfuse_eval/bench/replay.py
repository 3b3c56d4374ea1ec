"""Replaying traffic through the eviction code that serves."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.kv.eviction import POLICIES, make_policy
from qcfuse.kv.eviction.budgeted import Budgeted
from qcfuse.kv.eviction.policy import Key, Order, Policy, Visit
from qcfuse.kv.eviction.saecache import LEARNED, SAECache
from qcfuse.progress import track
from qcfuse_eval.bench.harness import (
    Report,
)
from qcfuse_eval.bench.traffic import generate_traffic, read_trace
from qcfuse_eval.estimating.ragpulse import passages_asked
from qcfuse_eval.plots import plot_hit_rates
from qcfuse_eval.report import table


class Belady(Policy):
    """The bound: it knows the future, and drops the block whose next use is furthest off."""

    def __init__(self, visits: Sequence[Visit]) -> None:
        self._uses: dict[Key, list[float]] = defaultdict(lambda: [math.inf])
        for number in reversed(range(len(visits))):
            for key in visits[number].keys:
                self._uses[key].append(number)

    def see(self, visit: Visit) -> None:
        for key in visit.keys:
            self._uses[key].pop()

    def place(self, key: Key) -> tuple[Hashable, Order]:
        return None, (-self._uses[key][-1],)


class Replay:
    """A cache of `capacity` blocks. Only a chain's leading blocks can hit."""

    def __init__(self, policy: Policy, capacity: int) -> None:
        self._cache = Budgeted[Key, bool](capacity, policy)

    def hits(self, visit: Visit) -> int:
        cache, keys = self._cache, visit.keys
        hits = next((index for index, key in enumerate(keys) if not cache.peek(key)), len(keys))
        cache.see(visit)
        for parent, key in zip([None, *keys], keys, strict=False):
            if not cache.peek(key):
                cache.put(key, True, 1, parent)
        cache.make_room()
        return hits


ABLATIONS = {f"saecache-no-{part}": [part] for part in LEARNED} | {"saecache-no-learning": list(LEARNED)}
NAMES = (*POLICIES, "belady", *ABLATIONS)
_SNAPSHOTS = 40


def _policy(name: str, visits: Sequence[Visit]) -> Policy:
    if name in ABLATIONS:
        return SAECache(without=ABLATIONS[name])
    return Belady(visits) if name == "belady" else make_policy(name, of_passages=_are_passages(visits))


def _are_passages(visits: Sequence[Visit]) -> bool:
    return all(visit.kinds == ["passage"] for visit in visits)


def _learned(policy: SAECache, time: float) -> dict[str, Any]:
    gaps = {name: {"mu": own.mu, "sigma": own.sigma} for name, own in policy.gaps.items()}
    weights = {"types": policy.type_weights, "queues": policy.queue_weights}
    return {"time": time, **weights, "gamma": policy.gamma, "gaps": gaps}


def compare(visits: Sequence[Visit], policies: Sequence[str], capacities: Sequence[int]) -> dict[str, Any]:
    """`hit_rate` and `learned` are at the first capacity. The second half starts with the first's cache."""
    lookups, middle = [len(visit.keys) for visit in visits], len(visits) // 2
    rows: list[dict[str, Any]] = [{"capacity": c, "hit_rate": {}, "second_half": {}} for c in capacities]
    learned = []
    for row, name in track(list(product(rows, policies)), "Replaying", enabled=True):
        policy = _policy(name, visits)
        replay, hits = Replay(policy, row["capacity"]), []
        for number, visit in enumerate(visits, 1):
            hits.append(replay.hits(visit))
            due = number % math.ceil(len(visits) / _SNAPSHOTS) == 0
            if due and name == "saecache" and row is rows[0]:
                learned.append(_learned(cast(SAECache, policy), visit.time))
        row["hit_rate"][name] = sum(hits) / sum(lookups)
        row["second_half"][name] = sum(hits[middle:]) / sum(lookups[middle:])
    return {"hit_rate": rows[0]["hit_rate"], "lookups": sum(lookups), "capacities": rows, "learned": learned}


def measure(
    trace: Annotated[
        str,
        Argument(
            metavar="TRACE", help="A file in Mooncake's format, RAGPulse's folder, or the word generated."
        ),
    ],
    policies: Annotated[
        str, Option(help="With commas between. The word ablations adds SAECache less each learned part.")
    ] = "lru,lfu,lpc,saecache,belady",
    capacity: Annotated[str, Option(metavar="BLOCKS", help="One or more.")] = "2000,5000,10000,20000",
    block_tokens: Annotated[int, Option(min=1, help="The size of the trace's blocks.")] = 512,
    sessions: Annotated[int, Option(min=1, help="How many to generate.")] = 4000,
    seed: Annotated[int, Option(help="For generated traffic.")] = 0,
    plot: options.Plot = None,
) -> Report:
    capacities, names = (
        options.whole_numbers(capacity, "--capacity"),
        list(map(str.strip, policies.split(","))),
    )
    names = [own for name in names for own in (ABLATIONS if name == "ablations" else [name])]
    names = [options.one_of(NAMES, name, "policy") for name in dict.fromkeys(names)]
    if trace == "generated":
        label, visits = "Generated RAG, chat and agent traffic", generate_traffic(sessions, seed)
    elif Path(trace).is_dir():  # Each passage is a block, which serves in any place.
        asked = passages_asked(Path(trace))
        label, visits = "RAGPulse's passages", [Visit(time, [part], ["passage"], 1) for time, part in asked]
    else:
        label, visits = Path(trace).name, read_trace(Path(trace), block_tokens)
    result = {"traffic": label, **compare(visits, names, capacities)}
    runs = result["capacities"]
    columns = {"capacity, blocks": "{}"} | {f"{run['capacity']:,}": "{:s}" for run in runs}
    rows = [
        (name, *(f"{100 * run['hit_rate'][name]:.1f} ({100 * run['second_half'][name]:.1f})" for run in runs))
        for name in names
    ]
    text = (
        f"{label}: {result['lookups']:,} block lookups.\n"
        f"Hit rate in percent, and in brackets that of the second half alone.\n\n{table(columns, rows)}"
    )
    return Report(result, text, {plot: partial(plot_hit_rates, result)})
