"""SAECache (Fang et al., arXiv 2605.18825).

A block is in one of four queues: evict-first, structural, chat or agent. In the last three, its priority is
queue weight * type weight * survival / idle time. That much is the paper's. These rules are QCFuse's:

- A structural block is one that two conversations share. Its survival is 1 - (offset / largest) ** gamma.
- A turn is an agent's if it has tool output, or if its gap is likelier under the agents' log-normal. Survival
  in both queues is a log-normal that is fitted to recent gaps, times the odds of a next turn.
- Evict-first has generated and part-filled blocks, and turns of low worth. Worth is the chance of a next turn
  per second in the cache. It is low if recent turns of higher worth would have filled the cache.
- A type's weight is its rate of reuse, and a queue's is its hits per block, each relative to the average.
- `predictor.py` decides what counts as a next turn, and predicts whether one will come.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Hashable
from typing import NamedTuple

from qcfuse.cache.eviction.policy import BLOCK_KINDS, BlockHistory, EvictionPolicy, Key, Order, Visit
from qcfuse.cache.eviction.predictor import (
    ContinuationPredictor,
    ConversationTurn,
    GapDistribution,
    GroupRates,
    decay,
    fit_gamma,
    is_next_turn,
    predictor_features,
    prior_chance,
)

LEARNED = ("predictor", "survival", "position", "types", "queues")

_EVICT_FIRST, _STRUCTURAL = "evict-first", "structural"
_FACTS = 5 + len(BLOCK_KINDS)
_VISITS_PER_STEP = 8
_VISITS_PER_ROUND = 32
_VISITS_WEIGHED = 1024
_STAY_IN_GAPS = 1.5
"""How long a block must be able to stay in the cache, in median gaps, to be worth caching."""
_MIN_AGE_S = 1e-3


class _Block(NamedTuple):
    queue: str
    kind: str
    grade: int
    """If structural, its offset rounded down to a power of 2. Otherwise 2 log2(odds of a next turn)."""
    tick: int
    turn: ConversationTurn


class _Bid(NamedTuple):
    worth: float
    block_seconds: float
    time: float


class SAECache(EvictionPolicy):
    """Evicts from the evict-first queue, and then by the priority that the module's docstring gives."""

    def __init__(self, without: Collection[str] = ()) -> None:
        """The parts of `LEARNED` that are in `without` keep their starting values."""
        self._learns = set(LEARNED) - set(without)
        self.gaps = {"chat": GapDistribution(4.15, 0.97), "agent": GapDistribution(1.0, 0.97)}
        self.gamma = 1.0
        self.type_weights: dict[str, float] = {}
        self.queue_weights: dict[str, float] = {}
        self._min_worth = 0.0
        self._predictor = ContinuationPredictor(_FACTS)
        self._by_type, self._by_queue, self._by_offset = (
            GroupRates[str](),
            GroupRates[str](),
            GroupRates[int](),
        )
        self._blocks = BlockHistory[_Block]()
        self._held: dict[Key, tuple[str, int]] = {}
        self._sizes: Counter[tuple[str, int]] = Counter()
        self._bids: deque[_Bid] = deque(maxlen=_VISITS_WEIGHED)
        self._now, self._tick, self._visits, self._largest_offset, self._capacity = 0.0, 0, 0, 1, math.inf

    def see(self, visit: Visit) -> None:
        self._now = visit.time
        known = self._recognise(visit)
        previous = self._continued(known)
        shared = len(known) if previous is None else sum(block.queue == _STRUCTURAL for block in known)
        turn, queue, grade = self._turn(visit, previous, len(known), shared)
        self._largest_offset = max(self._largest_offset, shared)
        for offset, (key, kind) in reversed(list(enumerate(zip(visit.keys, visit.kinds, strict=True)))):
            self._tick += 1
            self._by_type.base[kind] += 1
            if offset < shared:
                block = _Block(_STRUCTURAL, kind, 1 << offset.bit_length() >> 1, self._tick, turn)
            else:
                block = _Block(queue if offset < turn.length else _EVICT_FIRST, kind, grade, self._tick, turn)
            self._blocks.note(key, block)
            if key in self._held:
                self._sizes[self._held[key]] -= 1
                self.stored(key)
        self._learn()

    def place(self, key: Key) -> tuple[Hashable, Order]:
        block = self._blocks.get(key)
        if block is None or block.queue == _EVICT_FIRST:
            return _EVICT_FIRST, (block.tick if block else 0,)
        return block[:3], (block.tick,)

    def priority(self, key: Key) -> Order:
        block = self._blocks.get(key)
        if block is None or block.queue == _EVICT_FIRST:
            return -1, block.tick if block else 0
        age = max(self._now - block.turn.time, _MIN_AGE_S)
        if gaps := self.gaps.get(block.queue):
            survival = gaps.survival(age) * 2 ** (block.grade / 2)
        else:
            survival = decay(block.grade / self._largest_offset, self.gamma)
        weight = self.queue_weights.get(block.queue, 1) * self.type_weights.get(block.kind, 1)
        return weight * survival / age, block.tick

    def stored(self, key: Key) -> None:
        block = self._blocks.get(key)
        self._held[key] = group = (block.queue, block.grade) if block else (_EVICT_FIRST, 0)
        self._sizes[group] += 1

    def dropped(self, key: Key) -> None:
        self._sizes[self._held.pop(key)] -= 1
        self._capacity = len(self._held)

    def _recognise(self, visit: Visit) -> list[_Block]:
        """The leading blocks that were seen before. Each is a hit, or a miss after eviction."""
        known = []
        for key in visit.keys:
            if (block := self._blocks.get(key)) is None:
                break
            known.append(block)
            self._by_type.events[block.kind] += 1
            if block.queue != _EVICT_FIRST and key in self._held:
                self._by_queue.events[block.queue] += 1
                if block.queue == _STRUCTURAL:
                    self._by_offset.events[block.grade] += 1
        return known

    def _continued(self, known: list[_Block]) -> ConversationTurn | None:
        """The turn that a visit continues, if it repeats more than a template."""
        if not known or known[-1].queue == _STRUCTURAL:
            return None
        return known[-1].turn if is_next_turn(known[-1].turn, len(known), known[-1].kind) else None

    def _turn(
        self, visit: Visit, previous: ConversationTurn | None, known: int, shared: int
    ) -> tuple[ConversationTurn, str, int]:
        """Record the visit as a turn, and choose the queue and grade of the blocks that it does not share."""
        gap = self._now - previous.time if previous else 0.0
        queue = "agent" if "tool" in visit.kinds else "chat"
        if previous and queue == "chat":
            queue = max(self.gaps, key=lambda name: self.gaps[name].log_likelihood(gap))
        if previous and not previous.continued:
            previous.continued = True
            if "survival" in self._learns:
                previous.gaps.add(gap)
        number, length = previous.number + 1 if previous else 1, max(known, visit.prefilled)
        turn = ConversationTurn(self._now, number, length, self.gaps[queue])
        if length == shared:
            return turn, _EVICT_FIRST, 0
        chance = prior_chance(number)
        if "predictor" in self._learns:
            facts = [math.log1p(count) / 2 for count in (number - 1, gap, length, length - known, shared)]
            facts += [float(kind in visit.kinds) for kind in BLOCK_KINDS]
            chance = self._predictor.chance(turn, predictor_features(facts, visit.hidden))
        stay = _STAY_IN_GAPS * math.exp(turn.gaps.mu)
        self._bids.append(bid := _Bid(chance / stay, (length - shared) * stay, self._now))
        grade = round(2 * math.log2((chance + 0.01) / (1.01 - chance)))
        return turn, queue if bid.worth >= self._min_worth else _EVICT_FIRST, grade

    def _learn(self) -> None:
        self._visits += 1
        if self._visits % _VISITS_PER_STEP == 0 and self._bids and "predictor" in self._learns:
            self._predictor.learn(self._now)
        if self._visits % _VISITS_PER_ROUND:
            return
        for (queue, grade), size in self._sizes.items():
            if queue != _EVICT_FIRST:
                self._by_queue.base[queue] += size
            if queue == _STRUCTURAL:
                self._by_offset.base[grade] += size
        self._min_worth = self._worth_threshold()
        if "types" in self._learns:
            self.type_weights = {kind: min(max(r, 0.1), 5) for kind, r in self._by_type.relative().items()}
        if "queues" in self._learns:
            self.queue_weights = {name: min(max(r, 0.1), 3) for name, r in self._by_queue.relative().items()}
        if "position" in self._learns:
            rates = self._by_offset.relative()
            self.gamma = fit_gamma({offset / self._largest_offset: rate for offset, rate in rates.items()})

    def _worth_threshold(self) -> float:
        """The worth above which the recent turns would just have filled the cache."""
        if self._bids and self._now > self._bids[0].time:
            room = self._capacity * (self._now - self._bids[0].time)
            for bid in sorted(self._bids, reverse=True):
                if (room := room - bid.block_seconds) < 0:
                    return bid.worth
        return 0.0
