"""What counts of facts lost and won say about a method, allowing for chance."""

from math import comb, sqrt
from typing import NamedTuple

MOST_LOST = 0.1
KEEPS, LOSES = "keeps the facts", "loses facts"
_Z, _CHANCE = 1.96, 0.05


class Facts(NamedTuple):
    """Among the questions that were fused. An ordinary prefill says nothing about fusion."""

    questions: int
    kept: int
    lost: int
    won: int
    stale: int

    @property
    def most_lost(self) -> float:
        """The upper end of a 95% interval for lost less won, as a share of the facts that either side had.

        It is Newcombe's, from the Wilson intervals of the two shares.
        """
        if not (facts := self.kept + self.lost + self.won):
            return 1.0
        lost, won = self.lost / facts, self.won / facts
        up, down = _wilson(lost, facts, +1) - lost, won - _wilson(won, facts, -1)
        opposed = sqrt(lost * won / ((1 - lost) * (1 - won))) if lost and won else 0
        return min(1.0, lost - won + sqrt(up**2 + down**2 + 2 * opposed * up * down))

    @property
    def verdict(self) -> str:
        if not self.questions:
            return "never fused"
        if self.stale or _mid_p(self.lost, self.won) < _CHANCE:  # Only a cache can know an old value.
            return LOSES
        if not self.kept + self.lost:
            return "full prefill fails too"
        return KEEPS if self.most_lost <= MOST_LOST else "too few to tell"


def _wilson(share: float, count: int, side: int) -> float:
    spread = _Z * sqrt(share * (1 - share) / count + (_Z / 2 / count) ** 2)
    return (share + _Z**2 / 2 / count + side * spread) / (1 + _Z**2 / count)


def _mid_p(lost: int, won: int) -> float:
    """McNemar's test, one-sided: how often chance alone would lose so many of the answers that changed."""
    changed = lost + won
    more = sum(comb(changed, count) for count in range(lost + 1, changed + 1))
    return (2 * more + comb(changed, lost)) / 2 ** (changed + 1)
