"""Asking questions of a context, to see what its cached KV gets wrong and what that does to the answers."""

from collections.abc import Sequence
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

_RECOMPUTED_SHARE = 0.12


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

    # The smallest ratio that still asks for scores, since the answer is not wanted.
    tokens = sum(len(runtime.prompts.chunk(passage, "").tokens) for passage in queries[0].passages or ())
    for query in queries:
        looking = replace(query, method=QueryAttention(corrected=False), ratio=1 / tokens, scored=())
        runtime.generate(replace(looking, max_tokens=1), Trace(look)).close()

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
        recomputed = context.positions[scores.topk(round(_RECOMPUTED_SHARE * len(scores))).indices]
        weights = sensitivity(model, exact, prompt.tokens.tolist(), query.scored, recomputed.sort().values)
        harm = (weights[..., context.positions] * errors).sum((0, 1))
        lessons.append(Lesson(evidence(observed, features, regression.correction.drift), harm))
    return lessons
