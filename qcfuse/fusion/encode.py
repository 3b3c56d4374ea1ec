"""Computing the KV of chunks, each alone behind a primer."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.fusion.attention import Repositioner
from qcfuse.fusion.hybrid import summarising
from qcfuse.fusion.interface import KV, LoRAAdapter, Model, QuantScales, RecurrentState, as_ids
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.recompute import PrefillWindow, Watch, recompute
from qcfuse.fusion.select import checked_kv, checked_scores
from qcfuse.utils.hashing import digest

# Computing the KV of chunks, each alone behind a primer.


class Primed(NamedTuple):
    """What a primer leaves for the chunks behind it."""

    tokens: Sequence[int]
    kv: KV
    state: Mapping[int, RecurrentState]


class Encoded(NamedTuple):
    kv: KV
    """Stacked."""
    summary: Tensor | None
    """Of a hybrid."""


@torch.inference_mode()
def prime(model: Model, tokens: Sequence[int] = (), behind: Primed | None = None) -> Primed:
    """With `behind`, the tokens continue that primer."""
    start, tokens = (len(behind.tokens), (*behind.tokens, *tokens)) if behind else (0, tokens)
    kv, end = model.kv_spec.empty(len(tokens), model.device), len(tokens)
    slots = torch.arange(end, device=model.device)
    states = {start: dict(behind.state if behind else enumerate(model.initial_states))}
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
    adapter: LoRAAdapter | None = None,
) -> list[Encoded]:
    """In one forward pass."""
    primer, summaries = primed.tokens, [list[Tensor]() for _ in chunks]
    bounds = list(pairwise(accumulate(map(len, chunks), initial=len(primer))))
    scratch = model.kv_spec.empty(bounds[-1][1], model.device)
    scratch.write(shared := torch.arange(len(primer), device=model.device), primed.kv)
    windows = [
        PrefillWindow(
            tokens=torch.tensor([*primer, *chunk]),
            slots=torch.cat([shared, torch.arange(start, end, device=model.device)]),
            positions=range(len(primer), len(primer) + len(chunk)),
            adapter=adapter,
            adapted=range(len(primer) + len(chunk)),
            recur=summarising(primed.state, model.kv_spec.summary[1], summary),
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


# Each channel's mean and unit for KV in 4 bits, from one pass over a sample of text.
#
# Entries do not hold them. Every process finds them again, alike but for rounding.

_MIN_SHARE = 0.05
"""Of its head's mean unit. A channel that the sample left idle may yet be used."""


def _bounded(units: Tensor) -> Tensor:
    return units.maximum(_MIN_SHARE * units.mean(-1, keepdim=True)).clamp(min=1e-6)


@torch.inference_mode()
def find_quant_scales(model: Model, sample: Sequence[int]) -> QuantScales:
    """Every rank must call it. A key's channel gets finer steps the larger the queries that it meets."""
    queries, skipped = list[Tensor](), len(sample) // 6  # The first tokens are sinks, and unlike a chunk's.
    ((kv, _),) = encode(
        model,
        [sample],
        prime(model),
        lambda _, own: queries.append(own[skipped:].to(torch.float32, copy=True)),
    )
    behind_it = torch.full((len(sample) - skipped,), len(sample) - skipped)
    moved = Repositioner(model, behind_it).stacked(kv.rows(slice(skipped, None)))
    spreads, means = torch.std_mean(torch.stack(moved, 1).float(), 2, keepdim=True)
    units = _bounded(spreads)
    for layer, own in enumerate(queries):
        if not model.attention_options[layer].packing:
            sizes = own.unflatten(1, (model.kv_spec.kv_heads, -1)).square().mean((0, 2)).sqrt()
            units[layer, 0] = (units[layer, 0] / _bounded(sizes)).sqrt()
    return QuantScales(torch.stack([means, units], 2), digest(sample))
