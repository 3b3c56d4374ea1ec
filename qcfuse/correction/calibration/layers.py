"""Finding a model's critical layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qcfuse.engines.base import Engine
from qcfuse.fusion.attention import attention
from qcfuse.fusion.probe import attention_received
from qcfuse.fusion.seam import KV
from qcfuse.fusion.select import Scored
from qcfuse.progress import track
from qcfuse.request import Request
from qcfuse_kernels import RowLayout

PROFILED_RATIO = 0.2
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
                    model.traits[layer].expand(fresh).keys,
                    model.scale,
                    causal=True,
                    window=model.windows[layer],
                )
            )
        return attention(model, layer, queries, KV(*(half.contiguous() for half in fresh)), layout)

    model.run(tokens.to(model.device), layout.positions, attend)
    return torch.stack(received).mean(0).cpu()[context.positions]


@torch.inference_mode()
def layer_shares(engine: Engine, requests: Sequence[Request]) -> list[float]:
    """For each layer, the share of the answer's attention that lies on what a probe there would pick."""
    shares = []
    for request in track(requests, "Profiling the layers", enabled=True):
        scored = engine.inspect(request)
        wanted = _answer_attention(scored, request.scored)
        seen = scored.context.attention(range(scored.context.layers))
        picked = seen.topk(max(1, round(PROFILED_RATIO * len(wanted)))).indices
        shares.append(wanted[picked].sum(1) / wanted.sum())
    return torch.stack(shares).mean(0).tolist()


def shortlist(shares: Sequence[float]) -> list[int]:
    """The layers with the largest shares. A deep one would slow the probe."""
    allowed = range(min(len(shares), len(shares) * 3 // 4 + 1))
    return sorted(allowed, key=shares.__getitem__, reverse=True)[:_SHORTLIST]
