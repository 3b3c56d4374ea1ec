"""Deciding which cached tokens to recompute."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.context import Context
from qcfuse.fusion.correction import PromptCorrection
from qcfuse.fusion.drift import Drift
from qcfuse.fusion.probe import Probe
from qcfuse.fusion.seam import KV, CachedPrompt, KVSource
from qcfuse.fusion.selector import Selector


class Selection(NamedTuple):
    positions: Tensor
    """Ascending: the cached tokens to recompute."""
    source: KVSource
    """Has the KV of the others."""
    exact: KV | None = None
    """As in `Drift`, if the method measured that."""
    rows: float = 0.0
    """What choosing cost, in rows run through the whole model."""
    correction: PromptCorrection | None = None
    ratio: float = 0.0
    """The request's, unless the method chose another."""


class Scored(NamedTuple):
    """What an observer of a request's trace is shown, while the prompt can still be looked into."""

    prompt: CachedPrompt
    context: Context
    scores: Tensor
    passes: Sequence[Probe | Drift]
    """Those through the model that the scores took."""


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


def checked_layers(selector: Selector, context: Context) -> list[int]:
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


def select(selector: Selector, scored: Scored, ratio: float) -> Selection:
    """The cached tokens that score highest."""
    prompt, context, scores, passes = scored
    if ratio < 1:
        ratio = _checked_ratio(selector, selector.choose_ratio(context, scores, ratio))
    best = scores.argsort(descending=True, stable=True)[: round(ratio * len(scores))]
    exact = [None, *(done.exact for done in passes if isinstance(done, Drift))][-1]
    positions = context.positions[best].sort().values
    return Selection(positions, prompt.source, exact, sum(done.rows for done in passes), ratio=ratio)


def make_plan(length: int, cached: Tensor, selected: Tensor) -> Tensor:
    """The positions of a prompt to compute: the selected ones, and all that are not cached."""
    compute = torch.ones(length, dtype=torch.bool)
    compute[cached] = False
    compute[selected] = True
    return compute.nonzero().flatten()
