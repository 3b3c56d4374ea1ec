"""What an engine returns for a request: how the prefill went, and each decoded token."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from qcfuse.prompt.tokens import Prompt
from qcfuse.request import Request
from qcfuse.types import Plan, Stats


@dataclass(frozen=True, kw_only=True)
class PrefillInfo:
    """How a prompt's KV came about."""

    recomputed: Sequence[int]
    """The context positions that ran through the model, in order."""
    fused: bool = False
    ratio: float | None = None
    """The share of the cached tokens that was chosen for recomputing, if any were fused."""
    selection_rows: float = 0.0
    """What choosing them cost, in rows run through the whole model."""
    cached_prefix: int = 0
    found: Sequence[str | None] = ()
    """For each span beyond the cached prefix, the tier that had it, or None. Empty if none was looked for."""
    resumed: bool = False
    """Whether the cached prefix was an earlier turn's fused KV."""
    fallback_reason: str | None = None
    plan: Plan | None = None

    def loaded(self, prompt: Prompt) -> int:
        """How many tokens had their KV from the store. A passage that was missed has just been encoded."""
        hits = (span for span, tier in zip(prompt.spans[::-1], self.found[::-1], strict=False) if tier)
        stored = [range(max(span.start, self.cached_prefix), span.end) for span in hits]
        before = partial(bisect_left, self.recomputed)
        return sum(len(own) - before(own.stop) + before(own.start) for own in stored if own)

    def stats(self, request: Request, phases_ms: dict[str, float], decode_tokens_per_s: float) -> Stats:
        prompt, tiers = request.prompt, Counter(filter(None, self.found))
        return Stats(
            prompt_tokens=len(prompt.tokens),
            context_tokens=len(prompt.context),
            recomputed_tokens=len(self.recomputed),
            reused_tokens=len(prompt.context) - len(self.recomputed),
            ratio=self.ratio,
            cached_prefix_tokens=self.cached_prefix,
            resumed=self.resumed,
            look_alike_tokens=len({*request.forced_positions}.intersection(self.recomputed)),
            found_tokens=len(prompt.context) if prompt.found else 0,
            chunk_hits=tiers.total(),
            chunk_misses=len(self.found) - tiers.total(),
            tier_hits=dict(tiers),
            method_used=request.selector.name if request.selector and self.fused else "full",
            fallback_reason=self.fallback_reason,
            ttft_ms=sum(phases_ms.values()),
            decode_tokens_per_s=decode_tokens_per_s,
            phases_ms=phases_ms,
            plan=self.plan,
        )


@dataclass(frozen=True)
class TokenOutput:
    token: int
    ends: bool
    """Whether it is an end token."""
    logprob: float | None = None
    top_logprobs: dict[int, float] = field(default_factory=dict)
    prefill: PrefillInfo | None = None
    """Comes with the first token."""
    refreshed_rows: float = 0.0
    """What the method ran while decoding, up to this token. Only the embedded engine counts it."""


def possible(logprobs: Iterable[tuple[int, float]]) -> dict[int, float]:
    """Without the tokens that a grammar rules out."""
    return {token: value for token, value in logprobs if value > -1e30}


class Scores(NamedTuple):
    """Follows the last step of a request that has `scored` tokens."""

    logprobs: Tensor
    """[scored, vocabulary]: at the place of each, after the prompt and those before it."""


TokenStream = Generator[TokenOutput | Scores, None, None]
