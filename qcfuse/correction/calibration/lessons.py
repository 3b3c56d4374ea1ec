"""Asking questions of a context, to see what its cached KV gets wrong and what that does to the answers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.correction.calibration.regression import Regression
from qcfuse.correction.calibration.sensitivity import sensitivity
from qcfuse.correction.features import describe
from qcfuse.correction.ranker import evidence, observe
from qcfuse.engines.embedded.decode import extend
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.fusion.probe import probe
from qcfuse.fusion.rotary import Repositioner, fetch
from qcfuse.fusion.seam import KV, CachedPrompt
from qcfuse.fusion.select import Scored
from qcfuse.methods.query_attention import QueryAttention
from qcfuse.request import Request

_CARRIERS = 64
"""Harm is traced through this many recomputed rows: those that the question attends to the most.
A hybrid recomputes no scattered rows."""
LOOKING = QueryAttention(corrected=False, sink_share=0)


class Lesson(NamedTuple):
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
    for layer in range(model.geometry.layers):
        cached = fetch(model, layer, KV.join(source.layer(layer).result()))
        yield cached, back.kv(layer, exact.layer(layer).rows(source.positions))


def study(
    engine: EmbeddedEngine, requests: Sequence[Request], layers: Sequence[int], regression: Regression
) -> list[Lesson]:
    """Adds the context that the requests share to `regression`, and returns a lesson from each."""
    model, seen = engine.model, list(map(engine.inspect, requests))
    prompt, context, *_ = seen[0]
    features = describe(prompt.tokens, context.positions, context.offsets)
    exact = model.geometry.pool(prompt.question_start, model.device)
    states = {0: dict(enumerate(model.blank))}
    extend(model, exact, prompt.tokens[: prompt.question_start].tolist(), 0, states)
    errors = regression.add(features, _cached_and_exact(prompt, exact))
    lessons = []
    for request, scored in zip(requests, seen, strict=True):
        recomputed = context.positions[
            scored.scores.argsort(descending=True)[: 0 if model.blank else _CARRIERS]
        ]
        weights = sensitivity(
            model, exact, request.prompt.tokens, request.scored, recomputed.sort().values, states
        )
        harm = (weights[..., context.positions] * errors).sum((0, 1))
        lessons.append(
            Lesson(evidence(_observed(scored, layers), features, regression.correction.drift), harm)
        )
    return lessons
