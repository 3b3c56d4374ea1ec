"""The hit rates of the real eviction policies, on a Mooncake trace, on RAGPulse or on generated traffic."""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate, count, product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, cast

import torch
from pydantic import BaseModel, Field, StrictInt, ValidationError
from typer import Argument, Option

from qcfuse import cli_options as options
from qcfuse.cache.eviction import make_policy
from qcfuse.cache.eviction.policy import BudgetedCache, EvictionPolicy, Key, Order, Visit
from qcfuse.cache.eviction.saecache import LEARNED, SAECache
from qcfuse.config import EVICTION_POLICIES
from qcfuse.errors import DocumentError
from qcfuse.rag.files import read_records
from qcfuse.utils.terminal import track
from qcfuse_eval.bench.harness import Report
from qcfuse_eval.estimating.ragpulse import passages_asked
from qcfuse_eval.plots import plot_hit_rates
from qcfuse_eval.tables import table

T = TypeVar("T")
Blocks = list[tuple[int, str]]
ABLATIONS = {f"saecache-no-{part}": [part] for part in LEARNED} | {"saecache-no-learning": list(LEARNED)}
NAMES = (*EVICTION_POLICIES, "belady", *ABLATIONS)
_SNAPSHOTS = 40


class _TraceRecord(BaseModel):
    timestamp: Annotated[float, Field(strict=True, allow_inf_nan=False)]
    hash_ids: list[StrictInt]
    input_length: Annotated[int, Field(strict=True, ge=0)] | None = None


def read_trace(path: Path, block_tokens: int) -> list[Visit]:
    """Read a Mooncake trace in time order. A last block counts as part-filled unless the length fills it."""
    visits = []
    parents: dict[int, int | None] = {}
    for place, record in read_records(path):
        try:
            request = _TraceRecord.model_validate(record)
        except ValidationError as error:
            first = error.errors()[0]
            raise DocumentError(
                f"{path}, {place}: {first['loc'][0] if first['loc'] else 'the record'} is wrong "
                f"({first['msg']}). Give a `timestamp` in milliseconds, and `hash_ids`."
            ) from None
        keys = request.hash_ids
        for parent, key in zip([None, *keys], keys, strict=False):
            if parents.setdefault(key, parent) != parent:
                raise DocumentError(
                    f"{path}, {place}: block {key} follows another block than it did before. "
                    "A hash id must stand for all the tokens up to its block's end."
                )
        full_blocks = len(keys) - (request.input_length != len(keys) * block_tokens)
        if keys:
            visits.append(Visit(request.timestamp / 1000, keys, ["unknown"] * len(keys), full_blocks))
    if not visits:
        raise DocumentError(f"{path} has no request with a block.")
    return sorted(visits, key=lambda visit: visit.time)


class _Mix(NamedTuple):
    shares: tuple[float, float, float]
    """The shares of sessions that are RAG, chat and agent."""
    agent_continues: float


_HALVES = (_Mix((0.3, 0.6, 0.1), 0.3), _Mix((0.55, 0.15, 0.3), 0.9))
_SESSIONS_PER_S = 1.0
_TEMPLATES, _VARIANTS, _PASSAGES, _HIDDEN_SIZE = 12, 20, 5000, 96
_CHAT_CONTINUES = (0.1, 0.8)
_MAX_TURNS = 20


class _TrafficGenerator:
    def __init__(self, seed: int) -> None:
        self._draw, self._ids = random.Random(seed), count()
        self._topics = [self._noise() for _ in _CHAT_CONTINUES]
        self._chat_system, self._agent_system = self._new_blocks("system", 2), self._new_blocks("system", 8)
        self._passages = self._new_blocks("passage", _PASSAGES)
        self._popularity = list(accumulate(1 / rank for rank in range(1, _PASSAGES + 1)))
        heads = [self._new_blocks("system", 3) for _ in range(_TEMPLATES)]
        self._templates = [[head + self._new_blocks("system", 9) for _ in range(_VARIANTS)] for head in heads]

    def sessions(self, total: int) -> Iterator[Visit]:
        time = 0.0
        for number in range(total):
            time += self._draw.expovariate(_SESSIONS_PER_S)
            mix = _HALVES[2 * number // total]
            kinds = (self._rag(time), self._chat(time), self._agent(time, mix.agent_continues))
            yield from self._draw.choices(kinds, mix.shares)[0]

    def _rag(self, time: float) -> Iterator[Visit]:
        """One RAG request: a template whose head is shared more widely than its tail, and fused passages."""
        yield self._visit(time, self._draw.choice(self._popular(self._templates)), [], self._noise())
        for key, kind in (self._popular(self._passages) for _ in range(4)):
            yield Visit(time, [key], [kind], 1)

    def _chat(self, time: float) -> Iterator[Visit]:
        """A chat that opens with pasted text. Its topic shows in the hidden state, and sets its length."""
        topic = self._draw.randrange(len(self._topics))
        history = self._chat_system + self._new_blocks("user", self._draw.randint(0, 40))
        for _ in range(_MAX_TURNS):
            history = history + self._new_blocks("user", self._draw.randint(1, 6))
            thinking = self._new_blocks("reasoning", self._draw.randint(0, 4))
            yield self._visit(time, history, thinking, self._topics[topic] + 2 * self._noise())
            if self._draw.random() > _CHAT_CONTINUES[topic]:
                return
            history = history + self._new_blocks("assistant", self._draw.randint(1, 4))
            time += self._draw.lognormvariate(4.8, 0.7)

    def _agent(self, time: float, continues: float) -> Iterator[Visit]:
        """An agent's steps. Each prompt ends with its reasoning, which the next prompt leaves out."""
        history = self._agent_system + self._new_blocks("user", 2)
        for _ in range(_MAX_TURNS):
            history = history + self._new_blocks("tool", self._draw.randint(1, 5))
            notes = self._new_blocks("reasoning", self._draw.randint(2, 10))
            yield self._visit(time, history + notes, self._new_blocks("assistant", 1), self._noise())
            if self._draw.random() > continues:
                return
            time += self._draw.lognormvariate(2.5, 0.7)

    def _new_blocks(self, kind: str, blocks: int) -> Blocks:
        return [(next(self._ids), kind) for _ in range(blocks)]

    def _popular(self, items: Sequence[T]) -> T:
        return self._draw.choices(items, cum_weights=self._popularity[: len(items)])[0]

    def _noise(self) -> torch.Tensor:
        return torch.randn(_HIDDEN_SIZE, generator=torch.Generator().manual_seed(self._draw.getrandbits(32)))

    @staticmethod
    def _visit(time: float, prompt: Blocks, generated: Blocks, hidden: torch.Tensor) -> Visit:
        keys, kinds = zip(*prompt, *generated, strict=True)
        return Visit(time, keys, kinds, len(prompt), hidden)


def generate_traffic(sessions: int, seed: int) -> list[Visit]:
    """Generate traffic that is mostly chat in its first half, and mostly RAG and long agent runs after."""
    return sorted(_TrafficGenerator(seed).sessions(sessions), key=lambda visit: visit.time)


class Belady(EvictionPolicy):
    """The optimal policy: it knows the future, and evicts the block whose next use is furthest."""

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


class SimulatedCache:
    """A simulated prefix cache of `capacity` blocks. Only a request's leading blocks can hit."""

    def __init__(self, policy: EvictionPolicy, capacity: int) -> None:
        self._cache = BudgetedCache[Key, bool](capacity, policy)

    def hits(self, visit: Visit) -> int:
        cache, keys = self._cache, visit.keys
        hits = next((index for index, key in enumerate(keys) if not cache.peek(key)), len(keys))
        cache.see(visit)
        for parent, key in zip([None, *keys], keys, strict=False):
            if not cache.peek(key):
                cache.put(key, True, 1, parent)
        cache.make_room()
        return hits


def _policy(name: str, visits: Sequence[Visit]) -> EvictionPolicy:
    if name in ABLATIONS:
        return SAECache(without=ABLATIONS[name])
    return Belady(visits) if name == "belady" else make_policy(name, of_passages=_are_passages(visits))


def _are_passages(visits: Sequence[Visit]) -> bool:
    return all(visit.kinds == ["passage"] for visit in visits)


def _snapshot(policy: SAECache, time: float) -> dict[str, Any]:
    gaps = {name: {"mu": gap.mu, "sigma": gap.sigma} for name, gap in policy.gaps.items()}
    weights = {"types": policy.type_weights, "queues": policy.queue_weights}
    return {"time": time, **weights, "gamma": policy.gamma, "gaps": gaps}


def compare(visits: Sequence[Visit], policies: Sequence[str], capacities: Sequence[int]) -> dict[str, Any]:
    """Replay `visits` under each policy and capacity. The top-level figures are for the first capacity."""
    lookups, middle = [len(visit.keys) for visit in visits], len(visits) // 2
    rows: list[dict[str, Any]] = [{"capacity": c, "hit_rate": {}, "second_half": {}} for c in capacities]
    learned = []
    for row, name in track(list(product(rows, policies)), "Replaying", enabled=True):
        policy = _policy(name, visits)
        replay, hits = SimulatedCache(policy, row["capacity"]), []
        for number, visit in enumerate(visits, 1):
            hits.append(replay.hits(visit))
            due = number % math.ceil(len(visits) / _SNAPSHOTS) == 0
            if due and name == "saecache" and row is rows[0]:
                learned.append(_snapshot(cast(SAECache, policy), visit.time))
        row["hit_rate"][name] = sum(hits) / sum(lookups)
        row["second_half"][name] = sum(hits[middle:]) / sum(lookups[middle:])  # With a warm cache.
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
    capacities = options.parse_ints(capacity, "--capacity")
    names = list(map(str.strip, policies.split(",")))
    names = [policy for name in names for policy in (ABLATIONS if name == "ablations" else [name])]
    names = [options.one_of(NAMES, name, "policy") for name in dict.fromkeys(names)]
    if trace == "generated":
        label, visits = "Generated RAG, chat and agent traffic", generate_traffic(sessions, seed)
    elif Path(trace).is_dir():  # Each passage is one block, which can hit at any position.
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
