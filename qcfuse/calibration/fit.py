"""Fitting a correction and its ranker, by comparing cached KV with exact KV on sample prompts."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from qcfuse.engines.embedded.decode import extend
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.attention import Repositioner, dense_attention, fetch_kv
from qcfuse.fusion.correction import (
    Correction,
    Ranker,
    probe_features,
    ranker_inputs,
    ranker_layers,
    token_features,
)
from qcfuse.fusion.hybrid import StatesByPosition, recur_from_states
from qcfuse.fusion.interface import KV, CachedPrompt, ForwardOptions
from qcfuse.fusion.methods import QueryAttention
from qcfuse.fusion.probe import probe
from qcfuse.fusion.select import ScoredPrompt
from qcfuse.request import Request
from qcfuse.utils.terminal import track

log = logging.getLogger(__name__)

CALIBRATION_METHOD = QueryAttention(corrected=False, sink_share=0)
"""The method of calibration's requests: attention over uncorrected KV, with no rule for sinks."""
_TRACED_ROWS = 64
"""Harm is traced through this many recomputed rows, those with the highest scores. A hybrid has none."""
_RIDGE = 3.0
_MIN_ERROR = 1e-6
_MEMBERS, _UNITS = 4, 32
_MIN_STEPS, _STEPS_PER_EXAMPLE = 1000, 4
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.1


@torch.enable_grad()
def sensitivity(
    model: TransformersModel,
    exact: KV,
    prompt: Sequence[int],
    answer: Sequence[int],
    recomputed: Tensor,
    states: StatesByPosition,
) -> Tensor:
    """[layers, 2, positions]: the KL along `answer` that a small error in a key or a value would cause.

    `exact` is the stacked KV of all that precedes the question. An error reaches the answer directly, and
    through the `recomputed` positions. The result is a sample of the Fisher information: the squared gradient
    under a random push to the logits, scaled by how unsure the model is of them.
    """
    layers, start = exact.keys.shape[:2]
    tokens = torch.tensor([*prompt, *answer[:-1]], device=model.device)
    order = torch.arange(len(tokens), device=model.device)
    rows = torch.cat([recomputed.to(model.device), order[start:]])
    distance = rows[:, None] - order
    placed: list[Tensor] = []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        for known, new in zip(exact.layer(layer), fresh, strict=True):
            whole = pad(known, (0, 0, 0, 0, 0, len(order) - start))
            placed.append(whole.index_copy_(0, rows, new).requires_grad_())
        seen = (distance >= 0) & (distance < (model.windows[layer] or len(order)))
        return dense_attention(model.attention_options[layer], model.scale, queries, KV(*placed[-2:]), seen)

    hidden = model.run_with_gradients(
        tokens[rows], rows, attend, ForwardOptions(recur=recur_from_states(states, start, rows))
    )
    assert hidden is not None
    logprobs = model.logits(hidden[-len(answer) :]).log_softmax(-1)
    push = torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(0)).to(model.device)
    gradients = torch.autograd.grad(logprobs, placed, push * (logprobs.detach() / 2).exp())
    sizes = [gradient[:start].float().square().sum((1, 2)) for gradient in gradients]
    return torch.stack(sizes).unflatten(0, (layers, 2)).cpu()


class Regression:
    """Ridge regressions from a token's features to its cached KV's error, for the shifts and the drift.

    It keeps only sums, so its memory does not grow with the number of prompts.
    """

    correction: Correction
    """The fit to all the prompts added so far."""

    def __init__(self) -> None:
        self._gram = self._drift = nothing = torch.zeros((), dtype=torch.float64)
        self._by_layer = defaultdict[int, Tensor](lambda: nothing)

    def add(self, features: Tensor, layers: Iterable[tuple[KV, KV]]) -> Tensor:
        """Add a prompt and refit. Returns [layers, 2, tokens]: the squared error left after the shift.

        `layers` yields each layer's cached and exact KV, both with keys at the positions of encoding. They
        come one at a time, since a large model's errors for a long prompt would fill the memory.
        """
        self._gram = self._gram + features.double().T @ features.double()
        inverse = torch.linalg.inv(self._gram + _RIDGE * torch.eye(len(self._gram)))
        sizes, shifts, residuals = [], [], []
        for layer, pair in enumerate(layers):
            stored, exact = (torch.stack(kv).cpu().float() for kv in pair)
            errors = (exact - stored).flatten(2)
            sizes.append(errors.square().mean(2) / (stored.var(1).mean((1, 2))[:, None] + _MIN_ERROR))
            self._by_layer[layer] = self._by_layer[layer] + (features.T @ errors).double()
            shift = (inverse @ self._by_layer[layer]).float()
            shifts.append(shift.unflatten(2, stored.shape[2:]))
            residuals.append((errors - features @ shift).square().sum(2))
        later = torch.stack(sizes[len(sizes) // 3 :])  # The first layers hardly drift.
        drift = (later.sum((0, 1)) + _MIN_ERROR).log()
        self._drift = self._drift + (features.T @ (drift - drift.mean())).double()
        self.correction = Correction(KV(*torch.stack(shifts, 1)), (inverse @ self._drift).float())
        return torch.stack(residuals)


class TrainingExample(NamedTuple):
    """The ranker's input and target for one question."""

    evidence: Tensor
    """[tokens, columns]: the ranker's input."""
    harm: Tensor
    """[tokens]: the KL that each token's corrected KV causes if it is not recomputed, up to a factor."""


@torch.inference_mode()
def _observed(scored: ScoredPrompt, layers: Sequence[int]) -> Tensor:
    return probe_features(
        scored.prompt, probe([scored.prompt], layers, CALIBRATION_METHOD.anchor_rule)[0], layers
    ).cpu()


def _cached_and_exact(prompt: CachedPrompt, exact: KV) -> Iterator[tuple[KV, KV]]:
    model, source = prompt.model, prompt.source
    move_back = Repositioner(model, -source.shifts)
    for layer in range(model.kv_spec.layers):
        cached = fetch_kv(model, layer, KV.join(source.layer(layer).result()))
        yield cached, move_back.kv(layer, exact.layer(layer).rows(source.positions))


def measure_context(
    engine: EmbeddedEngine, requests: Sequence[Request], layers: Sequence[int], regression: Regression
) -> list[TrainingExample]:
    """Add the context that the requests share to `regression`, and return a training example for each."""
    model, inspected = engine.model, list(map(engine.inspect, requests))
    prompt, context, *_ = inspected[0]
    features = token_features(prompt.tokens, context.positions, context.offsets)
    exact = model.kv_spec.pool(prompt.question_start, model.device)
    states = {0: dict(enumerate(model.initial_states))}
    extend(model, exact, prompt.tokens[: prompt.question_start].tolist(), 0, states)
    errors = regression.add(features, _cached_and_exact(prompt, exact))
    examples = []
    for request, scored in zip(requests, inspected, strict=True):
        best = scored.scores.argsort(descending=True)[: 0 if model.is_hybrid else _TRACED_ROWS]
        recomputed = context.positions[best].sort().values
        weights = sensitivity(model, exact, request.prompt.tokens, request.scored, recomputed, states)
        harm = (weights[..., context.positions] * errors).sum((0, 1))
        inputs = ranker_inputs(_observed(scored, layers), features, regression.correction.drift)
        examples.append(TrainingExample(inputs, harm))
    return examples


@torch.enable_grad()
def _train_member(examples: Sequence[TrainingExample], mean: Tensor, layers: Tensor, seed: int) -> Ranker:
    rng, steps = torch.Generator().manual_seed(seed), max(_MIN_STEPS, _STEPS_PER_EXAMPLE * len(examples))
    weights = torch.randn(len(mean), _UNITS, generator=rng) / (3 * len(mean)) ** 0.5
    output = torch.randn(_UNITS, generator=rng) / (3 * _UNITS) ** 0.5
    learnt = [tensor.requires_grad_() for tensor in (weights, torch.zeros(_UNITS), output)]
    optimiser = torch.optim.AdamW(learnt, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, total_steps=steps)
    for index in torch.randint(len(examples), (steps,), generator=rng).tolist():
        evidence, harm = examples[index]
        target = harm.sqrt()  # Without the root, a few very harmful tokens would dominate the loss.
        scores = Ranker(layers, *learnt)(evidence - mean)
        optimiser.zero_grad()
        (-scores.log_softmax(0) @ (target / target.sum())).backward()
        optimiser.step()
        schedule.step()
    weights, bias, output = (tensor.detach() for tensor in learnt)
    return Ranker(layers, weights, bias - mean @ weights, output)


def fit_ranker(examples: Sequence[TrainingExample], layers: Sequence[int]) -> Ranker | None:
    """Train a few networks and average them into one wider one. Returns None if no example shows harm."""
    if not (usable := [example for example in examples if 0 < example.harm.sum() < torch.inf]):
        log.warning("No ranker was fitted, since no answer showed a finite harm. Fixed rules will select.")
        return None
    mean, indices = (
        torch.stack([example.evidence.mean(0) for example in usable]).mean(0),
        torch.tensor(layers),
    )
    members = [_train_member(usable, mean, indices, seed)[1:4] for seed in range(_MEMBERS)]
    weights, bias, output = (torch.cat(parts, -1) for parts in zip(*members, strict=True))
    return Ranker(indices, weights, bias, output / _MEMBERS)


def fit(engine: EmbeddedEngine, groups: Sequence[Sequence[Request]]) -> Correction:
    """Fit a correction with its ranker, on groups of requests that share their passages.

    Each request must have the method `CALIBRATION_METHOD`, and an answer as its `scored` tokens.
    """
    layers = ranker_layers(max(groups[0][0].critical_layers), engine.model.kv_spec.layers)
    regression, examples = Regression(), []
    for requests in track(groups, "Fitting the correction", enabled=True):
        try:
            examples += measure_context(engine, requests, layers, regression)
        finally:
            engine.forget([chunk.passage_id for chunk in requests[0].prompt.chunks])
    return replace(regression.correction, ranker=fit_ranker(examples, layers))
