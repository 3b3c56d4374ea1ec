"""A method that drafts: recompute what any of the answer's first tokens would attend to."""

from dataclasses import dataclass

from torch import Tensor

from qcfuse import Context, Selector


@dataclass(frozen=True)
class DraftPeaks(Selector):
    name: str = "draft-peaks"
    tokens: int = 3

    def score(self, context: Context) -> Tensor:
        return context.draft(self.tokens).attention.amax(0)
