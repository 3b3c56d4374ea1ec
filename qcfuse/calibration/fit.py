"""Fitting a whole correction."""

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
from qcfuse.fusion.attention import Repositioner, dense_attention, fetch
from qcfuse.fusion.correction import Correction, Ranker, describe, evidence, layers_to_read, observe
from qcfuse.fusion.hybrid import States, carrying
from qcfuse.fusion.interface import KV, CachedPrompt, ForwardOptions
from qcfuse.fusion.methods import QueryAttention
from qcfuse.fusion.probe import probe
from qcfuse.fusion.select import Scored
from qcfuse.request import Request
from qcfuse.utils.terminal import track

log = logging.getLogger(__name__)


# How much an answer depends on each token's KV.


@torch.enable_grad()
def sensitivity(
    model: TransformersModel,
    exact: KV,
    prompt: Sequence[int],
    answer: Sequence[int],
    recomputed: Tensor,
    states: States,
) -> Tensor:
    """[layers, 2, positions]: the KL along `answer` that a small error in a key or a value would cause.

    `exact` is stacked, and has all that stands before the question. An error reaches the answer directly,
    and through the `recomputed` positions. The result is a sample of the Fisher information: the squared
    gradient when the logits are pushed at random, as far as the model is unsure of them.
    """
    layers, start = exact.keys.shape[:2]
    tokens = torch.tensor([*prompt, *answer[:-1]], device=model.device)
    order = torch.arange(len(tokens), device=model.device)
    rows = torch.cat([recomputed.to(model.device), order[start:]])
    back = rows[:, None] - order
    placed: list[Tensor] = []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        for known, new in zip(exact.layer(layer), fresh, strict=True):
            whole = pad(known, (0, 0, 0, 0, 0, len(order) - start))
            placed.append(whole.index_copy_(0, rows, new).requires_grad_())
        seen = (back >= 0) & (back < (model.windows[layer] or len(order)))
        return dense_attention(model.attention_options[layer], model.scale, queries, KV(*placed[-2:]), seen)

    hidden = model.run_with_gradients(
        tokens[rows], rows, attend, ForwardOptions(recur=carrying(states, start, rows))
    )
    assert hidden is not None
    logprobs = model.logits(hidden[-len(answer) :]).log_softmax(-1)
    push = torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(0)).to(model.device)
    gradients = torch.autograd.grad(logprobs, placed, push * (logprobs.detach() / 2).exp())
    sizes = [gradient[:start].float().square().sum((1, 2)) for gradient in gradients]
    return torch.stack(sizes).unflatten(0, (layers, 2)).cpu()


# Fitting the shift and the drift: ridge regressions from a token's features to its cached KV's error.

_RIDGE = 3.0
_MIN_ERROR = 1e-6


class Regression:
    """It keeps only sums, so its memory does not grow with the number of prompts."""

    correction: Correction
    """Fitted to all that has been added."""

    def __init__(self) -> None:
        self._gram = self._drift = nothing = torch.zeros((), dtype=torch.float64)
        self._by_layer = defaultdict[int, Tensor](lambda: nothing)

    def add(self, features: Tensor, layers: Iterable[tuple[KV, KV]]) -> Tensor:
        """[layers, 2, tokens]: the squared error that the shift leaves in these keys and values.

        Each layer gives its cached and its exact KV, both with their keys where they were encoded.
        They come one at a time, since a long prompt's errors would fill a large model's memory.
        """
        self._gram = self._gram + features.double().T @ features.double()
        inverse = torch.linalg.inv(self._gram + _RIDGE * torch.eye(len(self._gram)))
        sizes, shifts, left = [], [], []
        for layer, pair in enumerate(layers):
            stored, exact = (torch.stack(own).cpu().float() for own in pair)
            errors = (exact - stored).flatten(2)
            sizes.append(errors.square().mean(2) / (stored.var(1).mean((1, 2))[:, None] + _MIN_ERROR))
            self._by_layer[layer] = self._by_layer[layer] + (features.T @ errors).double()
            shift = (inverse @ self._by_layer[layer]).float()
            shifts.append(shift.unflatten(2, stored.shape[2:]))
            left.append((errors - features @ shift).square().sum(2))
        later = torch.stack(sizes[len(sizes) // 3 :])  # The first layers hardly drift.
        drift = (later.sum((0, 1)) + _MIN_ERROR).log()
        self._drift = self._drift + (features.T @ (drift - drift.mean())).double()
        self.correction = Correction(KV(*torch.stack(shifts, 1)), (inverse @ self._drift).float())
        return torch.stack(left)


# Asking questions of a context, to see what its cached KV gets wrong and what that does to the answers.

_CARRIERS = 64
"""Harm is traced through this many recomputed rows: those that the question attends to the most.
A hybrid recomputes no scattered rows."""
LOOKING = QueryAttention(corrected=False, sink_share=0)


class TrainingExample(NamedTuple):
    evidence: Tensor
    """[tokens, columns]: what the ranker will be shown."""
    harm: Tensor
    """[tokens]: the KL that each token's corrected KV causes if it is not recomputed, up to a factor."""


@torch.inference_mode()
def _observed(scored: Scored, layers: Sequence[int]) -> Tensor:
    return observe(scored.prompt, probe([scored.prompt], layers, LOOKING.anchor_rule)[0], layers).cpu()


def _cached_and_exact(prompt: CachedPrompt, exact: KV) -> Iterator[tuple[KV, KV]]:
    model, source = prompt.model, prompt.source
    back = Repositioner(model, -source.shifts)
    for layer in range(model.kv_spec.layers):
        cached = fetch(model, layer, KV.join(source.layer(layer).result()))
        yield cached, back.kv(layer, exact.layer(layer).rows(source.positions))


def study(
    engine: EmbeddedEngine, requests: Sequence[Request], layers: Sequence[int], regression: Regression
) -> list[TrainingExample]:
    """Adds the context that the requests share to `regression`, and returns a lesson from each."""
    model, seen = engine.model, list(map(engine.inspect, requests))
    prompt, context, *_ = seen[0]
    features = describe(prompt.tokens, context.positions, context.offsets)
    exact = model.kv_spec.pool(prompt.question_start, model.device)
    states = {0: dict(enumerate(model.initial_states))}
    extend(model, exact, prompt.tokens[: prompt.question_start].tolist(), 0, states)
    errors = regression.add(features, _cached_and_exact(prompt, exact))
    lessons = []
    for request, scored in zip(requests, seen, strict=True):
        recomputed = context.positions[
            scored.scores.argsort(descending=True)[: 0 if model.is_hybrid else _CARRIERS]
        ]
        weights = sensitivity(
            model, exact, request.prompt.tokens, request.scored, recomputed.sort().values, states
        )
        harm = (weights[..., context.positions] * errors).sum((0, 1))
        lessons.append(
            TrainingExample(evidence(_observed(scored, layers), features, regression.correction.drift), harm)
        )
    return lessons


# Fitting the ranker.


_MEMBERS, _UNITS = 4, 32
_MIN_STEPS, _STEPS_A_LESSON = 1000, 4
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.1


@torch.enable_grad()
def _member(lessons: Sequence[TrainingExample], mean: Tensor, layers: Tensor, seed: int) -> Ranker:
    draw, steps = torch.Generator().manual_seed(seed), max(_MIN_STEPS, _STEPS_A_LESSON * len(lessons))
    weights = torch.randn(len(mean), _UNITS, generator=draw) / (3 * len(mean)) ** 0.5
    output = torch.randn(_UNITS, generator=draw) / (3 * _UNITS) ** 0.5
    learnt = [tensor.requires_grad_() for tensor in (weights, torch.zeros(_UNITS), output)]
    optimiser = torch.optim.AdamW(learnt, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _LEARNING_RATE, total_steps=steps)
    for at in torch.randint(len(lessons), (steps,), generator=draw).tolist():
        evidence, harm = lessons[at]
        wanted = harm.sqrt()  # A few tokens do nearly all the harm, and would teach nothing about the rest.
        scores = Ranker(layers, *learnt)(evidence - mean)
        optimiser.zero_grad()
        (-scores.log_softmax(0) @ (wanted / wanted.sum())).backward()
        optimiser.step()
        schedule.step()
    weights, bias, output = (tensor.detach() for tensor in learnt)
    return Ranker(layers, weights, bias - mean @ weights, output)


def fit_ranker(lessons: Sequence[TrainingExample], layers: Sequence[int]) -> Ranker | None:
    """The mean of a few networks, which is one wider network. None if no lesson shows any harm."""
    if not (usable := [lesson for lesson in lessons if 0 < lesson.harm.sum() < torch.inf]):
        log.warning("No ranker was fitted, since no answer showed a finite harm. Fixed rules will select.")
        return None
    mean, read = torch.stack([lesson.evidence.mean(0) for lesson in usable]).mean(0), torch.tensor(layers)
    members = [_member(usable, mean, read, seed)[1:4] for seed in range(_MEMBERS)]
    weights, bias, output = (torch.cat(parts, -1) for parts in zip(*members, strict=True))
    return Ranker(read, weights, bias, output / _MEMBERS)


# Fitting a whole correction.


def fit(engine: EmbeddedEngine, groups: Sequence[Sequence[Request]]) -> Correction:
    """A group's requests share their passages. Each has the method `LOOKING`, and an answer as `scored`."""
    layers = layers_to_read(max(groups[0][0].critical_layers), engine.model.kv_spec.layers)
    regression, lessons = Regression(), []
    for requests in track(groups, "Fitting the correction", enabled=True):
        try:
            lessons += study(engine, requests, layers, regression)
        finally:
            engine.forget([chunk.passage_id for chunk in requests[0].prompt.chunks])
    return replace(regression.correction, ranker=fit_ranker(lessons, layers))
