"""Fusion for hybrid models, whose recurrent layers carry a state in place of KV.

A run of tokens changes a layer's memory by an affine map: it keeps a part of the old memory, and adds a term.
So a chunk's entry stores a *summary* of its *body*, which is all but a few tokens at each end. The summary
has the convolution's last inputs, the added term, and the factor that is kept: one number for each head of
Mamba-2, and a matrix for each head of the delta rule. A pass skips a body by applying its summary, and
computes all other tokens in order.

No state is stored for a position within a body, so a body is recomputed whole or not at all.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from qcfuse.fusion.interface import CachedSpan, MixerFn, RecurrentFn, RecurrentState

StatesByPosition = dict[int, dict[int, RecurrentState]]
"""Maps a position to each recurrent layer's state before it. A pass fills in the keys that it reaches."""

_EDGE = 4
"""How many tokens a body leaves out at each end of its chunk.

The convolution mixes the preceding text into the first ones, and the last ones often merge with a label.
"""


def body_of(chunk_tokens: int) -> range:
    return range(_EDGE, chunk_tokens - _EDGE)


def summarised_rows(rows: range, chunk_tokens: int) -> range:
    """Which of a chunk's `rows` its summary can replace. They must cover most of the body, and its end."""
    body = body_of(chunk_tokens)
    overlap = range(max(rows.start, body.start), min(rows.stop, body.stop))
    return overlap if overlap.stop == body.stop and 2 * len(overlap) > len(body) else range(0)


def _apply_summary(summary: Tensor, state: RecurrentState) -> RecurrentState:
    (heads, size, _), tail_size = state.memory.shape, state.tail.numel()
    tail, added, kept = summary.tensor_split([tail_size, tail_size + state.memory.numel()])
    kept, memory = kept.float(), state.memory.float()
    decayed = kept[:, None, None] * memory if len(kept) == heads else kept.view(heads, size, size) @ memory
    return RecurrentState(
        tail.view_as(state.tail).to(state.tail.dtype),
        (decayed + added.view_as(decayed)).to(state.memory.dtype),
    )


def recur_from_states(
    states: StatesByPosition, start: int, rows: Tensor, cached_spans: Sequence[CachedSpan] = ()
) -> RecurrentFn:
    """A `RecurrentFn` that starts from `states[start]`, computes `rows`, and skips the spans between them."""
    places, computed = rows.tolist(), set(rows.tolist())
    skipped = {
        body.positions.stop: body.summary for body in cached_spans if body.positions.start not in computed
    }
    cuts = [i for i, position in enumerate(places) if not i or position in skipped or position in states]
    runs = list(pairwise([*cuts, len(places)]))
    steps = [
        [skipped[end] for end in skipped if after < end <= upto]
        for after, upto in pairwise([start, *map(places.__getitem__, cuts)])
    ]

    def recur(layer: int, hidden: Tensor, mix: MixerFn) -> Tensor:
        state, outputs = states[start][layer], []
        for (first, last), summaries in zip(runs, steps, strict=True):
            for summary in summaries:
                state = _apply_summary(summary[layer], state)
            output, state = mix(hidden[first:last], state)
            outputs.append(output)
            if (position := places[last - 1] + 1) in states:
                states[position][layer] = state
        return torch.cat(outputs)

    return recur


def _make_summary(
    mix: MixerFn, body: Tensor, first: RecurrentState, last: RecurrentState, numbers: int
) -> Tensor:
    """Work out a body's summary from its `first` and `last` states, and by running it from other memories."""

    def from_memory(memory: Tensor) -> Tensor:
        return mix(body, RecurrentState(first.tail, memory.contiguous()))[1].memory.float()

    added, (heads, size, width) = from_memory(torch.zeros_like(first.memory)), first.memory.shape
    if numbers == last.tail.numel() + added.numel() + heads:
        given, left = first.memory.float().flatten(1), (last.memory - added).flatten(1)
        kept = ((left * given).sum(1) / given.square().sum(1).clamp(min=1e-20)).clamp(0, 1)
    else:
        units = torch.eye(size, size + -size % width).to(first.memory).expand(heads, -1, -1)
        kept = torch.cat([from_memory(part) - added for part in units.split(width, dim=2)], dim=2)[..., :size]
    return torch.cat([part.flatten().float() for part in (last.tail, added, kept)])


def recur_and_summarise(
    before: Mapping[int, RecurrentState], numbers: int, summaries: list[Tensor]
) -> RecurrentFn:
    """A `RecurrentFn` for one chunk, which appends each layer's summary, of length `numbers`, to the list."""

    def recur(layer: int, hidden: Tensor, mix: MixerFn) -> Tensor:
        if not (body := body_of(len(hidden))):
            summaries.append(hidden.new_zeros(numbers))
            return mix(hidden, before[layer])[0]
        opening, middle, closing = hidden.tensor_split([body.start, body.stop])
        opened, first = mix(opening, before[layer])
        mixed, last = mix(middle, first)
        summaries.append(_make_summary(mix, middle, first, last, numbers))
        return torch.cat([opened, mixed, mix(closing, last)[0]])

    return recur


def select_whole_spans(cached_spans: Sequence[range], selected: Tensor, needed: Tensor) -> Tensor:
    """Turn a selection of tokens into the positions of whole bodies.

    A body with a `needed` position is always taken. The `selected` tokens, best first, vote for the others,
    and their count is the budget. A body is taken if half of it fits, so that the budget is kept on average.
    """
    ends = torch.tensor([body.stop for body in cached_spans])
    weights = 1 / torch.arange(1, len(selected) + 1) ** 2
    votes = torch.bincount(torch.bucketize(selected, ends, right=True), weights, len(cached_spans))
    chosen = [body for body in cached_spans if ((needed >= body.start) & (needed < body.stop)).any()]
    budget = len(selected)
    for body in map(cached_spans.__getitem__, votes.argsort(descending=True, stable=True).tolist()):
        if len(body) <= 2 * budget and body not in chosen:
            chosen.append(body)
            budget -= len(body)
    return torch.tensor([position for body in chosen for position in body], dtype=torch.int64)
