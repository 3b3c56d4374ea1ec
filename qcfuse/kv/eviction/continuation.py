"""Predicting whether a request will get another turn."""

import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn, optim
from torch.nn.functional import binary_cross_entropy, pad

from qcfuse.kv.eviction.estimates import Gaps

Features = NDArray[np.float32]

_FOLDED_STATE = 64
_STATE_SCALE = 0.08
"""With the weight decay, it keeps the network from learning the state's noise by heart."""
_WIDTH = 32
_REMEMBERED = 4096
_BATCH = 128
_LEARNING_RATE = 0.003
_WEIGHT_DECAY = 0.3
_SHARE_CONTINUED = 0.75


@dataclass(slots=True, eq=False)
class Turn:
    """A visit, as a part of its conversation."""

    time: float
    number: int
    """Counted from 1 within its conversation."""
    length: int
    """The blocks that a next turn would begin with."""
    gaps: Gaps
    continued: bool = False


def continues(turn: Turn, repeated: int, kind: str) -> bool:
    """Whether a visit that repeats so many of a turn's blocks, the last of this kind, is its sequel.

    It must repeat more than the system prompt or, where blocks have no types, most of the turn.
    """
    untyped = kind in ("unknown", "passage")
    return repeated >= _SHARE_CONTINUED * turn.length if untyped else kind != "system"


def describe(facts: Sequence[float], hidden: Tensor | None) -> Features:
    """The predictor's input. A state of any size is folded to a fixed size and variance."""
    features = np.zeros(len(facts) + _FOLDED_STATE, np.float32)
    features[: len(facts)] = facts
    if hidden is not None:
        state = pad(hidden.float(), (0, -len(hidden) % _FOLDED_STATE)).view(-1, _FOLDED_STATE).sum(0)
        features[len(facts) :] = (
            (_STATE_SCALE * state / state.square().mean().sqrt()).nan_to_num(0, 0, 0).numpy()
        )
    return features


def usual_chance(number: int) -> float:
    """Before anything is learned: the longer a conversation has gone on, the likelier it is to go on."""
    return number / (number + 2)


class Predictor:
    """A three-layer perceptron, which learns a correction to `usual_chance`. It is deterministic."""

    def __init__(self, facts: int) -> None:
        self._samples: deque[tuple[Turn, Features]] = deque(maxlen=_REMEMBERED)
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

    def chance(self, turn: Turn, features: Features) -> float:
        """It keeps the turn, to learn from what becomes of it."""
        self._samples.append((turn, features))
        for weight, bias in self._views:  # For one row, NumPy's calls are several times quicker.
            features = np.maximum(total := weight @ features + bias, 0)
        usual = usual_chance(turn.number)
        return (1 + math.tanh((float(total[0]) + math.log(usual / (1 - usual))) / 2)) / 2

    def learn(self, now: float) -> None:
        """One step. A turn with no sequel yet counts against itself only as far as one is overdue."""
        turns, features = zip(*self._random.choices(self._samples, k=_BATCH), strict=True)
        with torch.inference_mode(False), torch.enable_grad():
            due = torch.tensor([1.0 if t.continued else 1 - t.gaps.survival(now - t.time) for t in turns])
            continued = torch.tensor([float(turn.continued) for turn in turns])
            self._optimiser.zero_grad()
            binary_cross_entropy(self._chances(turns, features) * due, continued).backward()
            self._optimiser.step()

    def _chances(self, turns: Sequence[Turn], features: Sequence[Features]) -> Tensor:
        usual = torch.tensor([usual_chance(turn.number) for turn in turns]).logit()
        return (self._net(torch.from_numpy(np.array(features)))[:, 0] + usual).sigmoid()
