"""Learned Prefix Caching (NeurIPS 2025), which keeps the conversations that are likely to continue.

This version predicts the next turn with SAECache's network, from the turn's number and the embedding that
`TopicEmbedder` makes. With no text, as in the memory tiers, it has only the number and the times. It does not
count how often a block is shared, so a burst of other prompts can push out a system prompt.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from tokenizers import Tokenizer
from torch import Tensor

from qcfuse.cache.eviction.policy import BlockHistory, EvictionPolicy, Key, Order, Visit
from qcfuse.cache.eviction.predictor import (
    ContinuationPredictor,
    ConversationTurn,
    GapDistribution,
    is_next_turn,
    predictor_features,
)
from qcfuse.models.embedder import DEFAULT_EMBEDDER, Embedder
from qcfuse.prompt.tokens import Prompt

_MESSAGES = 5
_WORDS = 512
_VISITS_PER_STEP = 8
_GRADES_PER_NAT = 4
_MIN_CHANCE = 1e-4


class TopicEmbedder:
    """Embeds a prompt's last user messages with a small frozen model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._embedder = tokenizer, Embedder(DEFAULT_EMBEDDER, "cpu")

    def __call__(self, prompt: Prompt) -> Tensor:
        turns = [prompt.tokens[a:b] for (a, role), (b, _) in pairwise(prompt.roles) if role == "user"]
        texts = [self._tokenizer.decode(turn) for turn in turns[-_MESSAGES:]] or [""]
        pieces = [" ".join(text.split()[: _WORDS // len(texts)]) for text in texts]
        return torch.from_numpy(self._embedder.query(pieces)[0])


class _Block(NamedTuple):
    grade: int
    """The rounded log-odds of another turn. Blocks of one grade are evicted in order of age."""
    tick: int
    turn: ConversationTurn
    chain: Sequence[Key]
    """All the blocks of that turn."""
    shared: bool
    """Whether it has served several conversations."""
    outdated: bool = False


class LPC(EvictionPolicy):
    """Scores a block p d / (p d + 1 - p), for a chance p of another turn and d = exp(-idle / mean gap).

    It ranks by the score's log-odds, logit(p) - idle / mean gap, which order alike and cannot underflow.
    """

    def __init__(self) -> None:
        self._gaps, self._predictor = GapDistribution(4.15, 0.97), ContinuationPredictor(1)
        self._blocks = BlockHistory[_Block]()
        self._outdated: list[Key] = []
        self._now, self._tick, self._visits = 0.0, 0, 0

    def see(self, visit: Visit) -> None:
        self._now = visit.time
        known = next((n for n, key in enumerate(visit.keys) if key not in self._blocks), len(visit.keys))
        last = self._blocks[visit.keys[known - 1]] if known else None
        if last and (last.shared or not is_next_turn(last.turn, known, visit.kinds[known - 1])):
            last = None
        if last and not last.turn.continued:
            last.turn.continued = True
            self._gaps.add(self._now - last.turn.time)
        turn = ConversationTurn(
            self._now, last.turn.number + 1 if last else 1, max(known, visit.prefilled), self._gaps
        )
        chance = self._predictor.chance(turn, predictor_features([math.log(turn.number)], visit.hidden))
        grade = round(_GRADES_PER_NAT * math.log((chance + _MIN_CHANCE) / (1 - chance + _MIN_CHANCE)))
        for offset, key in reversed(list(enumerate(visit.keys))):
            self._tick += 1
            shared = offset < known and (last is None or self._blocks.get(key, last).shared)
            self._blocks.note(key, _Block(grade, self._tick, turn, visit.keys, shared))
        self._outdated = []
        for key in last.chain[known:] if last else ():
            if last and (block := self._blocks.get(key)) and block.turn is last.turn:
                self._blocks[key] = block._replace(outdated=True)
                self._outdated.append(key)
        self._visits += 1
        if self._visits % _VISITS_PER_STEP == 0:
            self._predictor.learn(self._now)

    def moved(self) -> Sequence[Key]:
        return self._outdated

    def place(self, key: Key) -> tuple[Hashable, Order]:
        block = self._blocks.get(key)
        return (None, (0,)) if block is None else (None if block.outdated else block.grade, (block.tick,))

    def priority(self, key: Key) -> Order:
        block = self._blocks.get(key)
        if block is None or block.outdated:
            return -math.inf, block.tick if block else 0
        return block.grade / _GRADES_PER_NAT - (self._now - block.turn.time) / self._gaps.mean, block.tick
