"""Traffic for a cache: a trace in Mooncake's format, or a generated mix."""

import random
from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

import torch
from pydantic import BaseModel, Field, StrictInt, ValidationError

from qcfuse.errors import DocumentError
from qcfuse.kv.eviction.policy import Visit
from qcfuse.rag.records import read_records

T = TypeVar("T")


class _Request(BaseModel):
    timestamp: Annotated[float, Field(strict=True, allow_inf_nan=False)]
    hash_ids: list[StrictInt]
    input_length: Annotated[int, Field(strict=True, ge=0)] | None = None


def read_trace(path: Path, block_tokens: int) -> list[Visit]:
    """In order of time. A request's last block counts as part-filled unless its length says otherwise."""
    visits = []
    parents: dict[int, int | None] = {}
    for place, record in read_records(path):
        try:
            request = _Request.model_validate(record)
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
        whole = len(keys) - (request.input_length != len(keys) * block_tokens)
        if keys:
            visits.append(Visit(request.timestamp / 1000, keys, ["unknown"] * len(keys), whole))
    if not visits:
        raise DocumentError(f"{path} has no request with a block.")
    return sorted(visits, key=lambda visit: visit.time)


class _Mix(NamedTuple):
    shares: tuple[float, float, float]
    """Of the sessions: RAG, chat and agent."""
    agent_goes_on: float


_HALVES = (_Mix((0.3, 0.6, 0.1), 0.3), _Mix((0.55, 0.15, 0.3), 0.9))
_SESSIONS_A_SECOND = 1.0
_TEMPLATES, _VARIANTS, _PASSAGES, _STATE = 12, 20, 5000, 96
_CHAT_GOES_ON = (0.1, 0.8)
_LONGEST_SESSION = 20

Blocks = list[tuple[int, str]]


class _Generator:
    def __init__(self, seed: int) -> None:
        self._draw, self._ids = random.Random(seed), count()
        self._topics = [self._noise() for _ in _CHAT_GOES_ON]
        self._chat_system, self._agent_system = self._new("system", 2), self._new("system", 8)
        self._passages = self._new("passage", _PASSAGES)
        self._popularity = list(accumulate(1 / rank for rank in range(1, _PASSAGES + 1)))
        heads = [self._new("system", 3) for _ in range(_TEMPLATES)]
        self._templates = [[head + self._new("system", 9) for _ in range(_VARIANTS)] for head in heads]

    def sessions(self, total: int) -> Iterator[Visit]:
        time = 0.0
        for number in range(total):
            time += self._draw.expovariate(_SESSIONS_A_SECOND)
            mix = _HALVES[2 * number // total]
            kinds = (self._rag(time), self._chat(time), self._agent(time, mix.agent_goes_on))
            yield from self._draw.choices(kinds, mix.shares)[0]

    def _rag(self, time: float) -> Iterator[Visit]:
        """One turn: a template whose head is shared more widely than its tail, and fused passages."""
        yield self._visit(time, self._draw.choice(self._popular(self._templates)), [], self._noise())
        for key, kind in (self._popular(self._passages) for _ in range(4)):
            yield Visit(time, [key], [kind], 1)

    def _chat(self, time: float) -> Iterator[Visit]:
        """It opens with a pasted text. Its topic shows in the hidden state, and decides how long it lasts."""
        topic = self._draw.randrange(len(self._topics))
        history = self._chat_system + self._new("user", self._draw.randint(0, 40))
        for _ in range(_LONGEST_SESSION):
            history = history + self._new("user", self._draw.randint(1, 6))
            thinking = self._new("reasoning", self._draw.randint(0, 4))
            yield self._visit(time, history, thinking, self._topics[topic] + 2 * self._noise())
            if self._draw.random() > _CHAT_GOES_ON[topic]:
                return
            history = history + self._new("assistant", self._draw.randint(1, 4))
            time += self._draw.lognormvariate(4.8, 0.7)

    def _agent(self, time: float, goes_on: float) -> Iterator[Visit]:
        """Each prompt ends with notes to itself, which the next one leaves out."""
        history = self._agent_system + self._new("user", 2)
        for _ in range(_LONGEST_SESSION):
            history = history + self._new("tool", self._draw.randint(1, 5))
            notes = self._new("reasoning", self._draw.randint(2, 10))
            yield self._visit(time, history + notes, self._new("assistant", 1), self._noise())
            if self._draw.random() > goes_on:
                return
            time += self._draw.lognormvariate(2.5, 0.7)

    def _new(self, kind: str, blocks: int) -> Blocks:
        return [(next(self._ids), kind) for _ in range(blocks)]

    def _popular(self, items: Sequence[T]) -> T:
        return self._draw.choices(items, cum_weights=self._popularity[: len(items)])[0]

    def _noise(self) -> torch.Tensor:
        return torch.randn(_STATE, generator=torch.Generator().manual_seed(self._draw.getrandbits(32)))

    @staticmethod
    def _visit(time: float, prompt: Blocks, generated: Blocks, hidden: torch.Tensor) -> Visit:
        keys, kinds = zip(*prompt, *generated, strict=True)
        return Visit(time, keys, kinds, len(prompt), hidden)


def generate_traffic(sessions: int, seed: int) -> list[Visit]:
    """Mostly chat in the first half, and in the second mostly RAG and agents that take many steps."""
    return sorted(_Generator(seed).sessions(sessions), key=lambda visit: visit.time)
