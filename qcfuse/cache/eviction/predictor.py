"""What the learned policies estimate from recent traffic: gaps, reuse rates and the chance of a next turn."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn, optim
from torch.nn.functional import binary_cross_entropy, pad

G = TypeVar("G", bound=Hashable)
Features = NDArray[np.float32]

_DECAY_PER_GAP = 0.998
_PRIOR_GAPS = 8
_SHORTEST_GAP_S = 0.1
_MIN_SIGMA = 0.3
_DECAY_PER_ROUND = 0.95
_PRIOR_BASE = 10
_GAMMAS = [2 ** (step / 4) for step in range(-24, 13)]
_FOLDED_STATE = 64
_STATE_SCALE = 0.08
"""Together with the weight decay, this keeps the network from memorising noise in the hidden state."""
_WIDTH = 32
_MAX_SAMPLES = 4096
_BATCH = 128
_LEARNING_RATE = 0.003
_WEIGHT_DECAY = 0.3
_SHARE_CONTINUED = 0.75


class GapDistribution:
    """A log-normal distribution of the time between two turns, fitted online by maximum likelihood."""

    def __init__(self, mu: float, sigma: float) -> None:
        self.mu, self.sigma = mu, sigma
        self._weight = float(_PRIOR_GAPS)

    def add(self, seconds: float) -> None:
        self._weight = self._weight * _DECAY_PER_GAP + 1
        share, error = 1 / self._weight, self._z_score(seconds) * self.sigma
        self.mu += share * error
        self.sigma = max(_MIN_SIGMA, math.sqrt((1 - share) * (self.sigma**2 + share * error**2)))

    @property
    def mean(self) -> float:
        return math.exp(self.mu + self.sigma**2 / 2)

    def survival(self, seconds: float) -> float:
        return math.erfc(self._z_score(seconds) / math.sqrt(2)) / 2

    def log_likelihood(self, seconds: float) -> float:
        """The log-likelihood of a gap, without a term that is the same for any `GapDistribution`."""
        return -(self._z_score(seconds) ** 2) / 2 - math.log(self.sigma)

    def _z_score(self, seconds: float) -> float:
        return (math.log(max(seconds, _SHORTEST_GAP_S)) - self.mu) / self.sigma


class GroupRates(Generic[G]):
    """A moving average for each group, of its `events` (such as hits) per unit of its `base`."""

    def __init__(self) -> None:
        self.events: dict[G, float] = defaultdict(float)
        self.base: dict[G, float] = defaultdict(float)

    def relative(self) -> dict[G, float]:
        """End a round, and give each group's rate over the overall rate. With little data it is near 1."""
        events, base = sum(self.events.values()), sum(self.base.values())
        if not (events and base):
            return {}
        prior = _PRIOR_BASE * events / base
        rates = {
            group: (self.events[group] + prior) / (group_base * events / base + prior)
            for group, group_base in self.base.items()
        }
        for sums in (self.events, self.base):
            for group in sums:
                sums[group] *= _DECAY_PER_ROUND
        return rates


def decay(place: float, gamma: float) -> float:
    """The relative hit rate at `place`, which is a block's offset divided by the largest offset."""
    return 1 - place**gamma


def fit_gamma(rates: Mapping[float, float]) -> float:
    """The gamma whose `decay` best fits these hit rates by place, relative to the rate at place 0."""
    if len(rates) < 2 or 0 not in rates:
        return 1.0
    return min(
        _GAMMAS, key=lambda g: sum((decay(place, g) - r / rates[0]) ** 2 for place, r in rates.items())
    )


@dataclass(slots=True, eq=False)
class ConversationTurn:
    """One visit, seen as a turn of its conversation."""

    time: float
    number: int
    """Counted from 1 within its conversation."""
    length: int
    """How many blocks a next turn would begin with."""
    gaps: GapDistribution
    continued: bool = False


def is_next_turn(turn: ConversationTurn, repeated: int, kind: str) -> bool:
    """Whether a visit that repeats this many of a turn's blocks, the last of `kind`, is the next turn.

    It must repeat more than the system prompt or, where blocks have no types, most of the turn.
    """
    untyped = kind in ("unknown", "passage")
    return repeated >= _SHARE_CONTINUED * turn.length if untyped else kind != "system"


def predictor_features(facts: Sequence[float], hidden: Tensor | None) -> Features:
    """Build the predictor's input. A hidden state of any size is folded to a fixed size and variance."""
    features = np.zeros(len(facts) + _FOLDED_STATE, np.float32)
    features[: len(facts)] = facts
    if hidden is not None:
        state = pad(hidden.float(), (0, -len(hidden) % _FOLDED_STATE)).view(-1, _FOLDED_STATE).sum(0)
        features[len(facts) :] = (
            (_STATE_SCALE * state / state.square().mean().sqrt()).nan_to_num(0, 0, 0).numpy()
        )
    return features


def prior_chance(number: int) -> float:
    """The prior chance of another turn: the longer a conversation is, the likelier it is to go on."""
    return number / (number + 2)


class ContinuationPredictor:
    """A deterministic three-layer perceptron, which learns a correction to `prior_chance`."""

    def __init__(self, facts: int) -> None:
        self._samples: deque[tuple[ConversationTurn, Features]] = deque(maxlen=_MAX_SAMPLES)
        self._random = random.Random(0)
        draw = torch.Generator().manual_seed(0)
        with torch.inference_mode(False):
            sizes = pairwise((facts + _FOLDED_STATE, _WIDTH, _WIDTH, 1))
            first, second, last = layers = [nn.utils.skip_init(nn.Linear, *size) for size in sizes]
            for layer in layers:
                layer.weight.data.normal_(generator=draw).div_(math.sqrt(layer.in_features))
                layer.bias.data.zero_()
            last.weight.data.zero_()
        self._net = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), last)
        self._views = [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in layers]
        self._optimiser = optim.AdamW(
            self._net.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
        )

    def chance(self, turn: ConversationTurn, features: Features) -> float:
        """Predict the chance of another turn, and keep this turn as a training sample."""
        self._samples.append((turn, features))
        for weight, bias in self._views:  # For one row, NumPy's calls are several times quicker.
            features = np.maximum(total := weight @ features + bias, 0)
        usual = prior_chance(turn.number)
        return (1 + math.tanh((float(total[0]) + math.log(usual / (1 - usual))) / 2)) / 2

    def learn(self, now: float) -> None:
        """Take one training step.

        A turn with no next turn yet counts as a negative example only to the extent that one is overdue.
        """
        turns, features = zip(*self._random.choices(self._samples, k=_BATCH), strict=True)
        with torch.inference_mode(False), torch.enable_grad():
            due = torch.tensor([1.0 if t.continued else 1 - t.gaps.survival(now - t.time) for t in turns])
            continued = torch.tensor([float(turn.continued) for turn in turns])
            self._optimiser.zero_grad()
            binary_cross_entropy(self._chances(turns, features) * due, continued).backward()
            self._optimiser.step()

    def _chances(self, turns: Sequence[ConversationTurn], features: Sequence[Features]) -> Tensor:
        usual = torch.tensor([prior_chance(turn.number) for turn in turns]).logit()
        return (self._net(torch.from_numpy(np.array(features)))[:, 0] + usual).sigmoid()
