"""Step 1: compute each chunk's KV apart from any prompt, so that it can be cached.

A chunk that is encoded with nothing before it turns its first token into an attention sink, so a fixed
*primer* goes first. `prime` runs the primer once, and `encode` runs chunks behind it.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.fusion.attention import Repositioner
from qcfuse.fusion.hybrid import recur_and_summarise
from qcfuse.fusion.interface import KV, LoRAAdapter, Model, QuantScales, RecurrentState, as_ids
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.recompute import PrefillWindow, QueryCallback, recompute
from qcfuse.fusion.select import checked_kv, checked_scores
from qcfuse.utils.hashing import digest

_MIN_UNIT_SHARE = 0.05
"""The smallest unit, as a share of the head's mean unit. A channel idle in the sample may vary elsewhere."""


class PrimerKV(NamedTuple):
    """A primer's tokens, with the KV and the recurrent state that the chunks behind it start from."""

    tokens: Sequence[int]
    kv: KV
    state: Mapping[int, RecurrentState]


class EncodedChunk(NamedTuple):
    """One chunk's stacked KV and, on a hybrid model, its summary for the recurrent layers."""

    kv: KV
    summary: Tensor | None


@torch.inference_mode()
def prime(model: Model, tokens: Sequence[int] = (), behind: PrimerKV | None = None) -> PrimerKV:
    """Run a primer through the model. If `behind` is given, the tokens continue that primer."""
    start, tokens = (len(behind.tokens), (*behind.tokens, *tokens)) if behind else (0, tokens)
    kv, end = model.kv_spec.empty(len(tokens), model.device), len(tokens)
    slots = torch.arange(end, device=model.device)
    # A hybrid's recurrent states, by position. `recompute` adds the one at `end`.
    states = {start: dict(behind.state if behind else enumerate(model.initial_states))}
    if behind:
        kv.write(slots[:start], behind.kv)
    if end > start:
        window = PrefillWindow(as_ids(tokens), slots, range(start, end), states=states)
        recompute(model, kv.layer, [window], kv_only=True)
    return PrimerKV(tokens, kv, states.get(end, {}))


@torch.inference_mode()
def encode(
    model: Model,
    chunks: Sequence[Sequence[int]],
    primed: PrimerKV,
    watch: QueryCallback | None = None,
    adapter: LoRAAdapter | None = None,
) -> list[EncodedChunk]:
    """Encode all the chunks in one forward pass. Each attends to the primer and to itself only.

    `watch` is called with each layer's index and queries.
    """
    primer, summaries = primed.tokens, [list[Tensor]() for _ in chunks]
    bounds = list(pairwise(accumulate(map(len, chunks), initial=len(primer))))
    # This pool holds the primer once and then the chunks end to end, each within its `bounds`.
    scratch = model.kv_spec.empty(bounds[-1][1], model.device)
    scratch.write(primer_slots := torch.arange(len(primer), device=model.device), primed.kv)
    windows = [
        PrefillWindow(
            tokens=torch.tensor([*primer, *chunk]),
            slots=torch.cat([primer_slots, torch.arange(start, end, device=model.device)]),
            positions=range(len(primer), len(primer) + len(chunk)),
            adapter=adapter,
            adapted=range(len(primer) + len(chunk)),
            recur=recur_and_summarise(primed.state, model.kv_spec.summary[1], summary),
        )
        for chunk, (start, end), summary in zip(chunks, bounds, summaries, strict=True)
    ]
    recompute(model, scratch.layer, windows, kv_only=True, watch=watch)
    return [
        EncodedChunk(scratch.rows(slice(*rows)), torch.stack(summary) if summary else None)
        for rows, summary in zip(bounds, summaries, strict=True)
    ]


def apply_entry_hooks(method: Selector | None, model: Model, exact: KV) -> tuple[KV, Tensor | None]:
    """Apply a method's hooks to a chunk's stacked KV. Returns the KV to store, and any anchor scores."""
    if method is None:
        return exact, None
    kv = checked_kv(method, "transform", method.transform_kv(*exact), exact.keys)
    if (scores := method.score_anchors(*kv)) is None:
        return kv, None
    return kv, model.mean_over_ranks(checked_scores(method, scores, kv.keys.shape[1]).float())


def _with_floor(units: Tensor) -> Tensor:
    return units.maximum(_MIN_UNIT_SHARE * units.mean(-1, keepdim=True)).clamp(min=1e-6)


@torch.inference_mode()
def find_quant_scales(model: Model, sample: Sequence[int]) -> QuantScales:
    """Measure each channel's mean and unit for 4-bit KV, in one pass over a sample. Every rank must call it.

    4-bit KV stores (number - mean) / unit, where the unit is based on the channel's standard deviation.
    Entries do not store the scales. Each process measures them again, and gets the same up to rounding.
    """
    queries, skipped = list[Tensor](), len(sample) // 6  # Skip the attention sinks at the start.
    ((kv, _),) = encode(
        model,
        [sample],
        prime(model),
        lambda _, layer_queries: queries.append(layer_queries[skipped:].to(torch.float32, copy=True)),
    )
    shifts = torch.full((len(sample) - skipped,), len(sample) - skipped)
    moved = Repositioner(model, shifts).stacked(kv.rows(slice(skipped, None)))
    spreads, means = torch.std_mean(torch.stack(moved, 1).float(), 2, keepdim=True)
    units = _with_floor(spreads)
    # A key channel that is multiplied by large queries gets a smaller unit, since its errors count for more.
    for layer, layer_queries in enumerate(queries):
        if not model.attention_options[layer].kv_layout:
            query_rms = layer_queries.unflatten(1, (model.kv_spec.kv_heads, -1)).square().mean((0, 2)).sqrt()
            units[layer, 0] = (units[layer, 0] / _with_floor(query_rms)).sqrt()
    return QuantScales(torch.stack([means, units], 2), digest(sample))
