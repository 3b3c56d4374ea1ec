"""Fusing a hybrid, whose recurrent layers carry a state in place of KV.

What a run of tokens does to a layer's memory is affine: it keeps a part of what was there, and adds something
of its own. So a chunk's entry has a *summary* of its *body*: what it adds, the share of each head that it
keeps, and the convolution's last inputs. A pass steps over a body with that, and computes all else in order.

There is no state for a place within a body, so a body is recomputed whole or not at all.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from qcfuse.fusion.seam import Body, Mix, Recur, State

States = dict[int, dict[int, State]]
"""By position, each recurrent layer's state before it. A pass fills in every position that it reaches."""

_EDGE = 4
"""A body leaves out so many tokens at each end of its chunk. The convolution reaches that far into what
follows other text, and the last tokens often merge with a label."""


def body_of(chunk_tokens: int) -> range:
    return range(_EDGE, chunk_tokens - _EDGE)


def _after(summary: Tensor, state: State) -> State:
    tail, added, kept = summary.split([state.tail.numel(), state.memory.numel(), len(state.memory)])
    memory = torch.addcmul(added.view_as(state.memory), kept[:, None, None], state.memory.float())
    return State(tail.view_as(state.tail).to(state.tail.dtype), memory.to(state.memory.dtype))


def carrying(states: States, start: int, rows: Tensor, bodies: Sequence[Body] = ()) -> Recur:
    """From `states[start]` on, over the `rows` at these positions and the `bodies` between them."""
    listed, computed = rows.tolist(), set(rows.tolist())
    skipped = {body.positions.stop: body.summary for body in bodies if body.positions.start not in computed}
    cuts = [at for at, position in enumerate(listed) if not at or position in skipped or position in states]
    runs = list(pairwise([*cuts, len(listed)]))
    steps = [
        [skipped[end] for end in skipped if after < end <= upto]
        for after, upto in pairwise([start, *map(listed.__getitem__, cuts)])
    ]

    def recur(layer: int, hidden: Tensor, mix: Mix) -> Tensor:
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


def summarising(before: Mapping[int, State], summaries: list[Tensor]) -> Recur:
    """Over one chunk. It adds each layer's summary to the list."""

    def recur(layer: int, hidden: Tensor, mix: Mix) -> Tensor:
        if not (body := body_of(len(hidden))):
            output, (tail, memory) = mix(hidden, before[layer])
            summaries.append(hidden.new_zeros(tail.numel() + memory.numel() + len(memory)))
            return output
        opening, first = mix(hidden[: body.start], before[layer])
        middle, last = mix(hidden[body.start : body.stop], first)
        added = mix(hidden[body.start : body.stop], State(first.tail, torch.zeros_like(first.memory)))[
            1
        ].memory
        # Mamba-2 scales each head by one number. For the delta rule, this is the number that fits best.
        given, left = first.memory.float().flatten(1), (last.memory.float() - added).flatten(1)
        kept = (left * given).sum(1) / given.square().sum(1).clamp(min=1e-20)
        summaries.append(torch.cat([last.tail.flatten(), added.flatten(), kept.clamp(0, 1)]))
        return torch.cat([opening, middle, mix(hidden[body.stop :], last)[0]])

    return recur


def whole_bodies(bodies: Sequence[range], selected: Tensor, needed: Tensor) -> Tensor:
    """The positions of the bodies that have any that are `needed`, and of the best that the budget covers.

    The budget is as many tokens as were `selected`. Those come best first, and vote for their bodies.
    """
    ends, lengths = torch.tensor([body.stop for body in bodies]), torch.tensor(list(map(len, bodies)))
    weights = torch.linspace(1, 0, len(selected) + 1)[:-1] ** 4
    votes = torch.bincount(torch.bucketize(selected, ends, right=True), weights, len(bodies)) / lengths
    chosen, left = (
        [body for body in bodies if ((needed >= body.start) & (needed < body.stop)).any()],
        len(selected),
    )
    for body in map(bodies.__getitem__, votes.argsort(descending=True, stable=True).tolist()):
        if len(body) <= left and body not in chosen:
            chosen.append(body)
            left -= len(body)
    return torch.tensor([at for body in chosen for at in body], dtype=torch.int64)
