"""Two other passes that a method can run besides the probe: drafting an answer, and measuring KV's error."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.attention import Repositioner, attention, fetch_kv
from qcfuse.fusion.hybrid import recur_from_states
from qcfuse.fusion.interface import KV, CachedPrompt, ForwardOptions, to_device
from qcfuse.fusion.probe import attention_received, check_layers
from qcfuse_kernels import RowLayout


@dataclass(frozen=True)
class Draft:
    """A few tokens decoded over the cached KV as it is, which show what an answer would attend to."""

    token_ids: list[int]
    attention: Tensor
    """[drafted tokens, cached tokens]: the attention that chose each, averaged over heads and layers."""
    cost_in_rows: float
    """The cost, in rows run through the whole model."""


def draft(prompt: CachedPrompt, count: int, layers: Sequence[int]) -> Draft:
    """Decode `count` tokens greedily after the prefix, the cached tokens and the question, ignoring EOS."""
    model, source = prompt.model, prompt.source
    if model.is_hybrid:
        raise RequestError("A draft needs the KV of every layer, so a hybrid cannot make one.")
    layer_kv = [prompt.prefix(layer) for layer in range(model.kv_spec.layers)]
    cached = slice(prompt.prefix_length, prompt.prefix_length + len(source.positions))
    captured: list[Tensor] = []

    def run(tokens: Tensor, start: int) -> Tensor | None:
        # Keys are already rotated to their true positions, so the mask needs only their order.
        order = torch.arange(len(layer_kv[0].keys) + len(tokens))
        layout = RowLayout([order[-len(tokens) :]], [to_device(model, order)])

        def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
            layer_kv[layer] = kv = KV.join([layer_kv[layer], fresh])
            if layer in layers and start >= prompt.question_start:
                keys = model.attention_options[layer].expand(kv.rows(cached)).keys
                captured.append(attention_received(queries[-1:], keys, model.scale))
            return attention(model, layer, queries, kv, layout)

        positions = torch.arange(start, start + len(tokens))
        return model.run(to_device(model, tokens), to_device(model, positions), attend)

    if len(uncached := prompt.tokens[len(prompt.prefix_slots) : prompt.prefix_length]):
        run(uncached, len(prompt.prefix_slots))
    repositioner = Repositioner(model, source.shifts)
    for layer, reading in enumerate([source.layer(layer) for layer in range(len(layer_kv))]):
        layer_kv[layer] = KV.join([layer_kv[layer], repositioner.kv(layer, KV.join(reading.result()))])
    drafted, tokens, start = list[int](), prompt.question, prompt.question_start
    for _ in range(count):
        hidden = run(tokens, start)
        assert hidden is not None
        drafted.append(int(model.logits(hidden[-1:]).argmax()))
        tokens, start = torch.tensor(drafted[-1:]), start + len(tokens)
    received = model.mean_over_ranks(torch.stack(captured).unflatten(0, (count, -1)).mean(1)).cpu()
    prompt.trace.end_phase("draft")
    return Draft(drafted, received, len(uncached) + len(prompt.question) + count - 1)


@dataclass(frozen=True)
class Drift:
    """How far the cached KV is from the exact KV at an early layer."""

    distances: Tensor
    """[tokens]: the squared distance between each token's exact and cached values."""
    exact: KV
    """The exact KV, stacked up to that layer, with a row for each position of the prompt."""
    cost_in_rows: float
    """The cost, in rows run through the whole model."""


def measure_drift(prompt: CachedPrompt, layer: int) -> Drift:
    """Run a full prefill as far as `layer`, and compare its values there with the cached ones."""
    model, start = prompt.model, len(prompt.prefix_slots)
    check_layers(model, [layer])
    reading, everything = prompt.source.layer(layer), torch.arange(len(prompt.tokens))
    layout = RowLayout([everything[start:]], [to_device(model, everything)])
    layer_kv: list[KV] = []

    def attend(current: int, queries: Tensor, fresh: KV) -> Tensor | None:
        prompt.trace.mark_layer(current)
        layer_kv.append(KV.join([prompt.prefix(current), fresh]))
        return attention(model, current, queries, layer_kv[-1], layout) if current < layer else None

    recur = (
        recur_from_states({start: dict(prompt.state)}, start, everything[start:]) if model.is_hybrid else None
    )
    model.run(to_device(model, prompt.tokens[start:]), layout.positions, attend, ForwardOptions(recur=recur))
    exact = KV(*map(torch.stack, zip(*layer_kv, strict=True)))
    values = exact.values[layer, to_device(model, prompt.source.positions)]
    difference = values.float() - fetch_kv(model, layer, KV.join(reading.result())).values
    distances = model.mean_over_ranks(difference.square().sum((1, 2))).cpu()
    prompt.trace.end_phase("drift")
    return Drift(distances, exact, len(layout.positions) * layer / model.kv_spec.layers)
