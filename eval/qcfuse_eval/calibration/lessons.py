"""Asking questions of a context, to see what its cached KV gets wrong and what that does to the answers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.engines.embedded.decode import extend
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.fusion.features import describe
from qcfuse.fusion.probe import Probe
from qcfuse.fusion.ranker import evidence, observe
from qcfuse.fusion.rotary import Repositioner, fetch
from qcfuse.fusion.seam import KV
from qcfuse.fusion.select import Scored
from qcfuse.methods.query_attention import QueryAttention
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse.trace import Trace
from qcfuse_eval.calibration.regression import Regression
from qcfuse_eval.calibration.sensitivity import sensitivity

_CARRIERS = 64
"""Harm is traced through this many recomputed rows: those that the question attends to the most."""
_LOOKING = QueryAttention(corrected=False, sink_share=0)


class _Seen(Exception):
    """Ends a request once it has scored the tokens, since its answer is not wanted."""


class Lesson(NamedTuple):
    evidence: Tensor
    """[tokens, columns]: what the ranker will be shown."""
    harm: Tensor
    """[tokens]: the KL that each token's corrected KV causes if it is not recomputed, up to a factor."""


def study(
    runtime: Runtime, queries: Sequence[Query], layers: Sequence[int], regression: Regression
) -> list[Lesson]:
    """Adds the context that the queries share to `regression`, and returns a lesson from each."""
    assert isinstance(runtime.engine, EmbeddedEngine)
    model, seen, cached = runtime.engine.model, list[tuple[Scored, Tensor]](), list[KV]()

    def look(scored: Scored) -> None:
        (probed,) = (done for done in scored.passes if isinstance(done, Probe))
        seen.append((scored, observe(scored.prompt, probed, layers).cpu()))
        for layer in range(len(cached), model.geometry.layers):
            stored = KV.join(scored.prompt.source.layer(layer).result())
            cached.append(KV(*(fetch(model, half).clone() for half in stored)))
        raise _Seen

    for query in queries:
        with suppress(_Seen):
            runtime.generate(replace(query, method=_LOOKING, ratio=1.0), Trace(look))

    prompt, context, *_ = seen[0][0]
    features = describe(prompt.tokens, context.positions, context.offsets)
    exact = model.geometry.pool(prompt.question_start, model.device)
    extend(model, exact, prompt.tokens[: prompt.question_start].tolist(), 0)
    errors = regression.add(
        features,
        KV(*map(torch.stack, zip(*cached, strict=True))),
        Repositioner(model, -prompt.source.shifts).stacked(exact.rows(context.positions)),
    )
    lessons = []
    for query, ((prompt, _, scores, _), observed) in zip(queries, seen, strict=True):
        recomputed = context.positions[scores.argsort(descending=True)[:_CARRIERS]]
        weights = sensitivity(model, exact, prompt.tokens.tolist(), query.scored, recomputed.sort().values)
        harm = (weights[..., context.positions] * errors).sum((0, 1))
        lessons.append(Lesson(evidence(observed, features, regression.correction.drift), harm))
    return lessons
