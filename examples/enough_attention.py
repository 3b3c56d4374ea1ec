"""A method with its own budget: recompute just enough tokens to cover most of the question's attention."""

from dataclasses import dataclass

from torch import Tensor

from qcfuse import Context, Selector


@dataclass(frozen=True)
class EnoughAttention(Selector):
    name: str = "enough-attention"
    coverage: float = 0.8

    def score(self, context: Context) -> Tensor:
        # A token counts for as much as the head that attends to it most.
        return context.attention_by_head(context.critical_layers[0]).amax(0)

    def choose_ratio(self, context: Context, scores: Tensor, ratio: float) -> float:
        covered = scores.sort(descending=True).values.cumsum(0) / scores.sum()
        return float((covered < self.coverage).float().mean())
