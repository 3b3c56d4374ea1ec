"""What ordinary and fused prefills have really cost, and when to try the kind that seems slower."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

_LEARNING_RATE = 0.5
_LARGEST_ERROR = 4
"""One stall must not swing an estimate far."""
_STALE_AFTER = 3
"""Once a kind has lost so often without being timed, its next time replaces the estimate."""
_TRIAL_SHARE = 0.02
"""Of the time, what trials of the slower kind may waste."""
_EAGER_SHARE, _EAGER_LOSSES = 0.25, 12
"""Fusion has more to win, so it gets this share for its first losses, and then ever less."""
_FIRST_TRIAL = 12
"""If no ordinary prefill has been timed by this request, it is one."""


class Belief(NamedTuple):
    """One rank's. The ranks' mean is used."""

    factor: float
    """Real over expected time."""
    just_timed: float
    ever_timed: float


@dataclass
class _Record:
    factor: float | None = None
    just_timed: bool = False
    untimed: int = 0
    """Its losses since it was last timed."""
    losses: int = 0
    """In a row."""
    credit: float = 0.0
    """Towards its next trial, which takes 1."""


def _size(rows: int) -> int:
    """Prompts are told apart by powers of four, since an engine may run the short ones in another way."""
    return (rows.bit_length() + 1) // 2


class Experience:
    def __init__(self) -> None:
        self._records: dict[bool, dict[int, _Record]] = {kind: defaultdict(_Record) for kind in (False, True)}
        self._choices = 0

    def belief(self, fused: bool, rows: int) -> Belief:
        """A size that has not been timed goes by the nearest that has."""
        records, size = self._records[fused], _size(rows)
        known = [(abs(other - size), own.factor) for other, own in list(records.items()) if own.factor]
        return Belief(min(known)[1] if known else 1.0, records[size].just_timed, bool(known))

    def learn(self, fused: bool, rows: int, factor: float) -> None:
        record, before = self._records[fused][_size(rows)], self.belief(fused, rows).factor
        error = min(max(factor / before, 1 / _LARGEST_ERROR), _LARGEST_ERROR)
        record.factor = factor if record.untimed >= _STALE_AFTER else before * error**_LEARNING_RATE
        record.just_timed, record.untimed = True, 0

    def gets_trial(self, fused: bool, rows: int, belief: Belief, slowdown: float) -> bool:
        """Whether this kind is to run, although it seems `slowdown` times as slow as the other.

        It goes only by what all ranks share, so they all answer alike.
        """
        winner, loser = (self._records[kind][_size(rows)] for kind in (not fused, fused))
        winner.losses, winner.credit = 0, 0.0
        winner.just_timed = loser.just_timed = False
        self._choices += 1
        loser.losses += 1
        loser.untimed += 1
        eager = _EAGER_SHARE * min(1, _EAGER_LOSSES / loser.losses) if fused else 0
        earned = max(eager, _TRIAL_SHARE) / max(slowdown - 1, 1)
        loser.credit = earned + (0 if belief.just_timed else loser.credit)
        if due := loser.credit >= 1 or not (fused or belief.ever_timed or self._choices % _FIRST_TRIAL):
            loser.credit = 0.0
        return due
