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


def _last_seen(tokens: Tensor, length: int) -> Tensor:
    """[positions]: where the run of `length` tokens that ends at each position last ended before, or -1."""
    hashes = tokens
    for back in range(1, length):
        hashes = hashes * 1_000_003 + pad(tokens, (back, 0), value=-1)[: len(tokens)]
    ordered, order = hashes.sort(stable=True)
    seen = torch.full_like(tokens, -1)
    seen[order[1:]] = order[:-1].where(ordered[1:] == ordered[:-1], -1)
    return seen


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
    seen = [_last_seen(prompt, length) for length in _RUNS]
    rare = rarity(prompt)

    def echoes(run: int, back: int = 0) -> Tensor:
        """Whether the run that ends `back` tokens earlier repeats one from before the chunk."""
        last = seen[run][positions - back]
        return ((last >= 0) & (last < starts) & (offsets >= back)).float()

    repeats = [echoes(run) for run in range(len(_RUNS))]
    repeats += [echoes(0) * rare[positions], echoes(1) * rare[positions], rare[positions]]
    repeats += [echoes(0, 1) * rare[positions - 1], echoes(1, 1), echoes(2, 1), echoes(1, 2)]
    repeats += [(own[positions] >= starts.clamp(min=0)).float() for own in seen[:2]]
    return torch.cat([where.flatten(1), torch.stack(repeats, 1)], 1)
