"""How far a fused answer was from full prefill's: what to run again, and how to compare the results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from qcfuse.engines.base import Prefill
from qcfuse.errors import EngineError
from qcfuse.hashing import digest
from qcfuse.prompt.tokens import Span
from qcfuse.request import EVERYTHING, Ratio, Request, Sampling

AUDITED_TOKENS = 32
_LEAST_REST = 1e-6
"""A smaller probability than this, got by subtraction, is mostly rounding."""


class Comparison(NamedTuple):
    divergence: float
    """KL(full prefill || fused) in nats: the mean over the answer's places."""
    tokens: int
    same: int
    """At how many places both have the same likeliest token."""


def _reused_runs(request: Request, prefill: Prefill) -> Iterator[Span]:
    computed = {*prefill.recomputed, *range(prefill.cached_prefix)}
    for span in request.prompt.spans:
        for exact, run in groupby(range(span.start, span.end), computed.__contains__):
            if not exact:
                start, *rest = run
                yield Span(span.chunk, start, span.first + start - span.start, 1 + len(rest))


def fused_again(request: Request, prefill: Prefill, answer: Sequence[int]) -> Request:
    """A request that scores the start of the answer under fusion, whatever has been cached since."""
    scored = tuple(answer[:AUDITED_TOKENS])
    again = replace(request, scored=scored, sampling=Sampling(max_tokens=1), on_miss="inline")
    missed = request.on_miss == "background" and not all(prefill.found)
    if prefill.fused and (missed or (prefill.plan and prefill.plan.computed)):
        # Some passages were computed in place, so name the very tokens whose KV was reused.
        if not (spans := tuple(_reused_runs(request, prefill))):
            selector = request.selector if prefill.resumed else None
            return replace(again, selector=selector, ratio=EVERYTHING)
        return replace(again, prompt=replace(request.prompt, spans=spans), ratio=Ratio(0.0))
    return again


def unfused(request: Request) -> Request:
    """In a namespace of its own, so that the exact KV that it leaves changes no later answer."""
    recipe = replace(request.recipe, namespace=digest(request.recipe.namespace, "audit"))
    return replace(request, selector=None, lineage="", recipe=recipe)


def require_fused(request: Request, prefill: Prefill | None) -> None:
    if request.selector and prefill and not prefill.fused:
        raise EngineError(f"it could not be fused again: {prefill.fallback_reason}")


def compare(full: Tensor, fused: Tensor) -> Comparison:
    """Tokens that either side does not list count together as one."""
    listed = full.isfinite() & fused.isfinite()
    ours, theirs = (side.double().exp().where(listed, 0) for side in (full, fused))
    rest, their_rest = ((1 - side.sum(1)).clamp(min=_LEAST_REST) for side in (ours, theirs))
    divergence = (ours * (full - fused)).where(listed, 0).sum(1)
    divergence += (rest * (rest / their_rest).log()).where(~listed.all(1), 0)
    same = full.argmax(1) == fused.argmax(1)
    return Comparison(max(float(divergence.mean()), 0.0), len(full), int(same.sum()))
