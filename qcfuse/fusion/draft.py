"""Decoding a few tokens over the cached KV as it is, to see what an answer would attend to."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.attention import attention
from qcfuse.fusion.probe import attention_received
from qcfuse.fusion.rotary import Repositioner
from qcfuse.fusion.seam import KV, CachedPrompt, sent
from qcfuse_kernels import RowLayout


@dataclass(frozen=True)
class Draft:
    token_ids: list[int]
    attention: Tensor
    """[drafted tokens, cached tokens]: that of the row which chose each, averaged over heads and layers."""
    rows: float
    """The cost, in rows run through the whole model."""


def draft(prompt: CachedPrompt, count: int, layers: Sequence[int]) -> Draft:
    """Greedily, behind the prefix, the cached tokens and the question. It does not stop at an end token."""
    model, source = prompt.model, prompt.source
    if model.blank:
        raise RequestError("A draft needs the KV of every layer, so a hybrid cannot make one.")
    held = [prompt.prefix(layer) for layer in range(model.geometry.layers)]
    cached = slice(prompt.prefix_length, prompt.prefix_length + len(source.positions))
    seen: list[Tensor] = []

    def run(tokens: Tensor, start: int) -> Tensor | None:
        """The keys carry their true positions, so the mask needs only their order."""
        order = torch.arange(len(held[0].keys) + len(tokens))
        layout = RowLayout([order[-len(tokens) :]], [sent(model, order)])

        def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
            held[layer] = kv = KV.join([held[layer], fresh])
            if layer in layers and start >= prompt.question_start:
                keys = model.traits[layer].expand(kv.rows(cached)).keys
                seen.append(attention_received(queries[-1:], keys, model.scale))
            return attention(model, layer, queries, kv, layout)

        return model.run(sent(model, tokens), sent(model, torch.arange(start, start + len(tokens))), attend)

    if len(lead := prompt.tokens[len(prompt.prefix_slots) : prompt.prefix_length]):
        run(lead, len(prompt.prefix_slots))
    moved = Repositioner(model, source.shifts)
    for layer, reading in enumerate([source.layer(layer) for layer in range(len(held))]):
        held[layer] = KV.join([held[layer], moved.kv(layer, KV.join(reading.result()))])
    drafted, tokens, start = list[int](), prompt.question, prompt.question_start
    for _ in range(count):
        hidden = run(tokens, start)
        assert hidden is not None
        drafted.append(int(model.logits(hidden[-1:]).argmax()))
        tokens, start = torch.tensor(drafted[-1:]), start + len(tokens)
    received = model.mean_over_ranks(torch.stack(seen).unflatten(0, (count, -1)).mean(1)).cpu()
    prompt.trace.lap("draft")
    return Draft(drafted, received, len(lead) + len(prompt.question) + count - 1)
