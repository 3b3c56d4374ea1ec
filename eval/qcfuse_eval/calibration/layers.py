"""Finding a model's critical layer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qcfuse.fusion.probe import attention_received
from qcfuse.fusion.seam import KV
from qcfuse.fusion.select import Scored
from qcfuse.methods.query_attention import QueryAttention
from qcfuse.progress import track
from qcfuse.runtime import Runtime
from qcfuse.trace import Trace
from qcfuse_eval.data.layouts import Example
from qcfuse_eval.quality.evaluate import compare
from qcfuse_eval.quality.trials import TrialRunner
from qcfuse_eval.quality.variants import Variant
from qcfuse_kernels import RowLayout, sparse_attention

_PROFILED_RATIO = 0.2
_SHORTLIST = 3


def _answer_attention(scored: Scored, answer: Sequence[int]) -> Tensor:
    """[tokens]: where a full prefill looks while it gives `answer`, in the upper half of the layers.

    The lower half is left out because it looks mostly at attention sinks, whatever the question.
    """
    model, prompt, context = scored.prompt.model, scored.prompt.tokens, scored.context
    tokens = torch.cat([prompt, torch.tensor(answer[:-1], dtype=prompt.dtype)])
    everything = torch.arange(len(tokens))
    layout = RowLayout([everything], [everything.to(model.device)])
    received = []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor:
        if layer >= context.layers // 2:
            received.append(
                attention_received(
                    queries[len(prompt) - 1 :],
                    fresh.keys,
                    model.scale,
                    causal=True,
                    window=model.windows[layer],
                )
            )
        return sparse_attention(
            queries,
            fresh.keys.contiguous(),
            fresh.values.contiguous(),
            layout,
            model.scale,
            model.windows[layer],
        )

    model.run(tokens.to(model.device), layout.positions, attend)
    return torch.stack(received).mean(0).cpu()[context.positions]


def layer_shares(runtime: Runtime, runner: TrialRunner, examples: Sequence[Example]) -> list[float]:
    """For each layer, the share of the answer's attention that lies on what a probe there would pick."""
    shares = []

    def profile(answer: Sequence[int], scored: Scored) -> None:
        wanted, seen = (
            _answer_attention(scored, answer),
            scored.context.attention(range(scored.context.layers)),
        )
        picked = seen.topk(max(1, round(_PROFILED_RATIO * len(wanted)))).indices
        shares.append((wanted[picked].sum(1) / wanted.sum()).tolist())

    for example in track(examples, "Profiling the layers", enabled=True):
        # The smallest ratio that still asks for scores, since the answer is not wanted.
        tokens = sum(len(runtime.prompts.chunk(passage, "").tokens) for passage in example.passages)
        query = runner.query(example, Variant("profile", QueryAttention(critical_layers="all"), 1 / tokens))
        runtime.generate(replace(query, max_tokens=1), Trace(partial(profile, query.scored))).close()
    return torch.tensor(shares).mean(0).tolist()


def critical_layer(
    runtime: Runtime, runner: TrialRunner, examples: Sequence[Example], shares: Sequence[float]
) -> int:
    """Of the layers with the largest shares, the one with the least KL. A deep one would slow the probe."""
    allowed = range(min(len(shares), len(shares) * 3 // 4 + 1))
    best = sorted(allowed, key=shares.__getitem__, reverse=True)[:_SHORTLIST]
    _, *lines = compare(
        runtime.profile, runner, examples, [(f"qcfuse:critical_layers={n}", _PROFILED_RATIO) for n in best]
    )
    return min(zip((line["kl"].value for line in lines), best, strict=True))[1]
