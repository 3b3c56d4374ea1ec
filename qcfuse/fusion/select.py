"""Step 3: decide which cached tokens to recompute.

`score` asks the method for a score for each token, which usually runs the probe. `select` takes the tokens
that score highest, and `make_plan` turns them into the positions that step 4 computes.
"""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.correction import PromptCorrection
from qcfuse.fusion.interface import KV, CachedPrompt, local_heads, to_device
from qcfuse.fusion.lookahead import Draft, Drift
from qcfuse.fusion.method_api import Context, Selector, overrides
from qcfuse.fusion.probe import BatchedProbe, Probe


class Selection(NamedTuple):
    """Which cached tokens a request recomputes, and what else its method decided."""

    positions: Tensor
    """The prompt positions of the tokens to recompute, highest score first."""
    ratio: float
    """The share that was selected: the request's ratio, unless the method chose another."""
    depths: Tensor | None = None
    """For each selected token, at how many layers it is recomputed. None means all layers."""
    override_kv: KV | None = None
    """KV that replaces the cached KV: the first layers from a `Drift`, or all layers from `correct_kv`."""
    cost_in_rows: float = 0.0
    """What choosing cost, where one row is one token run through every layer."""
    scores: Tensor | None = None
    """The scores of all the cached tokens, if the method was asked for them."""


class ScoredPrompt(NamedTuple):
    """A method's scores for a prompt's cached tokens, with what they were computed from."""

    prompt: CachedPrompt
    context: Context
    scores: Tensor
    passes: Sequence[Probe | Drift | Draft]
    """The passes that scoring ran: probes, measurements of the cached KV's error, and draft answers."""


def score(
    selector: Selector,
    prompt: CachedPrompt,
    critical_layers: tuple[int, ...],
    correction: PromptCorrection | None,
    prober: BatchedProbe,
) -> ScoredPrompt:
    """Have the method score the cached tokens."""
    # The context appends each pass that it runs to `passes`, and reads `planned_layers` when it probes.
    passes: list[Probe | Drift | Draft] = []
    planned_layers: list[int] = []
    context = Context(prompt, critical_layers, prober, passes, planned_layers, correction)
    planned_layers += _checked_layers(selector, context)
    scores = checked_scores(selector, selector.score(context), len(context.tokens))
    return ScoredPrompt(prompt, context, scores, passes)


def select(selector: Selector, scored: ScoredPrompt, ratio: float) -> Selection:
    """Pick the cached tokens that score highest. A request for ratio 1 gets all of them, at every layer."""
    prompt, context, scores, passes = scored
    budget = depths = None
    if 0 < ratio < 1:
        ratio = _checked_ratio(selector, selector.choose_ratio(context, scores, ratio))
        budget = selector.layer_budget(context)
    best = _top_indices(scores, round(ratio * len(scores)))
    if budget is not None:
        counts = (_checked_budget(selector, budget, context.layers) * len(best)).round()
        depths = (torch.arange(len(best))[:, None] < counts).sum(1)
    override_kv = [None, *(run.exact for run in passes if isinstance(run, Drift))][-1]
    if overrides(selector, "correct_kv") and len(best) < len(scores):
        override_kv = _corrected_kv(selector, prompt, context)
    return Selection(
        context.positions[best], ratio, depths, override_kv, sum(run.cost_in_rows for run in passes), scores
    )


def make_plan(length: int, cached: Tensor, selected: Tensor) -> Tensor:
    """The positions of a prompt to compute: the selected ones, and all that are not cached."""
    compute = torch.ones(length, dtype=torch.bool)
    compute[cached] = False
    compute[selected] = True
    return compute.nonzero().flatten()


def _top_indices(scores: Tensor, count: int) -> Tensor:
    """The first `count` indices of a stable descending sort, found without sorting the rest."""
    threshold = scores.double().topk(count, sorted=False).values.min() if count else torch.inf
    candidates = (scores.double() >= threshold).nonzero().flatten()
    return candidates[scores[candidates].argsort(descending=True, stable=True)[:count]]


def _corrected_kv(selector: Selector, prompt: CachedPrompt, context: Context) -> KV:
    """Stacked KV from the method's `correct_kv`, with this rank's heads and a row for each position."""
    model = prompt.model
    placed = model.kv_spec.empty(len(prompt.tokens), model.device)
    positions = to_device(model, context.positions)
    for layer in range(context.layers):
        cached = context.kv(layer)
        returned = selector.correct_kv(context, layer, *cached)
        corrected = local_heads(model, checked_kv(selector, "correction", returned, cached[0]))
        placed.layer(layer).write(positions, KV(*(half.to(placed.keys) for half in corrected)))
    return placed


# Checks of what a method's hooks return, since a method may be the user's code.


def checked_scores(selector: Selector, returned: Any, tokens: int) -> Tensor:
    try:
        scores = torch.as_tensor(returned).cpu()
        if scores.shape == (tokens,) and not scores.is_complex() and not scores.isnan().any():
            return scores
        found = f"shape {tuple(scores.shape)} of {scores.dtype}"
    except (TypeError, ValueError, RuntimeError):
        found = f"{returned!r:.80}"
    raise RequestError(
        f"Method {selector.name!r} must return one number, not NaN, for each of {tokens} tokens. "
        f"It returned {found}."
    )


def checked_kv(selector: Selector, step: str, returned: Any, like: Tensor) -> KV:
    halves = list(returned) if isinstance(returned, tuple | list | Tensor) else []
    if [getattr(half, "shape", None) for half in halves] != [like.shape] * 2:
        raise RequestError(
            f"The {step} of method {selector.name!r} must return keys and values, and keep the shape."
        )
    kv = KV(*map(torch.as_tensor, halves))
    if not all(half.isfinite().all() for half in kv):
        raise RequestError(f"The {step} of method {selector.name!r} returned a number that is not finite.")
    return kv


def _checked_layers(selector: Selector, context: Context) -> list[int]:
    returned: Any = selector.layers_to_probe(context)
    with suppress(TypeError):
        layers = [] if returned is None else list(map(operator.index, returned))
        if all(0 <= layer < context.layers for layer in layers):
            return layers
    raise RequestError(
        f"Method {selector.name!r} would probe the layers {returned!r:.80}. "
        f"It must give a list of them, each from 0 to {context.layers - 1}."
    )


def _checked_ratio(selector: Selector, returned: Any) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if 0 <= float(returned) <= 1:
            return float(returned)
    raise RequestError(f"Method {selector.name!r} chose the ratio {returned!r:.80}. It must be from 0 to 1.")


def _checked_budget(selector: Selector, returned: Any, layers: int) -> Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        shares = torch.as_tensor(returned, dtype=torch.float64).cpu()
        if shares.shape == (layers,) and shares[0] <= 1 and shares[-1] >= 0 and (shares.diff() <= 0).all():
            return shares
    raise RequestError(
        f"Method {selector.name!r} gave the layer budget {returned!r:.80}. It must have a share from 0 to 1 "
        f"for each of {layers} layers, and none may be larger than the one before it."
    )
