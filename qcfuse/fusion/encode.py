"""Computing the KV of chunks, each alone behind a primer."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.fusion.recompute import PrefillWindow, Watch, recompute
from qcfuse.fusion.recurrence import summarising
from qcfuse.fusion.seam import KV, Adapter, Model, State, as_ids
from qcfuse.fusion.select import checked_kv, checked_scores
from qcfuse.fusion.selector import Selector


class Primed(NamedTuple):
    """What a primer leaves for the chunks behind it."""

    tokens: Sequence[int]
    kv: KV
    state: Mapping[int, State]


class Encoded(NamedTuple):
    kv: KV
    """Stacked."""
    summary: Tensor | None
    """Of a hybrid."""


@torch.inference_mode()
def prime(model: Model, tokens: Sequence[int] = (), behind: Primed | None = None) -> Primed:
    """With `behind`, the tokens continue that primer."""
    start, tokens = (len(behind.tokens), (*behind.tokens, *tokens)) if behind else (0, tokens)
    kv, end = model.geometry.empty(len(tokens), model.device), len(tokens)
    slots = torch.arange(end, device=model.device)
    states = {start: dict(behind.state if behind else enumerate(model.blank))}
    if behind:
        kv.write(slots[:start], behind.kv)
    if end > start:
        window = PrefillWindow(as_ids(tokens), slots, range(start, end), states=states)
        recompute(model, kv.layer, [window], kv_only=True)
    return Primed(tokens, kv, states.get(end, {}))


@torch.inference_mode()
def encode(
    model: Model,
    chunks: Sequence[Sequence[int]],
    primed: Primed,
    watch: Watch | None = None,
    adapter: Adapter | None = None,
) -> list[Encoded]:
    """In one forward pass."""
    primer, summaries = primed.tokens, [list[Tensor]() for _ in chunks]
    bounds = list(pairwise(accumulate(map(len, chunks), initial=len(primer))))
    scratch = model.geometry.empty(bounds[-1][1], model.device)
    scratch.write(shared := torch.arange(len(primer), device=model.device), primed.kv)
    windows = [
        PrefillWindow(
            tokens=torch.tensor([*primer, *chunk]),
            slots=torch.cat([shared, torch.arange(start, end, device=model.device)]),
            positions=range(len(primer), len(primer) + len(chunk)),
            adapter=adapter,
            adapted=range(len(primer) + len(chunk)),
            recur=summarising(primed.state, model.geometry.summary[1], summary),
        )
        for chunk, (start, end), summary in zip(chunks, bounds, summaries, strict=True)
    ]
    recompute(model, scratch.layer, windows, kv_only=True, watch=watch)
    return [
        Encoded(scratch.rows(slice(*own)), torch.stack(summary) if summary else None)
        for own, summary in zip(bounds, summaries, strict=True)
    ]


def shape_entry(method: Selector | None, model: Model, exact: KV) -> tuple[KV, Tensor | None]:
    """A chunk's stacked KV as `method` would store it, and its own scores for the anchors if it has any."""
    if method is None:
        return exact, None
    kv = checked_kv(method, "transform", method.transform_kv(*exact), exact.keys)
    if (scores := method.score_anchors(*kv)) is None:
        return kv, None
    return kv, model.mean_over_ranks(checked_scores(method, scores, kv.keys.shape[1]).float())
