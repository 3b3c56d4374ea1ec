"""A small fitted network that tells which cached tokens would harm the answer if they were not recomputed.

Fitted rankers have a row for each column of `evidence`, so those columns must stay as they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, max_pool1d, pad

from qcfuse.fusion.anchors import key_norms
from qcfuse.fusion.features import quoting, rarity
from qcfuse.fusion.probe import Probe, attention_peaks, out_of_sight, queries_and_keys
from qcfuse.fusion.rotary import fetch
from qcfuse.fusion.seam import CachedPrompt, all_heads, join

SINK_LAYER = 3
"""Where the keys of attention sinks are short."""
_LEAST_ATTENTION = 0.01
"""As a multiple of even attention. Less than this is noise."""
_CODE_REACH = 12
_FEW_CODE_TOKENS = 48
_CODE_DIGITS = 5
"""More than a year has."""
_LABEL_TOKENS = 10


class Ranker(NamedTuple):
    layers: Tensor
    """Those whose attention it reads."""
    weights: Tensor
    """[columns of evidence, units]."""
    bias: Tensor
    """[units]."""
    output: Tensor
    """[units]."""
    capitals: Tensor = torch.zeros(0, dtype=torch.long)
    """The ids of the tokens that have capital letters only."""
    digits: Tensor = torch.zeros(0, dtype=torch.long)
    """Ascending: the ids of the tokens that have digits only, each once for every digit that it has."""

    def __call__(self, evidence: Tensor) -> Tensor:
        """[tokens]: the log of the square root of each one's harm, up to a constant."""
        return gelu(torch.addmm(self.bias, evidence, self.weights)) @ self.output

    def lift_codes(self, harm: Tensor, tokens: Tensor) -> Tensor:
        """A code such as KXLB or 51858 matters as much as anything near it.

        An answer can only copy a code, but the question does not attend to it, and the prose that rankers
        are fitted on has too few to learn from. Many codes would crowd out all else, so they rise less.
        """
        nearby = max_pool1d(harm[None], 2 * _CODE_REACH + 1, 1, _CODE_REACH)[0]
        for coded in (self._letter_codes(tokens), self._number_codes(tokens)):
            rise = (_FEW_CODE_TOKENS / coded.sum()).clamp(max=1) ** 2
            harm = harm.maximum(coded * rise * nearby)
        return harm

    def _letter_codes(self, tokens: Tensor) -> Tensor:
        """[tokens]: two or more tokens of capitals in a row, and the token on each side."""
        capital = pad(torch.isin(tokens, self.capitals.cpu()), (2, 2))
        return (capital[:-1] & capital[1:]).unfold(0, 4, 1).any(1)

    def _number_codes(self, tokens: Tensor) -> Tensor:
        """[tokens]: long numbers, the tokens before them that say what they are, and the token after."""
        known = self.digits.cpu()
        digits = torch.searchsorted(known, tokens, right=True) - torch.searchsorted(known, tokens)
        number = (digits == 0).cumsum(0)
        long = (digits > 0) & (number.bincount(digits)[number] >= _CODE_DIGITS)
        return pad(long, (1, _LABEL_TOKENS)).unfold(0, _LABEL_TOKENS + 2, 1).any(1)


def observe(prompt: CachedPrompt, probed: Probe, layers: Sequence[int]) -> Tensor:
    """[tokens, columns]: each head's attention, how like a sink a token is, and if the question has it."""
    model, tokens = prompt.model, prompt.tokens[prompt.source.positions]
    early = prompt.source.keys(min(SINK_LAYER, model.geometry.layers - 1))
    peaks = []
    for layer, queries, keys in queries_and_keys(prompt, probed, layers):
        hidden = out_of_sight(prompt, layer)
        peaks.append(pad(attention_peaks(queries, keys[hidden:], model.scale), (hidden, 0)))
    attention = (all_heads(model, torch.cat(peaks), 1) * len(tokens) + _LEAST_ATTENTION).log() / 2
    norms = key_norms(model, fetch(model, join(early.result())))
    places = (norms.argsort(stable=True).argsort() + 1) / len(norms)
    asked = [quoting(tokens, prompt.question).float(), torch.isin(tokens, prompt.question) * rarity(tokens)]
    return torch.cat([attention.flatten(0, 1), places.log()[None], torch.stack(asked).to(model.device)]).T


def evidence(observed: Tensor, features: Tensor, drift: Tensor) -> Tensor:
    """[tokens, columns]: what was observed, with a correction's `features` and its map to their `drift`."""
    expected = features @ drift
    known = torch.cat([features, (expected - expected.mean())[:, None]], 1)
    return torch.cat([observed, known.to(observed.device)], 1)
