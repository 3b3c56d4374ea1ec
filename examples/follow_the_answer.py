"""A method that recomputes more while decoding: at each step, the few tokens that the answer attends to most.

The idea is that of KVShare (arXiv 2503.16525), which weighs the attention by each token's error.
"""

from dataclasses import dataclass

from torch import Tensor

from qcfuse import DecodeStep, QueryAttention


@dataclass(frozen=True, kw_only=True)
class FollowTheAnswer(QueryAttention):
    name: str = "follow-the-answer"
    tokens: int = 3

    def recompute_while_decoding(self, step: DecodeStep) -> Tensor:
        attention = step.attention(2 * step.layers // 3)
        return attention.topk(min(self.tokens, len(attention))).indices
