"""A method that corrects placed KV from the whole prompt: it shrinks the values that all passages share."""

from dataclasses import dataclass

from torch import Tensor

from qcfuse import Context, QueryAttention


@dataclass(frozen=True, kw_only=True)
class CentredValues(QueryAttention):
    name: str = "centred-values"
    corrected: bool = False
    shrink: float = 0.1

    def correct_kv(self, context: Context, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return keys, values - self.shrink * values.mean(0)
