"""A method with its own KV transform: damp the values of each chunk's first tokens before they are stored.

Encoded with nothing before them, those tokens attract attention that they would not get in a real prompt.
"""

from dataclasses import dataclass

from torch import Tensor

from qcfuse import QueryAttention


@dataclass(frozen=True, kw_only=True)
class QuietStarts(QueryAttention):
    name: str = "quiet-starts"
    encoding: str = "bare"
    tokens: int = 2
    gain: float = 0.5

    def transform_kv(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        values = values.clone()
        values[:, : self.tokens] *= self.gain
        return keys, values
