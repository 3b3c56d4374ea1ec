"""Running the question ahead of the context, to learn what it looks for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.attention import attention
from qcfuse.fusion.recurrence import carrying
from qcfuse.fusion.rotary import Repositioner
from qcfuse.fusion.seam import KV, CachedPrompt, Model, Pending, Recur, Tailoring, join, sent
from qcfuse_kernels import RowLayout

_SCORES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Probe:
    queries: Sequence[Tensor]
    """The question's rotated queries [rows, heads, head size], at each layer up to the deepest asked for."""
    keys: Mapping[int, Pending[Sequence[Tensor]]]
    """The cached keys of the layers asked for, which were read meanwhile."""
    rows: float
    """The cost, in rows run through the whole model."""


def probe(prompt: CachedPrompt, layers: Sequence[int], anchor_rule: str) -> Probe:
    """Run the question over the prefix and the anchors, as far as the deepest of `layers`."""
    model, depth = prompt.model, max(check_layers(prompt.model, layers))
    keys = {layer: prompt.source.keys(layer) for layer in dict.fromkeys(layers)}
    positions, anchors = _stand_ins(prompt, anchor_rule, depth)
    prompt.source.read_ahead()

    def before(layer: int) -> list[KV]:
        prompt.trace.mark_layer(layer)
        return [prompt.prefix(layer), anchors(layer)]

    earlier = torch.cat([torch.arange(len(prompt.prefix_slots)), positions])
    start, recur = prompt.question_start, None
    if model.blank:  # The question's state stands for the prefix and every body.
        recur = carrying(
            {0: dict(prompt.state)}, 0, start + torch.arange(len(prompt.question)), prompt.source.bodies()
        )
    queries = run_question(model, prompt.question, start, earlier, before, depth, recur)
    prompt.trace.lap("probe")
    return Probe(queries, keys, len(prompt.question) * depth / model.geometry.layers)


def queries_and_keys(
    prompt: CachedPrompt, probed: Probe, layers: Sequence[int]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each layer's number, the question's queries there, and the cached keys at their positions."""
    reads = [probed.keys.get(layer) or prompt.source.keys(layer) for layer in layers]
    repositioner = Repositioner(prompt.model, prompt.source.shifts)
    for layer, keys in zip(layers, reads, strict=True):
        if packing := prompt.model.traits[layer].packing:
            kept = repositioner.kv(layer, KV.join(prompt.source.layer(layer).result()))
            yield layer, probed.queries[layer], packing.expand(kept).keys
        else:
            yield layer, probed.queries[layer], repositioner.keys(layer, join(keys.result()))


def out_of_sight(prompt: CachedPrompt, layer: int) -> int:
    """How many of the first cached tokens a sliding window hides from the whole question."""
    window = prompt.model.windows[layer]
    return int((prompt.source.positions <= prompt.question_start - window).sum()) if window else 0


def check_layers(model: Model, layers: Sequence[int]) -> Sequence[int]:
    if not layers or not all(0 <= layer < model.geometry.layers for layer in layers):
        raise RequestError(f"The layers are {list(layers)}. Choose from 0 to {model.geometry.layers - 1}.")
    return layers


def _stand_ins(prompt: CachedPrompt, anchor_rule: str, depth: int) -> tuple[Tensor, Callable[[int], KV]]:
    """Where the tokens are that stand in for the passages, and their KV at each layer below `depth`."""
    model, source = prompt.model, prompt.source
    if anchor_rule == "none":
        return source.positions[:0], model.geometry.empty(0, model.device).layer
    if anchor_rule == "all":
        repositioner, reads = Repositioner(model, source.shifts), list(map(source.layer, range(depth)))
        return source.positions, lambda layer: repositioner.kv(layer, KV.join(reads[layer].result()))
    rows, pieces = source.anchors(depth)
    return source.positions[rows], Repositioner(model, source.shifts[rows]).stacked(KV.join(pieces)).layer


def run_question(
    model: Model,
    question: Tensor,
    start: int,
    earlier: Tensor,
    before: Callable[[int], Sequence[KV]],
    depth: int,
    recur: Recur | None = None,
) -> list[Tensor]:
    """The rotated queries of `question` [rows], which stands at position `start`, up to layer `depth`.

    `before` gives what it may attend to at a layer, rotated to its true positions, which are `earlier`.
    """
    found: list[Tensor] = []
    positions = torch.cat([earlier, torch.arange(start, end := start + len(question))])
    # The keys carry their true positions, so the mask needs only their order. A window then has as many
    # keys as the last row really sees.
    order = torch.arange(len(positions))
    layout = RowLayout([order[-len(question) :]], [sent(model, order)])
    seen = {window: window and int((positions >= end - window).sum()) for window in set(model.windows)}

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
        found.append(queries)
        if layer == depth:
            return None
        kv = KV.join([*before(layer), fresh])
        return attention(model, layer, queries, kv, layout, seen[model.windows[layer]])

    model.run(sent(model, question), sent(model, positions[-len(question) :]), attend, Tailoring(recur=recur))
    return found


def attention_received(
    queries: Tensor, keys: Tensor, scale: float, *, causal: bool = False, window: int | None = None
) -> Tensor:
    """[keys]: softmax attention over `keys`, averaged over the heads and rows of `queries`.

    With `causal`, the rows are those of the last keys, and none sees a key after its own or before its
    `window`.
    """
    (rows, heads, _), (tokens, kv_heads, _) = queries.shape, keys.shape
    grouped = queries.float().unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2) * scale
    columns = keys.float().permute(1, 2, 0)
    order = torch.arange(tokens, device=keys.device)
    total = torch.zeros(tokens, device=keys.device)
    step = max(1, _SCORES_AT_ONCE // (kv_heads * tokens))
    for start in range(0, grouped.shape[1], step):
        scores = grouped[:, start : start + step] @ columns
        if causal:
            own = order[-rows:].repeat_interleave(heads // kv_heads)[start : start + step]
            back = own[:, None] - order
            scores.masked_fill_((back < 0) | (back >= (window or tokens)), -torch.inf)
        total += scores.softmax(-1).sum((0, 1))
    return total / (rows * heads)


def attention_peaks(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """[2, heads, keys]: softmax attention, as the root mean square of all rows, and in the last."""
    (rows, heads, _), (tokens, kv_heads, _) = queries.shape, keys.shape
    grouped = queries.float().unflatten(1, (kv_heads, -1)).transpose(0, 1) * scale
    columns = keys.float().permute(1, 2, 0)
    squares = torch.zeros(kv_heads, heads // kv_heads, tokens, device=keys.device)
    for part in grouped.split(max(1, _SCORES_AT_ONCE // (heads * tokens + 1)), dim=1):
        scores = part.flatten(1, 2) @ columns
        weights = torch.softmax(scores, -1, out=scores).square_().unflatten(1, part.shape[1:3])
        squares += weights.sum(1)
    return torch.stack([squares / rows, weights[:, -1]]).sqrt_().flatten(1, 2)
