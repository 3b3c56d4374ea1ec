"""The two things that calibration fits for a model: a correction of cached KV, and a ranker of tokens.

A chunk is encoded behind the primer but used behind other text, so its cached KV is off. Two facts about that
text are cheap to know from token ids: how long it is, and which of the chunk's words it has used already.
`token_features` turns them into features, and a `Correction` maps those to a shift that is added as KV is
placed. A `Ranker` adds the probe's attention, and predicts which tokens would harm the answer if left as
cached.
"""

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
from qcfuse.fusion.interface import KV, CachedPrompt, Model, gather_heads, join, local_heads, to_device
from qcfuse.fusion.probe import Probe, attention_peaks, key_norms, queries_and_keys, tokens_outside_window
from qcfuse.utils.hashing import digest
from qcfuse_kernels import Shift

log = logging.getLogger(__name__)


FEATURES_VERSION = 1
"""The version of the features. If they change, raise it and run `scripts/fit-corrections`."""

# The knots of `_ramps`, for where a chunk starts in the prompt and where a token stands in its chunk.
_START_KNOTS = (24, 100, 300, 800, 2000, 5000)
_OFFSET_KNOTS = (0, 1, 3, 8, 20, 60, 200)
_NGRAMS = (1, 2, 3, 5)
_REPEATS = ((0, 0), (1, 0), (2, 0), (3, 0), (0, 1), (1, 1), (2, 1), (1, 2))
"""Tests of whether an n-gram occurred before the chunk: (index in `_NGRAMS`, how far back it ends)."""
_QUOTE_TOKENS = 4
_AFTER_QUOTE = 12
_COMMON_IDS = 400
"""Ids below this count as common, since tokenizers number their tokens roughly by falling frequency."""

SINK_LAYER = 3
"""The layer at which attention sinks can be told by their short keys."""
_RANKER_DEPTHS = (0.2, 0.6, 0.8, 1.0, 1.1)
"""The layers that the ranker reads, as multiples of the critical layer."""
_MIN_ATTENTION = 0.01
"""Attention below this multiple of uniform attention is noise."""

SHIPPED_FOLDER = Path(__file__).with_name("fitted")


def _ramps(counts: Tensor, knots: tuple[int, ...]) -> Tensor:
    """[tokens, knots]: a constant, and a rise from 0 to 1 between each two knots on a log scale.

    A fit that never saw the last rises leaves them at 0, and so stays level beyond what it knows.
    """
    edges = torch.tensor(knots, dtype=torch.float32).log1p().to(counts.device, non_blocking=True)
    rises = (counts.clamp(min=0).float().log1p()[:, None] - edges[:-1]) / edges.diff()
    return pad(rises.clamp(0, 1), (1, 0), value=1.0)


def _last_seen(tokens: Tensor) -> Tensor:
    """[n-gram lengths, positions]: where the n-gram that ends at each position last ended before, or -1."""
    hashes, padded = [tokens], pad(tokens, (longest := max(_NGRAMS), 0), value=-1)
    for back in range(1, longest):
        hashes.append(torch.add(padded[longest - back : -back], hashes[-1], alpha=1_000_003))
    ordered, order = torch.stack([hashes[length - 1] for length in _NGRAMS]).sort(stable=True)
    earlier = order[:, :-1].masked_fill(ordered[:, 1:] != ordered[:, :-1], -1)
    return torch.full_like(order, -1).scatter_(1, order[:, 1:], earlier)


def quote_mask(tokens: Tensor, question: Tensor) -> Tensor:
    """[tokens]: a mask of those that are in, or shortly after, an n-gram that the question has too."""
    if min(len(tokens), len(question)) < _QUOTE_TOKENS:
        return torch.zeros(len(tokens), dtype=torch.bool)
    mix = 1_000_003 ** torch.arange(_QUOTE_TOKENS)
    ngrams, asked = ((ids.unfold(0, _QUOTE_TOKENS, 1) * mix).sum(1) for ids in (tokens, question))
    reach = _QUOTE_TOKENS + _AFTER_QUOTE
    return pad(torch.isin(ngrams, asked), (reach - 1, _QUOTE_TOKENS - 1)).unfold(0, reach, 1).any(1)


def rarity(tokens: Tensor) -> Tensor:
    """Estimate each token's rarity from its id: 0 for the commonest, up to about 1."""
    return (tokens.clamp(min=_COMMON_IDS) / _COMMON_IDS).log() / 4


def token_features(prompt: Tensor, positions: Tensor, offsets: Tensor) -> Tensor:
    """[tokens, features]: the features of the cached tokens at `positions`, with `offsets` in their chunks.

    A token's features depend on nothing that comes after it.
    """
    starts = positions - offsets
    where = _ramps(starts, _START_KNOTS)[:, :, None] * _ramps(offsets, _OFFSET_KNOTS)[:, None]
    runs, backs = torch.tensor(_REPEATS).T[..., None].to(prompt.device, non_blocking=True)
    last = _last_seen(prompt)[runs, before := positions - backs]
    echoes, rare = ((last >= 0) & (last < starts) & (offsets >= backs)).float(), rarity(prompt)[before[3:5]]
    within = last[:2] >= starts.clamp(min=0)
    repeats = [echoes[:4], echoes[:2] * rare[0], rare[:1], echoes[4:5] * rare[1], echoes[5:], within]
    return torch.cat([where.flatten(1), torch.cat(repeats).T], 1)


class Ranker(NamedTuple):
    """A small fitted network that scores how much each token's cached KV would harm the answer."""

    layers: Tensor
    """The layers whose attention it reads."""
    weights: Tensor
    """[columns of evidence, units]."""
    bias: Tensor
    """[units]."""
    output: Tensor
    """[units]."""

    def __call__(self, evidence: Tensor) -> Tensor:
        """[tokens]: the log of the square root of each token's harm, up to a constant."""
        return gelu(torch.addmm(self.bias, evidence, self.weights)) @ self.output


def ranker_layers(critical: int, depth: int) -> list[int]:
    """The layers for a ranker to read.

    Early layers show the sinks, and later ones what the question is after. Deeper ones would slow the probe.
    """
    return sorted({min(round(critical * share), depth - 1) for share in _RANKER_DEPTHS})


def probe_features(prompt: CachedPrompt, probed: Probe, layers: Sequence[int]) -> Tensor:
    """[tokens, columns]: each head's attention, how sink-like a token is, and if the question has it."""
    model, tokens = prompt.model, prompt.tokens[prompt.source.positions]
    sink_keys = prompt.source.keys(sink_layer := min(SINK_LAYER, model.kv_spec.layers - 1))
    peaks = []
    for layer, queries, keys in queries_and_keys(prompt, probed, layers):
        hidden = tokens_outside_window(prompt, layer)
        peaks.append(pad(attention_peaks(queries, keys[hidden:], model.scale), (hidden, 0)))
    attention = (gather_heads(model, torch.cat(peaks), 1) * len(tokens) + _MIN_ATTENTION).log() / 2
    norms = key_norms(model, fetch_keys(model, sink_layer, join(sink_keys.result())))
    order = (norms.argsort(stable=True).argsort() + 1) / len(norms)
    asked = [
        quote_mask(tokens, prompt.question).float(),
        torch.isin(tokens, prompt.question) * rarity(tokens),
    ]
    return torch.cat([attention.flatten(0, 1), order.log()[None], to_device(model, torch.stack(asked))]).T


def ranker_inputs(observed: Tensor, features: Tensor, drift: Tensor) -> Tensor:
    """[tokens, columns]: the ranker's input, from `probe_features`, `features` and the predicted drift.

    Fitted rankers have a row of weights for each column, so the columns must stay as they are.
    """
    expected = features @ drift
    known = torch.cat([features, (expected - expected.mean())[:, None]], 1)
    return torch.cat([observed, known], 1)


@dataclass(frozen=True)
class Correction:
    """A fitted estimate of the error in cached KV. Its shifts and drift are linear in the features."""

    shifts: KV
    """Stacked KV with a row for each feature. Key shifts apply to keys as stored, before they are moved."""
    drift: Tensor
    """[features]: weights that give the log of a token's squared error, up to a constant."""
    ranker: Ranker | None = None

    def for_model(self, model: Model) -> "Correction":
        """A copy on the model's device, with only this rank's heads."""
        local = local_heads(model, self.shifts)
        shifts = KV(*(half.to(model.device, model.kv_spec.dtype).contiguous() for half in local))
        ranker = self.ranker and Ranker(self.ranker.layers, *(t.to(model.device) for t in self.ranker[1:]))
        return Correction(shifts, self.drift.to(model.device), ranker)

    def for_prompt(self, prompt: Tensor, positions: Tensor, offsets: Tensor) -> "PromptCorrection":
        given = (part.to(self.drift.device, non_blocking=True) for part in (prompt, positions, offsets))
        return PromptCorrection(self, positions, token_features(*given))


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


# Saving and loading.

_REQUIRED_TENSORS = (*KV._fields, "drift")
_RANKER_TENSORS = tuple(f"ranker.{name}" for name in Ranker._fields)
_IGNORED_TENSORS = ("ranker.capitals", "ranker.digits")
"""A store's file may end with these tensors. They count only towards its checksum."""


def correction_file_name(name: str) -> str:
    return f"correction-{name}.safetensors"


def correction_identity(fingerprint: str, primer: tuple[int, ...]) -> str:
    """A hash of all that a correction depends on: the model, the primer and the version of the features."""
    return digest(fingerprint, primer, [FEATURES_VERSION])


def _checksum(tensors: Iterable[Tensor], identity: str) -> str:
    return digest(identity, *(tensor.numpy().tobytes() for tensor in tensors))


def serialise(correction: Correction, identity: str) -> bytes:
    shifts = (half.to("cpu", torch.float16) for half in correction.shifts)
    parts = (*shifts, correction.drift, *(correction.ranker or ()))
    names = _REQUIRED_TENSORS + _RANKER_TENSORS
    tensors = {name: part.contiguous() for name, part in zip(names, parts, strict=False)}
    metadata = {"for": identity, "checksum": _checksum(tensors.values(), identity)}
    return safetensors.torch.save(tensors, metadata)


def read_correction(name: str, store: Path, identity: str) -> Correction:
    """Load a shipped or stored correction. Raises `StoreError` unless it is valid and fits `identity`."""
    path = (
        SHIPPED_FOLDER / correction_file_name(name)
        if (SHIPPED_FOLDER / correction_file_name(name)).exists()
        else store / correction_file_name(name)
    )
    try:
        with safe_open(path, "pt") as file:
            names = (*_REQUIRED_TENSORS, *_RANKER_TENSORS, *_IGNORED_TENSORS)[: len(file.keys())]
            metadata, tensors = file.metadata(), [file.get_tensor(part).clone() for part in names]
        if metadata["checksum"] != _checksum(tensors, metadata["for"]):
            raise StoreError(f"{path} fails its checksum")
    except FileNotFoundError:
        raise StoreError(f"there is no {path}") from None
    except (OSError, SafetensorError, LookupError, TypeError) as error:
        raise StoreError(f"{path} cannot be read ({error})") from error
    if metadata["for"] != identity:
        raise StoreError(f"{path.name} was fitted for other weights, or another chat template")
    keys, values, drift, *ranker = tensors[: len(_REQUIRED_TENSORS + _RANKER_TENSORS)]
    return Correction(KV(keys, values), drift, Ranker(*ranker) if ranker else None)


CorrectionLookup = Callable[[str, tuple[int, ...]], Correction | None]
"""Looks up a correction by name and primer. It gives None if the correction cannot be used."""


def make_correction_lookup(model: Model, store: Path, fingerprint: str) -> CorrectionLookup:
    """Make a lookup that caches what it loads. All tensor-parallel ranks must make the same calls to it."""

    @lru_cache(4)
    def get(name: str, primer: tuple[int, ...]) -> Correction | None:
        correction = None
        try:
            correction = read_correction(name, store, correction_identity(fingerprint, primer)).for_model(
                model
            )
        except StoreError as error:
            log.warning(
                "Cached KV is not corrected, and the default ratio is higher to make up for that: %s. "
                "`qcfuse calibrate` fits a correction.",
                error,
            )
        return None if model.mean_over_ranks(torch.tensor(float(correction is None))) else correction

    return get
