"""One request in token ids, and all that is decided for it before an engine sees it."""

import operator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

from pydantic import Field

from qcfuse.config import OnMiss
from qcfuse.errors import RequestError
from qcfuse.fusion.method_api import Selector, overrides
from qcfuse.fusion.methods import Reuse
from qcfuse.fusion.probe import STORED_RULES
from qcfuse.fusion.registry import Method, files_of, method_hash, settings_of
from qcfuse.model_profile import CorrectionName, ModelProfile
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.look_alikes import ForcedTokens, find_forced_tokens
from qcfuse.prompt.offsets import OffsetDecoder
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.utils.hashing import digest

Share = Annotated[float, Field(ge=0, le=1)]

_SHORT_CONTEXT_TOKENS = 1200
"""The tokens that an answer rests on are hardly fewer in a context that is shorter than this."""
_MAX_DECLINED = 0.6
"""With more of a prompt than this in the prefix cache, going on from there beats any fusion."""


def should_leave_exact_kv(declined: int, prompt_tokens: int) -> bool:
    """For a request that may not resume the fused KV of its first `declined` tokens: see `resumes_before`.

    If it were fused too, each later question about the same passages would pay for them again.
    """
    return declined > _MAX_DECLINED * prompt_tokens


class Ratio(NamedTuple):
    """The share of the cached tokens to recompute. Nothing else decides or raises one."""

    share: Share
    uncorrected: Share = 0.0
    """The least for KV that is not corrected. A caller's own ratio has no such floor."""
    tokens: float = 0.0
    """With the correction, at least so many are recomputed, unless that is more than `uncorrected`."""

    @classmethod
    def of(
        cls,
        profile: ModelProfile,
        selector: Selector | None,
        given: float | None,
        steered_from: float | None = None,
    ) -> "Ratio":
        """With `steered_from`, the audits have `given` the ratio. It keeps its floors, up to that share."""
        if isinstance(selector, Reuse):
            return cls(0.0)
        if given is not None and steered_from is None:
            return cls(given)
        usual, highest = profile.ratio_for(selector), 1.0 if steered_from is None else steered_from
        return cls(
            usual if given is None else given, min(profile.ratio, highest), usual * _SHORT_CONTEXT_TOKENS
        )

    def at_most(self, share: float) -> "Ratio":
        return Ratio(min(self.share, share), min(self.uncorrected, share), self.tokens)

    def served(self, cached_tokens: float, *, corrected: bool) -> float:
        """Only the engine knows how many tokens its prefix cache leaves, and if it has the correction."""
        enough = self.tokens / max(cached_tokens, 1) if corrected else 1
        return max(self.share, min(enough, self.uncorrected))


EVERYTHING = Ratio(1.0)


@dataclass(frozen=True)
class EncodeParams:
    """All that shapes or separates a KV entry, besides the model and the chunk."""

    primer: tuple[int, ...]
    anchor_rule: str
    anchor_share: float
    namespace: str
    """Names the tenant and the salt."""
    method_hash: str = ""
    """A hash of the method, if it shapes the entry with code or weights of its own."""
    method: Method | None = field(default=None, compare=False)
    """That method."""
    adapter: str = ""
    """SGLang's name for the request's LoRA adapter. It is the adapter's weights that name the KV."""
    with_template_primer: bool = False
    """Whether a chunk that has company is encoded behind it."""

    @classmethod
    def of(cls, selector: Selector, prompts: PromptBuilder, tenant: str, salt: str) -> "EncodeParams":
        primer = prompts.primer(selector.primer_text) if selector.encoding != "bare" else ()
        # A method that needs no anchors shares the entries of those with the usual ones.
        anchoring = selector if selector.anchor_rule in STORED_RULES else Selector
        code = method_hash(selector)
        method = selector if code else None
        anchors, with_template_primer = (
            (anchoring.anchor_rule, anchoring.anchor_share),
            selector.encoding == "kin",
        )
        return cls(
            primer, *anchors, digest(tenant, salt), code, method, with_template_primer=with_template_primer
        )

    def chunk_primer(self, chunk: Chunk) -> tuple[int, ...]:
        if self.method is None or (own := self.method.primer_for(chunk.tokens)) is None:
            return chunk.template_primer if self.with_template_primer else ()
        with suppress(TypeError):
            if min(ids := tuple(map(operator.index, own)), default=0) >= 0:
                return ids
        raise RequestError(
            f"`primer_for` of method {self.method.name!r} must return token ids, not {own!r:.80}."
        )


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int
    end_tokens: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 means no limit."""
    repetition_penalty: float = 1.0
    """Like the other two, it counts only the answer's tokens."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    top_logprobs: int = 0
    grammar: str | None = None
    """In llguidance's Lark."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """The same object goes to either engine, to the audits and, as JSON, to SGLang's scheduler."""

    prompt: Prompt
    encode_params: EncodeParams
    sampling: SamplingParams = SamplingParams(max_tokens=1)
    on_miss: OnMiss = "inline"
    epoch: str = ""
    """Changes when the tenant removes text. The prefix cache serves only within one."""
    scored: tuple[int, ...] = ()
    """Another answer, whose likelihood is wanted too: see `Scores`."""
    kv_budget: int | None = None
    """The most tokens whose KV is kept while decoding."""
    is_shadow: bool = False
    """If so it has a prefix cache apart, since the exact answer left this prompt in the usual one."""

    # What `plan_fusion` sets. As they stand here, they ask for an ordinary prefill.
    selector: Method | None = None
    ratio: Ratio = EVERYTHING
    critical_layers: tuple[int, ...] = ()
    correction: CorrectionName | None = None
    forced_positions: tuple[int, ...] = ()
    """Positions in the spans, in order, that are computed whatever the ratio."""
    fused_namespace: str = ""
    """Names the fused KV that it leaves in the prefix cache, and that it may start from."""
    resumes_before: int | None = None
    """Look-alikes from here on decide the answer. If fused KV reaches them, only earlier turns resume."""

    @property
    def refreshes(self) -> bool:
        """Whether its method may recompute more while it decodes."""
        return overrides(self.selector, "recompute_while_decoding")

    @property
    def prefix_namespace(self) -> str:
        return digest(self.encode_params.namespace, self.epoch, *["shadow"] * self.is_shadow)


def plan_fusion(
    request: Request,
    selector: Selector | None,
    profile: ModelProfile,
    offset_decoder: OffsetDecoder,
    ratio: float | None = None,
    steered_from: float | None = None,
    *,
    is_hybrid: bool = False,
) -> Request:
    """How the request is fused, if it has a method. `ratio` and `steered_from` are as in `Ratio.of`.

    A caller's own prompt with no passages may still start from the fused KV that an earlier one left.
    """
    prompt = request.prompt
    if selector is None or not (prompt.spans or prompt.found):
        return request
    fitted = profile.correction_for(selector)
    callers_own = ratio if steered_from is None or ratio == 1 else None
    is_cautious = prompt.spans and selector.cautious and callers_own is None
    doubted = ForcedTokens()
    if is_cautious:
        with_kin = request.encode_params.with_template_primer and not overrides(selector, "primer_for")
        doubted = find_forced_tokens(
            prompt,
            offset_decoder,
            request.prefix_namespace,
            with_template_primer=with_kin,
            is_hybrid=is_hybrid,
        )
    usual = Ratio.of(profile, selector, ratio, steered_from)
    # Fused KV goes only to a later request with the same method and ratio, and never to an exact request.
    method = type(selector).__qualname__, repr((settings_of(selector), callers_own)), *files_of(selector)
    return replace(
        request,
        selector=selector,
        ratio=usual if steered_from is not None else usual.at_most(doubted.max_ratio),
        critical_layers=profile.critical_layers,
        correction=fitted.name if fitted else None,
        forced_positions=doubted.positions,
        resumes_before=doubted.choice_from,
        fused_namespace=digest(*method, request.epoch) if prompt.found and callers_own != 1 else "",
    )
