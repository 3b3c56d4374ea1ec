"""Running the question ahead of the context, to learn what it looks for."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.attention import Repositioner, attention
from qcfuse.fusion.hybrid import carrying
from qcfuse.fusion.interface import KV, Anchors, CachedPrompt, ForwardOptions, Model, Pending, join, to_device
from qcfuse_kernels import RowLayout

# Running the question ahead of the context, to learn what it looks for.

_SCORES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Probe:
    queries: Sequence[Tensor]
    """The question's rotated queries [rows, heads, head size], at each layer up to the deepest asked for."""
    keys: Mapping[int, Pending[Sequence[Tensor]]]
    """The cached keys of the layers asked for, which were read meanwhile."""
    rows: float
    """The cost, in rows run through the whole model."""


def can_share_a_probe(model: Model, question_end: int) -> bool:
    """Whether other rows may run beside a question: those of its prefix, or of other requests.

    A recurrent state is one question's own, and so is the number of anchors within a sliding window.
    """
    return not model.is_hybrid and all(not window or window >= question_end for window in model.windows)


class SharedProbe:
    """When the first of these prompts is probed, the others are too, in the same pass."""

    def __init__(self, prompts: Sequence[CachedPrompt], anchor_rule: str) -> None:
        self._waiting, self._anchor_rule = list(prompts), anchor_rule
        self._done: dict[CachedPrompt, Probe] = {}

    def __call__(self, prompt: CachedPrompt, layers: Sequence[int]) -> Probe:
        """It may be another prompt's that chose the layers, and then it may be too shallow."""
        if prompt not in self._done:
            prompts, self._waiting = self._waiting if prompt in self._waiting else [prompt], []
            self._done.update(zip(prompts, probe(prompts, layers, self._anchor_rule), strict=True))
        return self._done.pop(prompt)


def probe(prompts: Sequence[CachedPrompt], layers: Sequence[int], anchor_rule: str) -> list[Probe]:
    """Run each question over its prefix and its anchors, as far as the deepest of `layers`.

    What the pool lacks of a prefix runs too. For that, or for several prompts, see `can_share_a_probe`.
    """
    first, model = prompts[0], prompts[0].model
    depth = max(check_layers(model, layers))
    keys = [{layer: prompt.source.keys(layer) for layer in dict.fromkeys(layers)} for prompt in prompts]
    stand_ins, anchors = _stand_ins(prompts, anchor_rule, depth)
    for prompt in prompts:
        prompt.source.read_ahead()
    prefix_slots = torch.cat([prompt.prefix_slots for prompt in prompts])
    tokens, positions, layout = _rows(prompts, list(map(len, stand_ins)))
    # The keys carry their true positions, so the mask needs only their order. A window then has as many
    # keys as the last row really sees.
    end, seen = first.question_start + len(first.question), dict[int | None, int]()
    if not can_share_a_probe(model, end):
        visible = torch.cat([torch.arange(len(prefix_slots)), stand_ins[0], positions])
        seen = {window: int((visible >= end - window).sum()) for window in set(model.windows) if window}
    found: list[Tensor] = []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
        found.append(queries.clone())
        if layer == depth:
            return None
        first.trace.mark_layer(layer)
        kv = KV.join([first.pool(layer).take(prefix_slots), anchors(layer), fresh])
        return attention(model, layer, queries, kv, layout, seen.get(model.windows[layer]))

    # In a hybrid, the question's state stands for the prefix and every body.
    recur = (
        carrying({0: dict(first.state)}, 0, positions, first.source.cached_spans())
        if model.is_hybrid
        else None
    )
    model.run(to_device(model, tokens), to_device(model, positions), attend, ForwardOptions(recur=recur))
    probes, end = [], 0
    for prompt, own_keys in zip(prompts, keys, strict=True):
        end += (rows := prompt.prefix_length - len(prompt.prefix_slots) + len(prompt.question))
        question = slice(end - len(prompt.question), end)
        queries = found if len(tokens) == len(prompt.question) else [own[question] for own in found]
        probes.append(Probe(queries, own_keys, rows * depth / model.kv_spec.layers))
        prompt.trace.lap("probe")
    return probes


def _rows(prompts: Sequence[CachedPrompt], anchors: Sequence[int]) -> tuple[Tensor, Tensor, RowLayout]:
    """The tokens, their positions, and their layout over all prefixes, then all anchors, then all rows."""
    tokens, positions, ranks, slots = [], [], [], []
    prefix_at = 0
    anchor_at = sum(len(prompt.prefix_slots) for prompt in prompts)
    row_at = anchor_at + sum(anchors)
    for prompt, count in zip(prompts, anchors, strict=True):
        cached, length = len(prompt.prefix_slots), prompt.prefix_length
        lead, question = np.arange(cached, length), np.arange(len(prompt.question))
        tokens += [prompt.tokens[cached:length], prompt.question]
        positions += [lead, prompt.question_start + question]
        ranks.append(torch.from_numpy(np.concatenate([lead, length + count + question])))
        own = [prefix_at + np.arange(cached), row_at + lead - cached, anchor_at + np.arange(count)]
        table = np.concatenate([*own, row_at + len(lead) + question])
        slots.append(to_device(prompt.model, torch.from_numpy(table)))
        prefix_at, anchor_at, row_at = prefix_at + cached, anchor_at + count, row_at + len(ranks[-1])
    return torch.cat(tokens), torch.from_numpy(np.concatenate(positions)), RowLayout(ranks, slots)


def _stand_ins(
    prompts: Sequence[CachedPrompt], anchor_rule: str, depth: int
) -> tuple[list[Tensor], Callable[[int], KV]]:
    """Where each prompt has the tokens that stand in for its passages, and the KV of all at a layer."""
    model, sources = prompts[0].model, [prompt.source for prompt in prompts]
    if anchor_rule == "none":
        return [source.positions[:0] for source in sources], model.kv_spec.empty(0, model.device).layer
    if anchor_rule == "all":
        moved = Repositioner(model, torch.cat([source.shifts for source in sources]))
        reads = [list(map(source.layer, range(depth))) for source in sources]
        return [source.positions for source in sources], lambda layer: moved.kv(
            layer, KV.join([piece for own in reads for piece in own[layer].result()])
        )
    held = [(source, *source.anchors(depth)) for source in sources]
    moved = Repositioner(model, torch.cat([source.shifts[rows] for source, rows, _ in held]))
    layers = moved.stacked(KV.join([piece for *_, pieces in held for piece in pieces])).layers()
    return [source.positions[rows] for source, rows, _ in held], layers.__getitem__


def queries_and_keys(
    prompt: CachedPrompt, probed: Probe, layers: Sequence[int]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each layer's number, the question's queries there, and the cached keys at their positions."""
    reads = [probed.keys.get(layer) or prompt.source.keys(layer) for layer in layers]
    repositioner = Repositioner(prompt.model, prompt.source.shifts)
    for layer, keys in zip(layers, reads, strict=True):
        if packing := prompt.model.attention_options[layer].packing:
            kept = repositioner.kv(layer, KV.join(prompt.source.layer(layer).result()))
            yield layer, probed.queries[layer], packing.expand(kept).keys
        else:
            yield layer, probed.queries[layer], repositioner.keys(layer, join(keys.result()))


def out_of_sight(prompt: CachedPrompt, layer: int) -> int:
    """How many of the first cached tokens a sliding window hides from the whole question."""
    window = prompt.model.windows[layer]
    return int((prompt.source.positions <= prompt.question_start - window).sum()) if window else 0


def check_layers(model: Model, layers: Sequence[int]) -> Sequence[int]:
    if not layers or not all(0 <= layer < model.kv_spec.layers for layer in layers):
        raise RequestError(f"The layers are {list(layers)}. Choose from 0 to {model.kv_spec.layers - 1}.")
    return layers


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


# Choosing the tokens that stand in for a chunk during the probe.

Rule = Callable[[Model, KV, Sequence[Tensor]], Tensor]
"""Scores a chunk's tokens, from its stacked KV and, if the rule needs them, each layer's queries."""


def anchor_count(tokens: int, share: float) -> int:
    return math.ceil(round(tokens * share, 6))


def key_norms(model: Model, keys: Tensor) -> Tensor:
    """[..., tokens], averaged over every rank's heads."""
    return model.mean_over_ranks(torch.linalg.vector_norm(keys, dim=-1, dtype=torch.float32).mean(-1))


def high_norm(model: Model, kv: KV, queries: Sequence[Tensor] = ()) -> Tensor:
    """Key norm, averaged over heads, and over layers after scaling each by its mean."""
    norms = key_norms(model, kv.keys)
    return (norms / norms.mean(dim=1, keepdim=True)).mean(0)


def low_norm(model: Model, kv: KV, queries: Sequence[Tensor] = ()) -> Tensor:
    return -high_norm(model, kv)


def most_attended(model: Model, kv: KV, queries: Sequence[Tensor]) -> Tensor:
    """The attention that a token gets within its chunk, averaged over the rows that can see it."""
    expanded = (
        attention_options.expand(kv.layer(layer)).keys
        for layer, attention_options in enumerate(model.attention_options)
    )
    layers = zip(queries, expanded, model.windows, strict=True)
    received = torch.stack(
        [
            attention_received(own, keys, model.scale, causal=True, window=window)
            for own, keys, window in layers
        ]
    ).mean(0)
    return model.mean_over_ranks(received) / torch.arange(len(received), 0, -1, device=received.device)


def choose_anchors(scores: Tensor, kv: KV, share: float) -> Anchors:
    """The `share` of a chunk's tokens that score highest, from its stacked KV."""
    rows = scores.topk(anchor_count(len(scores), share)).indices.sort().values.cpu()
    return Anchors(rows, kv.rows(rows))


STORED_RULES: dict[str, Rule] = {"high-norm": high_norm, "low-norm": low_norm, "attention": most_attended}
NEED_QUERIES = ("attention",)
# The probe sees no token, or every one. Neither needs anchors of its own in the store.
ANCHOR_RULES = (*STORED_RULES, "none", "all")
