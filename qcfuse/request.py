"""The `Request` that an engine receives: a prompt in token ids, and every decision on how to fuse it."""

import operator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, NamedTuple

from pydantic import Field

from qcfuse.config import OnMiss
from qcfuse.errors import RequestError
from qcfuse.fusion.method_api import Selector, overrides
from qcfuse.fusion.methods import Reuse
from qcfuse.fusion.probe import STORED_ANCHOR_RULES
from qcfuse.fusion.registry import Method, file_hashes, method_hash, settings_of
from qcfuse.model_profile import CorrectionName, ModelProfile
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.look_alikes import ForcedTokens, find_forced_tokens
from qcfuse.prompt.offsets import OffsetDecoder
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.utils.hashing import digest

Share = Annotated[float, Field(ge=0, le=1)]

_SHORT_CONTEXT_TOKENS = 1200
"""A shorter context gets as many recomputed tokens as one of this length, since its answer needs as many."""
_MAX_UNUSABLE_SHARE = 0.6


def should_prefill_in_full(unusable_tokens: int, prompt_tokens: int) -> bool:
    """Whether to run a full prefill, when the prefix cache has `unusable_tokens` of unsafe fused KV.

    For example, an earlier request fused the same price lists to ask about another item, so its KV could give
    this request the wrong price. A full prefill is slower once, but leaves exact KV in the prefix cache, and
    every later question about those lists can reuse that.
    """
    return unusable_tokens > _MAX_UNUSABLE_SHARE * prompt_tokens


class Ratio(NamedTuple):
    """The share of cached tokens to recompute, with two floors that may raise it.

    `share` may assume the model's correction, and only the engine knows whether that can be used. So the
    engine picks the floor, by calling `effective`.
    """

    share: Share
    uncorrected_floor: Share = 0.0
    """The lowest share if the correction is not used. Both floors are 0 if the caller gave the ratio."""
    min_tokens: float = 0.0
    """The fewest tokens if the correction is used. It never raises the share above `uncorrected_floor`."""

    @classmethod
    def of(
        cls,
        profile: ModelProfile,
        selector: Selector | None,
        given: float | None,
        audit_ceiling: float | None = None,
    ) -> "Ratio":
        """The ratio for a request, from the `given` one or else the profile's.

        `audit_ceiling` is set only if the server tunes the ratio itself (monitoring/controller.py). `given`
        is then the tuned ratio, not the caller's, so the floors still apply, but not above the ceiling.
        """
        if isinstance(selector, Reuse):
            return cls(0.0)
        if given is not None and audit_ceiling is None:
            return cls(given)
        default, max_floor = profile.ratio_for(selector), 1.0 if audit_ceiling is None else audit_ceiling
        return cls(
            default if given is None else given,
            min(profile.ratio, max_floor),
            default * _SHORT_CONTEXT_TOKENS,
        )

    def at_most(self, share: float) -> "Ratio":
        return Ratio(min(self.share, share), min(self.uncorrected_floor, share), self.min_tokens)

    def effective(self, span_tokens: float, *, corrected: bool) -> float:
        """The share after the floors, for `span_tokens` passage tokens beyond the cached prefix."""
        needed_share = self.min_tokens / max(span_tokens, 1) if corrected else 1
        return max(self.share, min(needed_share, self.uncorrected_floor))


RECOMPUTE_ALL = Ratio(1.0)


@dataclass(frozen=True)
class EncodeParams:
    """All that goes into a KV entry's cache key, besides the model and the chunk."""

    primer: tuple[int, ...]
    anchor_rule: str
    anchor_share: float
    namespace: str
    """A hash of the tenant and the salt."""
    method_hash: str = ""
    """A hash of the method, if its code or weights change the entry."""
    method: Method | None = field(default=None, compare=False)
    """The method itself, if `method_hash` is set."""
    adapter: str = ""
    """SGLang's name for the request's LoRA adapter. Cache keys use its weights, and not this name."""
    with_template_primer: bool = False
    """Whether a chunk that has a template primer is encoded behind it."""

    @classmethod
    def of(cls, selector: Selector, prompts: PromptBuilder, tenant: str, salt: str) -> "EncodeParams":
        primer = prompts.primer(selector.primer_text) if selector.encoding != "bare" else ()
        # A method that needs no stored anchors shares its entries with methods that use the default ones.
        anchoring = selector if selector.anchor_rule in STORED_ANCHOR_RULES else Selector
        hashed = method_hash(selector)
        method = selector if hashed else None
        anchors, use_templates = (
            (anchoring.anchor_rule, anchoring.anchor_share),
            selector.encoding == "template",
        )
        return cls(primer, *anchors, digest(tenant, salt), hashed, method, with_template_primer=use_templates)

    def chunk_primer(self, chunk: Chunk) -> tuple[int, ...]:
        """The tokens between the primer and this chunk: the method's choice, or its template primer."""
        if self.method is None or (returned := self.method.primer_for(chunk.tokens)) is None:
            return chunk.template_primer if self.with_template_primer else ()
        with suppress(TypeError):
            if min(ids := tuple(map(operator.index, returned)), default=0) >= 0:
                return ids
        raise RequestError(
            f"`primer_for` of method {self.method.name!r} must return token ids, not {returned!r:.80}."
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
    """Like the other two penalties, it counts only the answer's tokens."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    top_logprobs: int = 0
    grammar: str | None = None
    """A grammar that constrains the answer, in llguidance's Lark syntax."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One request, as it goes to either engine, to the audits and, in JSON, to SGLang's scheduler."""

    prompt: Prompt
    encode_params: EncodeParams
    sampling: SamplingParams = SamplingParams(max_tokens=1)
    on_miss: OnMiss = "inline"
    epoch: str = ""
    """The cache epoch, which changes when the tenant removes text. Prefix cache hits never cross epochs."""
    scored: tuple[int, ...] = ()
    """The tokens of a given answer, whose log-probabilities are returned too: see `ScoredLogprobs`."""
    kv_budget: int | None = None
    """The most tokens whose KV is kept while decoding."""
    is_shadow: bool = False
    """Whether it fuses a prompt that was already answered exactly, to compare the two (docs/rollout.md)."""

    # `plan_fusion` sets the rest. The defaults ask for a full prefill.
    selector: Method | None = None
    ratio: Ratio = RECOMPUTE_ALL
    critical_layers: tuple[int, ...] = ()
    correction: CorrectionName | None = None
    forced_positions: tuple[int, ...] = ()
    """Positions in the spans, ascending, that are recomputed whatever the ratio."""
    fused_namespace: str = ""
    """The prefix-cache namespace in which it leaves its fused KV, and finds that of earlier requests."""
    look_alikes_start: int | None = None
    """The position of the first look-alike passage, if the question may choose among such passages.

    KV that was fused for another question is unsafe from here on. If the prefix cache's match has such KV,
    the request reuses only exact KV, or the fused KV of its own chat's earlier turns.
    """

    @property
    def recomputes_while_decoding(self) -> bool:
        """Whether its method may recompute more while it decodes."""
        return overrides(self.selector, "recompute_while_decoding")

    @property
    def prefix_namespace(self) -> str:
        """Its namespace in the prefix cache. A shadow's is separate, or it would hit the exact KV."""
        return digest(self.encode_params.namespace, self.epoch, *["shadow"] * self.is_shadow)


def plan_fusion(
    request: Request,
    selector: Selector | None,
    profile: ModelProfile,
    offset_decoder: OffsetDecoder,
    ratio: float | None = None,
    audit_ceiling: float | None = None,
    *,
    is_hybrid: bool = False,
) -> Request:
    """Return the request with its fusion fields set. `ratio` and `audit_ceiling` are as in `Ratio.of`.

    In find mode they are set even for a prompt with no passages, since it may resume from earlier fused KV.
    """
    prompt = request.prompt
    if selector is None or not (prompt.spans or prompt.find_mode):
        return request
    fitted = profile.correction_for(selector)
    # A ratio that the server tuned does not count as the caller's choice, unless it is 1.
    explicit_ratio = ratio if audit_ceiling is None or ratio == 1 else None
    forces_look_alikes = prompt.spans and selector.cautious and explicit_ratio is None
    forced = ForcedTokens()
    if forces_look_alikes:
        has_templates = request.encode_params.with_template_primer and not overrides(selector, "primer_for")
        forced = find_forced_tokens(
            prompt,
            offset_decoder,
            request.prefix_namespace,
            with_template_primer=has_templates,
            is_hybrid=is_hybrid,
        )
    planned = Ratio.of(profile, selector, ratio, audit_ceiling)
    # Only a request with the same method and ratio may reuse this one's fused KV. An exact one never does.
    identity = (
        type(selector).__qualname__,
        repr((settings_of(selector), explicit_ratio)),
        *file_hashes(selector),
    )
    return replace(
        request,
        selector=selector,
        ratio=planned if audit_ceiling is not None else planned.at_most(forced.max_ratio),
        critical_layers=profile.critical_layers,
        correction=fitted.name if fitted else None,
        forced_positions=forced.positions,
        look_alikes_start=forced.look_alikes_start,
        fused_namespace=digest(*identity, request.epoch) if prompt.find_mode and explicit_ratio != 1 else "",
    )
