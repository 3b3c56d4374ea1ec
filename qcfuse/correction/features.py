"""What a prompt's token ids alone say about how wrong each token's cached KV is.

A chunk was encoded behind the primer. In a prompt it stands behind other text, and two things about that
text are cheap to know: how long it is, and which of the chunk's words it has used already.

Fitted corrections have a row for each feature, so a change here needs a new `VERSION`, and
`scripts/fit-corrections`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

VERSION = 1

_PLACES = (24, 100, 300, 800, 2000, 5000)
_OFFSETS = (0, 1, 3, 8, 20, 60, 200)
_RUNS = (1, 2, 3, 5)
_ECHOES = ((0, 0), (1, 0), (2, 0), (3, 0), (0, 1), (1, 1), (2, 1), (1, 2))
"""Each asks whether a run repeats one from before the chunk: which of `_RUNS`, and how far back it ends."""
_QUOTE_TOKENS = 4
_AFTER_QUOTE = 12
_COMMON_IDS = 400
"""Tokenizers number their tokens roughly from the most frequent on."""


def _ramps(counts: Tensor, knots: tuple[int, ...]) -> Tensor:
    """[tokens, knots]: a constant, and a rise from 0 to 1 between each two knots on a log scale.

    A fit that never saw the last rises leaves them at 0, and so stays level beyond what it knows.
    """
    edges = torch.tensor(knots, dtype=torch.float32).log1p().to(counts.device, non_blocking=True)
    rises = (counts.clamp(min=0).float().log1p()[:, None] - edges[:-1]) / edges.diff()
    return pad(rises.clamp(0, 1), (1, 0), value=1.0)


def _last_seen(tokens: Tensor) -> Tensor:
    """[runs, positions]: where the run of that length that ends at each position last ended before, or -1."""
    hashes, padded = [tokens], pad(tokens, (most := max(_RUNS), 0), value=-1)
    for back in range(1, most):
        hashes.append(torch.add(padded[most - back : -back], hashes[-1], alpha=1_000_003))
    ordered, order = torch.stack([hashes[length - 1] for length in _RUNS]).sort(stable=True)
    earlier = order[:, :-1].masked_fill(ordered[:, 1:] != ordered[:, :-1], -1)
    return torch.full_like(order, -1).scatter_(1, order[:, 1:], earlier)


def quoting(tokens: Tensor, question: Tensor) -> Tensor:
    """[tokens]: which are in a run that the question has too, or soon after one."""
    if min(len(tokens), len(question)) < _QUOTE_TOKENS:
        return torch.zeros(len(tokens), dtype=torch.bool)
    mix = 1_000_003 ** torch.arange(_QUOTE_TOKENS)
    ours, theirs = ((ids.unfold(0, _QUOTE_TOKENS, 1) * mix).sum(1) for ids in (tokens, question))
    reach = _QUOTE_TOKENS + _AFTER_QUOTE
    return pad(torch.isin(ours, theirs), (reach - 1, _QUOTE_TOKENS - 1)).unfold(0, reach, 1).any(1)


def rarity(tokens: Tensor) -> Tensor:
    """From 0 for the commonest tokens to about 1."""
    return (tokens.clamp(min=_COMMON_IDS) / _COMMON_IDS).log() / 4


def describe(prompt: Tensor, positions: Tensor, offsets: Tensor) -> Tensor:
    """[tokens, features], for the cached tokens at `positions`, which stand at `offsets` in their chunks.

    A token's row depends on nothing that comes after it.
    """
    starts = positions - offsets
    where = _ramps(starts, _PLACES)[:, :, None] * _ramps(offsets, _OFFSETS)[:, None]
    runs, backs = torch.tensor(_ECHOES).T[..., None].to(prompt.device, non_blocking=True)
    last = _last_seen(prompt)[runs, before := positions - backs]
    echoes, rare = ((last >= 0) & (last < starts) & (offsets >= backs)).float(), rarity(prompt)[before[3:5]]
    within = last[:2] >= starts.clamp(min=0)
    repeats = [echoes[:4], echoes[:2] * rare[0], rare[:1], echoes[4:5] * rare[1], echoes[5:], within]
    return torch.cat([where.flatten(1), torch.cat(repeats).T], 1)
