"""What an engine offers, and what it answers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from torch import Tensor

from qcfuse.engines.chunks import ChunkStore
from qcfuse.fusion.seam import Geometry
from qcfuse.fusion.select import Scored
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.prompt.window import Window
from qcfuse.request import Recipe, Request
from qcfuse.store.passages.removals import Removed
from qcfuse.trace import Trace
from qcfuse.types import Plan, Stats

TOO_COMPLEX = "A JSON schema in the request is too complex to follow. Make it smaller or simpler."


@dataclass(frozen=True, kw_only=True)
class Prefill:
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
            look_alike_tokens=len({*request.distrusted}.intersection(self.recomputed)),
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
class Step:
    token: int
    ends: bool
    """Whether it is an end token."""
    logprob: float | None = None
    top_logprobs: dict[int, float] = field(default_factory=dict)
    prefill: Prefill | None = None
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


Steps = Generator[Step | Scores, None, None]


class Engine(Protocol):
    """Safe to call from several threads."""

    stored_geometry: Geometry
    """The shape and dtype of stored KV, all ranks together."""
    memory: str
    """Says how much KV is kept in memory."""
    window: Window

    @property
    def chunks(self) -> ChunkStore | None:
        """Its KV store, if that is in this process. Measurements look into it."""

    def generate(self, request: Request, trace: Trace) -> Steps:
        """One step a token, the end token included. Closing it cancels the request."""

    def score(self, request: Request) -> tuple[Prefill | None, Tensor]:
        """The `Scores` alone. A token that is not among the likeliest may have minus infinity."""

    def swap_out(self, request: Request, folder: Path) -> bool:
        """Free a request's memory until its next step, with a file in `folder`. False if it cannot."""

    def inspect(self, request: Request) -> Scored:
        """Run a request only until its method has scored the cached tokens."""

    def precompute(self, chunks: Sequence[Chunk], recipe: Recipe) -> int:
        """Store the KV of those chunks that lack it, and return how many did."""

    def encode_later(self, chunks: Sequence[Chunk], recipe: Recipe) -> None:
        """Like `precompute`, when the engine has time."""

    def forget(self, owners: Sequence[str]) -> int:
        """Remove these passages' KV, and return the number of entries."""

    def catch_up(self, removed: Callable[[int | None], Removed], eras: Collection[str]) -> None:
        """Keep nothing that is in the store's log of removals, and no prefix but of these eras."""

    def can_correct(self, name: str, primer: tuple[int, ...]) -> bool:
        """Whether it has that correction, and that suits its weights."""

    def warm_up(self) -> None:
        """Do now what would slow the first request."""

    def check(self) -> None:
        """Raise `EngineError` unless it can take requests."""

    def require_alive(self) -> None:
        """Raise `EngineError` if it has stopped, and nothing will bring it back."""

    def close(self) -> None: ...
