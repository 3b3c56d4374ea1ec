"""What an engine is asked, in token ids, and what it answers."""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol

from pydantic import Field
from torch import Tensor

from qcfuse.engines.ratio import Floors, floors_of
from qcfuse.fusion.anchors import STORED_RULES
from qcfuse.fusion.seam import Geometry
from qcfuse.fusion.selector import Selector
from qcfuse.hashing import digest
from qcfuse.methods.baselines import Reuse
from qcfuse.methods.portable import Method, files_of, own_code
from qcfuse.methods.registry import settings_of
from qcfuse.models.profile import CorrectionName, Profile
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.look_alikes import distrusted
from qcfuse.prompt.spelling import Speller
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.query import OnMiss
from qcfuse.store.passages.removals import Removed
from qcfuse.trace import Trace
from qcfuse.types import Plan, Stats


@dataclass(frozen=True)
class Recipe:
    """All that shapes or separates a KV entry, besides the model and the chunk."""

    primer: tuple[int, ...]
    anchor_rule: str
    anchor_share: float
    namespace: str
    """Names the tenant and the salt."""
    own_code: str = ""
    """A hash of the method, if it chooses the anchors or transforms the KV itself."""
    method: Method | None = field(default=None, compare=False)
    """That method."""
    adapter: str = ""
    """SGLang's name for the request's LoRA adapter. It is the adapter's weights that name the KV."""

    @classmethod
    def of(cls, selector: Selector, prompts: PromptBuilder, tenant: str, salt: str) -> "Recipe":
        primer = prompts.primer(selector.primer_text) if selector.encoding == "primed" else ()
        # A method that needs no anchors shares the entries of those with the usual ones.
        anchoring = selector if selector.anchor_rule in STORED_RULES else Selector
        code = own_code(selector)
        method = selector if code else None
        return cls(primer, anchoring.anchor_rule, anchoring.anchor_share, digest(tenant, salt), code, method)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    end_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 means no limit."""
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    top_logprobs: int = 0


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: Prompt
    selector: Method | None
    """None asks for an ordinary prefill."""
    ratio: Annotated[float, Field(ge=0, le=1)]
    critical_layers: tuple[int, ...]
    """Those of the model's profile."""
    correction: CorrectionName | None = None
    floors: Floors | None = None
    """Set unless `ratio` is the caller's own."""
    distrusted: tuple[int, ...] = ()
    """Positions in the spans that are computed whatever the ratio."""
    lineage: str = ""
    """Names the fused KV that it leaves in the prefix cache, and that its history may start from."""
    era: str = ""
    """Changes when the tenant removes text. The prefix cache serves only within one."""
    recipe: Recipe
    on_miss: OnMiss
    sampling: Sampling
    scored: tuple[int, ...] = ()
    """Another answer, whose likelihood is wanted too: see `Engine.generate`."""
    kv_budget: int | None = None
    """The most tokens whose KV is kept while decoding."""

    @property
    def prefix_namespace(self) -> str:
        return digest(self.recipe.namespace, self.era)


def tuning(
    profile: Profile, selector: Selector | None, ratio: float | None, steered_from: float | None = None
) -> dict[str, Any]:
    """The fields of a `Request` that come from the model's profile. `steered_from` is as in `Query`."""
    highest = 1.0 if ratio is None else steered_from
    ratio, highest = (0.0, None) if isinstance(selector, Reuse) else (ratio, highest)
    fitted = profile.correction_for(selector)
    return {
        "ratio": profile.ratio_for(selector) if ratio is None else ratio,
        "critical_layers": profile.critical_layers,
        "correction": fitted and fitted.name,
        "floors": None if highest is None else floors_of(profile, selector, highest),
    }


def precautions(
    prompt: Prompt, selector: Selector | None, ratio: float | None, speller: Speller, *, steered: bool = False
) -> dict[str, Any]:
    """The fields of a `Request` that limit what it may reuse. A `steered` ratio is not the caller's.

    Fused KV goes only to a later turn with the same method and ratio, and never to an exact request.
    """
    if selector is None or not prompt.spans:
        return {}
    ratio = None if steered and ratio != 1 else ratio
    lineage = digest(type(selector).__qualname__, repr((settings_of(selector), ratio)), *files_of(selector))
    return {
        "distrusted": distrusted(prompt, speller) if selector.cautious and ratio is None else (),
        "lineage": lineage if prompt.found and ratio != 1 else "",
    }


@dataclass(frozen=True, kw_only=True)
class Prefill:
    """How a prompt's KV came about."""

    recomputed: Sequence[int]
    """The context positions that ran through the model."""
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
        stored = {at for span in hits for at in range(max(span.start, self.cached_prefix), span.end)}
        return len(stored.difference(self.recomputed))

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


Steps = Generator[Step, None, Tensor | None]


class Engine(Protocol):
    stored_geometry: Geometry
    """The shape and dtype of stored KV, all ranks together."""
    memory: str
    """Says how much KV is kept in memory."""
    window: tuple[int, str]
    """The most positions that it serves rightly, and what sets that limit."""

    def generate(self, request: Request, trace: Trace) -> Steps:
        """One step a token, the end token included. Closing it cancels the request.

        Returns [scored, vocabulary], if there are `request.scored` tokens: the log-probabilities at the
        place of each, after the prompt and those before it.
        """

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

    def close(self) -> None: ...
