"""Fitting the ranker."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from qcfuse.correction.calibration.lessons import Lesson
from qcfuse.correction.ranker import Ranker

log = logging.getLogger(__name__)

_MEMBERS, _UNITS = 4, 32
_LEAST_STEPS, _STEPS_A_LESSON = 1000, 4
_LEARNING_RATE, _WEIGHT_DECAY = 3e-3, 0.1


@torch.enable_grad()
def _member(lessons: Sequence[Lesson], mean: Tensor, layers: Tensor, seed: int) -> Ranker:
    draw, steps = torch.Generator().manual_seed(seed), max(_LEAST_STEPS, _STEPS_A_LESSON * len(lessons))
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


def fit_ranker(lessons: Sequence[Lesson], layers: Sequence[int]) -> Ranker | None:
    """The mean of a few networks, which is one wider network. None if no lesson shows any harm."""
    if not (usable := [lesson for lesson in lessons if 0 < lesson.harm.sum() < torch.inf]):
        log.warning("No ranker was fitted, since no answer showed a finite harm. Fixed rules will select.")
        return None
    mean, read = torch.stack([lesson.evidence.mean(0) for lesson in usable]).mean(0), torch.tensor(layers)
    members = [_member(usable, mean, read, seed)[1:4] for seed in range(_MEMBERS)]
    weights, bias, output = (torch.cat(parts, -1) for parts in zip(*members, strict=True))
    return Ranker(read, weights, bias, output / _MEMBERS)
