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
    """How a prompt's prefill went: which of its KV was reused, and which was computed."""

    recomputed: Sequence[int]
    """The context positions that ran through the model, in order."""
    fused: bool = False
    ratio: float | None = None
    """The share of the cached tokens that was chosen for recomputing, if any were fused."""
    selection_rows: float = 0.0
    """What choosing them cost, in rows run through the whole model."""
    cached_prefix: int = 0
    found: Sequence[str | None] = ()
    """For each span past the cached prefix, the tier that had it, or None on a miss. Empty with no lookup."""
    resumed: bool = False
    """Whether the cached prefix was an earlier turn's fused KV."""
    fallback_reason: str | None = None
    plan: Plan | None = None

    def loaded(self, prompt: Prompt) -> int:
        """How many tokens' KV was loaded from the store. Misses, which were just encoded, do not count."""
        hits = (span for span, tier in zip(prompt.spans[::-1], self.found[::-1], strict=False) if tier)
        stored = [range(max(span.start, self.cached_prefix), span.end) for span in hits]
        computed_before = partial(bisect_left, self.recomputed)
        return sum(len(run) - computed_before(run.stop) + computed_before(run.start) for run in stored if run)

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
            found_tokens=len(prompt.context) if prompt.find_mode else 0,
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
    """One decoded token."""

    token: int
    ends: bool
    """Whether it is an end token."""
    logprob: float | None = None
    top_logprobs: dict[int, float] = field(default_factory=dict)
    prefill: PrefillInfo | None = None
    """Set on the first token only."""
    refreshed_rows: float = 0.0
    """The rows that the method has run while decoding so far. Only the embedded engine counts them."""


def allowed_logprobs(logprobs: Iterable[tuple[int, float]]) -> dict[int, float]:
    """Drop the tokens that a grammar has masked out."""
    return {token: value for token, value in logprobs if value > -1e30}


class ScoredLogprobs(NamedTuple):
    """The log-probabilities for a request's `scored` tokens. It follows the last token of the stream."""

    logprobs: Tensor
    """[scored, vocabulary]: the distribution at each scored token, given the prompt and those before it."""


TokenStream = Generator[TokenOutput | ScoredLogprobs, None, None]
