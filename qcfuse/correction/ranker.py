"""A small fitted network that tells which cached tokens would harm the answer if they were not recomputed.

Fitted rankers have a row for each column of `evidence`, so those columns must stay as they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

from qcfuse.correction.features import quoting, rarity
from qcfuse.fusion.anchors import key_norms
from qcfuse.fusion.probe import Probe, attention_peaks, out_of_sight, queries_and_keys
from qcfuse.fusion.rotary import fetch_keys
from qcfuse.fusion.seam import CachedPrompt, all_heads, join, sent

SINK_LAYER = 3
"""Where the keys of attention sinks are short."""
_DEPTHS = (0.2, 0.6, 0.8, 1.0, 1.1)
"""Of the layers that are read, as multiples of the critical layer's."""
_LEAST_ATTENTION = 0.01
"""As a multiple of even attention. Less than this is noise."""


class Ranker(NamedTuple):
    layers: Tensor
    """Those whose attention it reads."""
    weights: Tensor
    """[columns of evidence, units]."""
    bias: Tensor
    """[units]."""
    output: Tensor
    """[units]."""

    def __call__(self, evidence: Tensor) -> Tensor:
        """[tokens]: the log of the square root of each one's harm, up to a constant."""
        return gelu(torch.addmm(self.bias, evidence, self.weights)) @ self.output


def layers_to_read(critical: int, depth: int) -> list[int]:
    """Early layers show the sinks, and later ones what the question is after. Deeper ones slow the probe."""
    return sorted({min(round(critical * share), depth - 1) for share in _DEPTHS})


def observe(prompt: CachedPrompt, probed: Probe, layers: Sequence[int]) -> Tensor:
    """[tokens, columns]: each head's attention, how like a sink a token is, and if the question has it."""
    model, tokens = prompt.model, prompt.tokens[prompt.source.positions]
    early = prompt.source.keys(sink_layer := min(SINK_LAYER, model.geometry.layers - 1))
    peaks = []
    for layer, queries, keys in queries_and_keys(prompt, probed, layers):
        hidden = out_of_sight(prompt, layer)
        peaks.append(pad(attention_peaks(queries, keys[hidden:], model.scale), (hidden, 0)))
    attention = (all_heads(model, torch.cat(peaks), 1) * len(tokens) + _LEAST_ATTENTION).log() / 2
    norms = key_norms(model, fetch_keys(model, sink_layer, join(early.result())))
    places = (norms.argsort(stable=True).argsort() + 1) / len(norms)
    asked = [quoting(tokens, prompt.question).float(), torch.isin(tokens, prompt.question) * rarity(tokens)]
    return torch.cat([attention.flatten(0, 1), places.log()[None], sent(model, torch.stack(asked))]).T


def evidence(observed: Tensor, features: Tensor, drift: Tensor) -> Tensor:
    """[tokens, columns]: what was observed, with a correction's `features` and its map to their `drift`."""
    expected = features @ drift
    known = torch.cat([features, (expected - expected.mean())[:, None]], 1)
    return torch.cat([observed, known], 1)
