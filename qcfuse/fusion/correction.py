"""The files of fitted corrections: those that come with QCFuse, and those that a store keeps."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.functional import gelu, pad

from qcfuse.errors import StoreError
from qcfuse.fusion.attention import fetch_keys
from qcfuse.fusion.interface import KV, CachedPrompt, Model, all_heads, join, to_device
from qcfuse.fusion.probe import Probe, attention_peaks, key_norms, out_of_sight, queries_and_keys
from qcfuse.utils.hashing import digest
from qcfuse_kernels import Shift

log = logging.getLogger(__name__)


# What a prompt's token ids alone say about how wrong each token's cached KV is.
#
# A chunk was encoded behind the primer. In a prompt it stands behind other text, and two things about that
# text are cheap to know: how long it is, and which of the chunk's words it has used already.
#
# Fitted corrections have a row for each feature, so a change here needs a new `VERSION`, and
# `scripts/fit-corrections`.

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


# A small fitted network that tells which cached tokens would harm the answer if they were not recomputed.
#
# Fitted rankers have a row for each column of `evidence`, so those columns must stay as they are.

SINK_LAYER = 3
"""Where the keys of attention sinks are short."""
_DEPTHS = (0.2, 0.6, 0.8, 1.0, 1.1)
"""Of the layers that are read, as multiples of the critical layer's."""
_MIN_ATTENTION = 0.01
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
    early = prompt.source.keys(sink_layer := min(SINK_LAYER, model.kv_spec.layers - 1))
    peaks = []
    for layer, queries, keys in queries_and_keys(prompt, probed, layers):
        hidden = out_of_sight(prompt, layer)
        peaks.append(pad(attention_peaks(queries, keys[hidden:], model.scale), (hidden, 0)))
    attention = (all_heads(model, torch.cat(peaks), 1) * len(tokens) + _MIN_ATTENTION).log() / 2
    norms = key_norms(model, fetch_keys(model, sink_layer, join(early.result())))
    places = (norms.argsort(stable=True).argsort() + 1) / len(norms)
    asked = [quoting(tokens, prompt.question).float(), torch.isin(tokens, prompt.question) * rarity(tokens)]
    return torch.cat([attention.flatten(0, 1), places.log()[None], to_device(model, torch.stack(asked))]).T


def evidence(observed: Tensor, features: Tensor, drift: Tensor) -> Tensor:
    """[tokens, columns]: what was observed, with a correction's `features` and its map to their `drift`."""
    expected = features @ drift
    known = torch.cat([features, (expected - expected.mean())[:, None]], 1)
    return torch.cat([observed, known], 1)


# A fitted guess at the difference between exact and cached KV, which is added as the KV is placed.


@dataclass(frozen=True)
class Correction:
    """The shifts and the drift are linear in the features of `qcfuse.fusion.correction`."""

    shifts: KV
    """Stacked, with a row for each feature. Keys are as stored, before they are moved."""
    drift: Tensor
    """[features]: gives the log of a token's squared error, up to a constant."""
    ranker: Ranker | None = None

    def for_model(self, model: Model) -> "Correction":
        """With this rank's heads only, on its device. Ranks share a head if there are too few."""
        first = model.rank * self.shifts.keys.shape[2] // model.ranks
        own = (half[:, :, first : first + model.kv_spec.kv_heads] for half in self.shifts)
        shifts = KV(*(half.to(model.device, model.kv_spec.dtype).contiguous() for half in own))
        ranker = self.ranker and Ranker(self.ranker.layers, *(t.to(model.device) for t in self.ranker[1:]))
        return Correction(shifts, self.drift.to(model.device), ranker)

    def of_prompt(self, prompt: Tensor, positions: Tensor, offsets: Tensor) -> "PromptCorrection":
        given = (part.to(self.drift.device, non_blocking=True) for part in (prompt, positions, offsets))
        return PromptCorrection(self, positions, describe(*given))


class PromptCorrection(NamedTuple):
    """A correction, with the features of one prompt's cached tokens."""

    fitted: Correction
    positions: Tensor
    features: Tensor

    @property
    def expected_drift(self) -> Tensor:
        """[tokens]: how far each token's cached KV is likely to be from the exact, up to a factor."""
        return (self.features @ self.fitted.drift / 2).exp().cpu()

    def shift(self, model: Model, positions: Tensor) -> Shift:
        """What is added to the stored KV of the tokens at `positions`, at every layer."""
        features = self.features
        if len(positions) < len(self.positions):
            features = features[to_device(model, torch.searchsorted(self.positions, positions))]
        return Shift(features.to(model.kv_spec.dtype), *self.fitted.shifts)


# The files of fitted corrections: those that come with QCFuse, and those that a store keeps.


SHIPPED = Path(__file__).with_name("fitted")
_ALWAYS = (*KV._fields, "drift")
_OF_RANKER = tuple(f"ranker.{name}" for name in Ranker._fields)
_UNUSED = ("ranker.capitals", "ranker.digits")
"""A store's file may end with these. They count only towards its checksum."""


def file_name(name: str) -> str:
    return f"correction-{name}.safetensors"


def fitted_for(fingerprint: str, primer: tuple[int, ...]) -> str:
    """Names all that a correction depends on."""
    return digest(fingerprint, primer, [VERSION])


def _checksum(tensors: Iterable[Tensor], identity: str) -> str:
    return digest(identity, *(tensor.numpy().tobytes() for tensor in tensors))


def serialise(correction: Correction, identity: str) -> bytes:
    shifts = (half.to("cpu", torch.float16) for half in correction.shifts)
    parts = (*shifts, correction.drift, *(correction.ranker or ()))
    tensors = {name: part.contiguous() for name, part in zip(_ALWAYS + _OF_RANKER, parts, strict=False)}
    return safetensors.torch.save(
        tensors, {"for": identity, "checksum": _checksum(tensors.values(), identity)}
    )


def read_correction(name: str, store: Path, identity: str) -> Correction:
    """Raises `StoreError`, with the cause, unless it is there, sound, and fitted for `identity`."""
    path = SHIPPED / file_name(name) if (SHIPPED / file_name(name)).exists() else store / file_name(name)
    try:
        with safe_open(path, "pt") as file:
            names = (*_ALWAYS, *_OF_RANKER, *_UNUSED)[: len(file.keys())]
            about, tensors = file.metadata(), [file.get_tensor(part).clone() for part in names]
        if about["checksum"] != _checksum(tensors, about["for"]):
            raise StoreError(f"{path} fails its checksum")
    except FileNotFoundError:
        raise StoreError(f"there is no {path}") from None
    except (OSError, SafetensorError, LookupError, TypeError) as error:
        raise StoreError(f"{path} cannot be read ({error})") from error
    if about["for"] != identity:
        raise StoreError(f"{path.name} was fitted for other weights, or another chat template")
    keys, values, drift, *ranker = tensors[: len(_ALWAYS + _OF_RANKER)]
    return Correction(KV(keys, values), drift, Ranker(*ranker) if ranker else None)


Corrections = Callable[[str, tuple[int, ...]], Correction | None]
"""Gives the correction of that name for that primer, if it can be used."""


def corrections_for(model: Model, store: Path, fingerprint: str) -> Corrections:
    """Each is read once. With several ranks, all must make the same calls."""

    @lru_cache(4)
    def get(name: str, primer: tuple[int, ...]) -> Correction | None:
        correction = None
        try:
            correction = read_correction(name, store, fitted_for(fingerprint, primer)).for_model(model)
        except StoreError as error:
            log.warning(
                "Cached KV is not corrected, and the default ratio is higher to make up for that: %s. "
                "`qcfuse calibrate` fits a correction.",
                error,
            )
        return None if model.mean_over_ranks(torch.tensor(float(correction is None))) else correction

    return get
