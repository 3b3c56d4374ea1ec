"""A method that chooses each passage's primer: a passage is encoded behind its own ending."""

from collections.abc import Sequence
from dataclasses import dataclass

from qcfuse import QueryAttention


@dataclass(frozen=True, kw_only=True)
class ReadTwice(QueryAttention):
    name: str = "read-twice"
    ending: int = 32

    def primer_for(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens[-self.ending :]
