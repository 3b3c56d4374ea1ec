"""Fusing a hybrid, whose recurrent layers carry a state in place of KV.

What a run of tokens does to a layer's memory is affine: it keeps a part of what was there, and adds something
of its own. So a chunk's entry has a *summary* of its *body*: the convolution's last inputs, what it adds, and
what it keeps. That is one number for each head of Mamba-2, and a matrix for each of the delta rule. A pass
steps over a body with its summary, and computes all else in order.

There is no state for a place within a body, so a body is recomputed whole or not at all.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from qcfuse.fusion.interface import CachedSpan, MixerFn, RecurrentFn, RecurrentState

States = dict[int, dict[int, RecurrentState]]
"""By position, each recurrent layer's state before it. A pass fills in every position that it reaches."""

_EDGE = 4
"""A body leaves out so many tokens at each end of its chunk. The convolution reaches that far into what
follows other text, and the last tokens often merge with a label."""


def body_of(chunk_tokens: int) -> range:
    return range(_EDGE, chunk_tokens - _EDGE)


def summarised(rows: range, chunk_tokens: int) -> range:
    """Those of a chunk's `rows` that its summary can stand for. They need most of the body, and its end."""
    body = body_of(chunk_tokens)
    own = range(max(rows.start, body.start), min(rows.stop, body.stop))
    return own if own.stop == body.stop and 2 * len(own) > len(body) else range(0)


def _after(summary: Tensor, state: RecurrentState) -> RecurrentState:
    (heads, size, _), first = state.memory.shape, state.tail.numel()
    tail, added, kept = summary.tensor_split([first, first + state.memory.numel()])
    kept, memory = kept.float(), state.memory.float()
    left = kept[:, None, None] * memory if len(kept) == heads else kept.view(heads, size, size) @ memory
    return RecurrentState(
        tail.view_as(state.tail).to(state.tail.dtype), (left + added.view_as(left)).to(state.memory.dtype)
    )


def carrying(
    states: States, start: int, rows: Tensor, cached_spans: Sequence[CachedSpan] = ()
) -> RecurrentFn:
    """From `states[start]` on, over the `rows` at these positions and the `cached_spans` between them."""
    listed, computed = rows.tolist(), set(rows.tolist())
    skipped = {
        body.positions.stop: body.summary for body in cached_spans if body.positions.start not in computed
    }
    cuts = [at for at, position in enumerate(listed) if not at or position in skipped or position in states]
    runs = list(pairwise([*cuts, len(listed)]))
    steps = [
        [skipped[end] for end in skipped if after < end <= upto]
        for after, upto in pairwise([start, *map(listed.__getitem__, cuts)])
    ]

    def recur(layer: int, hidden: Tensor, mix: MixerFn) -> Tensor:
        state, outputs = states[start][layer], []
        for (first, last), summaries in zip(runs, steps, strict=True):
            for summary in summaries:
                state = _after(summary[layer], state)
            output, state = mix(hidden[first:last], state)
            outputs.append(output)
            if (position := listed[last - 1] + 1) in states:
                states[position][layer] = state
        return torch.cat(outputs)

    return recur


def _summary(mix: MixerFn, body: Tensor, first: RecurrentState, last: RecurrentState, numbers: int) -> Tensor:
    """From the states that the `body` was seen to have before and after it, and by running it from others."""

    def from_memory(memory: Tensor) -> Tensor:
        return mix(body, RecurrentState(first.tail, memory.contiguous()))[1].memory.float()

    added, (heads, size, width) = from_memory(torch.zeros_like(first.memory)), first.memory.shape
    if numbers == last.tail.numel() + added.numel() + heads:
        given, left = first.memory.float().flatten(1), (last.memory - added).flatten(1)
        kept = ((left * given).sum(1) / given.square().sum(1).clamp(min=1e-20)).clamp(0, 1)
    else:
        units = torch.eye(size, size + -size % width).to(first.memory).expand(heads, -1, -1)
        kept = torch.cat([from_memory(own) - added for own in units.split(width, dim=2)], dim=2)[..., :size]
    return torch.cat([part.flatten().float() for part in (last.tail, added, kept)])


def summarising(before: Mapping[int, RecurrentState], numbers: int, summaries: list[Tensor]) -> RecurrentFn:
    """Over one chunk. It adds each layer's summary, of so many `numbers`, to the list."""

    def recur(layer: int, hidden: Tensor, mix: MixerFn) -> Tensor:
        if not (body := body_of(len(hidden))):
            summaries.append(hidden.new_zeros(numbers))
            return mix(hidden, before[layer])[0]
        opening, middle, closing = hidden.tensor_split([body.start, body.stop])
        opened, first = mix(opening, before[layer])
        mixed, last = mix(middle, first)
        summaries.append(_summary(mix, middle, first, last, numbers))
        return torch.cat([opened, mixed, mix(closing, last)[0]])

    return recur


def whole_spans(cached_spans: Sequence[range], selected: Tensor, needed: Tensor) -> Tensor:
    """The positions of the bodies that have any that are `needed`, and of the best that the budget covers.

    The budget is as many tokens as were `selected`. Those come best first, and vote for their bodies.
    A body is taken if half of it fits, so that the budget is kept on average.
    """
    ends = torch.tensor([body.stop for body in cached_spans])
    weights = 1 / torch.arange(1, len(selected) + 1) ** 2
    votes = torch.bincount(torch.bucketize(selected, ends, right=True), weights, len(cached_spans))
    chosen, left = (
        [body for body in cached_spans if ((needed >= body.start) & (needed < body.stop)).any()],
        len(selected),
    )
    for body in map(cached_spans.__getitem__, votes.argsort(descending=True, stable=True).tolist()):
        if len(body) <= 2 * left and body not in chosen:
            chosen.append(body)
            left -= len(body)
    return torch.tensor([at for body in chosen for at in body], dtype=torch.int64)
