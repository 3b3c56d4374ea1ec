"""Step 2: run the question ahead of the context, to learn which cached tokens it attends to.

In place of the passages, the question sees only their *anchors*: a few tokens of each chunk. It stops at the
deepest layer that the method asks for, and its queries are then scored against all the cached keys.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qcfuse.errors import RequestError
from qcfuse.fusion.attention import Repositioner, attention
from qcfuse.fusion.hybrid import recur_from_states
from qcfuse.fusion.interface import KV, Anchors, CachedPrompt, ForwardOptions, Model, Pending, join, to_device
from qcfuse_kernels import RowLayout

_SCORES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Probe:
    """The result of probing one prompt."""

    queries: Sequence[Tensor]
    """The question's rotated queries [rows, heads, head size], at each layer up to the deepest asked for."""
    keys: Mapping[int, Pending[Sequence[Tensor]]]
    """Reads of the cached keys at the requested layers. They run in the background during the probe."""
    cost_in_rows: float
    """The cost, in rows run through the whole model."""


def can_batch_probe(model: Model, question_end: int) -> bool:
    """Whether a question's probe can be batched with other rows: its prefix's, or other requests'.

    It cannot if the model has a recurrent state, or a sliding window that is shorter than the prompt, since
    the state and the number of anchors within the window are particular to one question.
    """
    return not model.is_hybrid and all(not window or window >= question_end for window in model.windows)


class BatchedProbe:
    """Batches the probes of several prompts: the first one that is asked for runs them all in one pass."""

    def __init__(self, prompts: Sequence[CachedPrompt], anchor_rule: str) -> None:
        self._waiting, self._anchor_rule = list(prompts), anchor_rule
        self._done: dict[CachedPrompt, Probe] = {}

    def __call__(self, prompt: CachedPrompt, layers: Sequence[int]) -> Probe:
        """The prompt's probe. If it ran in another prompt's batch, it may not be as deep as `layers`."""
        if prompt not in self._done:
            prompts = self._waiting if prompt in self._waiting else [prompt]
            self._waiting = []
            self._done.update(zip(prompts, probe(prompts, layers, self._anchor_rule), strict=True))
        return self._done.pop(prompt)


def probe(prompts: Sequence[CachedPrompt], layers: Sequence[int], anchor_rule: str) -> list[Probe]:
    """Run each question over its prefix and its anchors, as far as the deepest of `layers`.

    Any part of a prefix that is not in the pool runs too. That, like a batch, requires `can_batch_probe`.
    """
    first, model = prompts[0], prompts[0].model
    depth = max(check_layers(model, layers))
    keys = [{layer: prompt.source.keys(layer) for layer in dict.fromkeys(layers)} for prompt in prompts]
    anchor_positions, anchor_kv = _load_anchors(prompts, anchor_rule, depth)
    for prompt in prompts:
        prompt.source.read_ahead()
    prefix_slots = torch.cat([prompt.prefix_slots for prompt in prompts])
    tokens, positions, layout = _probe_rows(prompts, list(map(len, anchor_positions)))
    # Keys are already rotated to their true positions, so the mask needs only their order. Anchors leave
    # gaps, so each sliding window is cut to the number of keys that the last row really sees.
    end, windows = first.question_start + len(first.question), dict[int | None, int]()
    if not can_batch_probe(model, end):
        visible = torch.cat([torch.arange(len(prefix_slots)), anchor_positions[0], positions])
        windows = {window: int((visible >= end - window).sum()) for window in set(model.windows) if window}
    captured: list[Tensor] = []

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
        captured.append(queries.clone())
        if layer == depth:
            return None
        first.trace.mark_layer(layer)
        kv = KV.join([first.pool(layer).take(prefix_slots), anchor_kv(layer), fresh])
        return attention(model, layer, queries, kv, layout, windows.get(model.windows[layer]))

    # On a hybrid model, the question starts from the prefix's state, advanced by each chunk's summary.
    recur = (
        recur_from_states({0: dict(first.state)}, 0, positions, first.source.cached_spans())
        if model.is_hybrid
        else None
    )
    model.run(to_device(model, tokens), to_device(model, positions), attend, ForwardOptions(recur=recur))
    probes, end = [], 0
    for prompt, prompt_keys in zip(prompts, keys, strict=True):
        end += (rows := prompt.prefix_length - len(prompt.prefix_slots) + len(prompt.question))
        question = slice(end - len(prompt.question), end)
        queries = captured if len(tokens) == len(prompt.question) else [whole[question] for whole in captured]
        probes.append(Probe(queries, prompt_keys, rows * depth / model.kv_spec.layers))
        prompt.trace.end_phase("probe")
    return probes


def _probe_rows(
    prompts: Sequence[CachedPrompt], anchor_counts: Sequence[int]
) -> tuple[Tensor, Tensor, RowLayout]:
    """The probe's tokens, their positions, and the layout that tells attention which keys each one sees.

    For prompts A and B, the joined KV is [A's prefix, B's prefix, A's anchors, B's anchors, A's rows, B's
    rows]. Each prompt gets a table of its slots in that KV, in reading order: prefix, anchors, question.
    `mask_positions` are its rows' indices in that table, which is all that a causal mask needs.
    """
    tokens, positions, mask_positions, slots = [], [], [], []
    prefix_slot = 0
    anchor_slot = sum(len(prompt.prefix_slots) for prompt in prompts)
    row_slot = anchor_slot + sum(anchor_counts)
    for prompt, count in zip(prompts, anchor_counts, strict=True):
        cached, length = len(prompt.prefix_slots), prompt.prefix_length
        uncached, question = np.arange(cached, length), np.arange(len(prompt.question))
        tokens += [prompt.tokens[cached:length], prompt.question]
        positions += [uncached, prompt.question_start + question]
        mask_positions.append(torch.from_numpy(np.concatenate([uncached, length + count + question])))
        prefix = [prefix_slot + np.arange(cached), row_slot + uncached - cached]
        table = np.concatenate([*prefix, anchor_slot + np.arange(count), row_slot + len(uncached) + question])
        slots.append(to_device(prompt.model, torch.from_numpy(table)))
        prefix_slot += cached
        anchor_slot += count
        row_slot += len(mask_positions[-1])
    return torch.cat(tokens), torch.from_numpy(np.concatenate(positions)), RowLayout(mask_positions, slots)


def _load_anchors(
    prompts: Sequence[CachedPrompt], anchor_rule: str, depth: int
) -> tuple[list[Tensor], Callable[[int], KV]]:
    """Each prompt's anchor positions, and a function that gives all the anchors' KV at a layer."""
    model, sources = prompts[0].model, [prompt.source for prompt in prompts]
    if anchor_rule == "none":
        return [source.positions[:0] for source in sources], model.kv_spec.empty(0, model.device).layer
    if anchor_rule == "all":
        repositioner = Repositioner(model, torch.cat([source.shifts for source in sources]))
        reads = [list(map(source.layer, range(depth))) for source in sources]
        return [source.positions for source in sources], lambda layer: repositioner.kv(
            layer, KV.join([piece for by_layer in reads for piece in by_layer[layer].result()])
        )
    anchors = [(source, *source.anchors(depth)) for source in sources]
    repositioner = Repositioner(model, torch.cat([source.shifts[rows] for source, rows, _ in anchors]))
    layers = repositioner.stacked(KV.join([piece for *_, pieces in anchors for piece in pieces])).layers()
    return [source.positions[rows] for source, rows, _ in anchors], layers.__getitem__


def queries_and_keys(
    prompt: CachedPrompt, probed: Probe, layers: Sequence[int]
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each layer, the question's queries there, and the cached keys rotated to their positions."""
    reads = [probed.keys.get(layer) or prompt.source.keys(layer) for layer in layers]
    repositioner = Repositioner(prompt.model, prompt.source.shifts)
    for layer, keys in zip(layers, reads, strict=True):
        if kv_layout := prompt.model.attention_options[layer].kv_layout:
            stored = repositioner.kv(layer, KV.join(prompt.source.layer(layer).result()))
            yield layer, probed.queries[layer], kv_layout.expand(stored).keys
        else:
            yield layer, probed.queries[layer], repositioner.keys(layer, join(keys.result()))


def tokens_outside_window(prompt: CachedPrompt, layer: int) -> int:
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

    With `causal`, the queries belong to the last keys, and each sees only the keys up to itself in `window`.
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
            row_keys = order[-rows:].repeat_interleave(heads // kv_heads)[start : start + step]
            distance = row_keys[:, None] - order
            scores.masked_fill_((distance < 0) | (distance >= (window or tokens)), -torch.inf)
        total += scores.softmax(-1).sum((0, 1))
    return total / (rows * heads)


def attention_peaks(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """[2, heads, keys]: each head's attention, as the root mean square over the rows, and in the last row."""
    (rows, heads, _), (tokens, kv_heads, _) = queries.shape, keys.shape
    grouped = queries.float().unflatten(1, (kv_heads, -1)).transpose(0, 1) * scale
    columns = keys.float().permute(1, 2, 0)
    squares = torch.zeros(kv_heads, heads // kv_heads, tokens, device=keys.device)
    for part in grouped.split(max(1, _SCORES_AT_ONCE // (heads * tokens + 1)), dim=1):
        scores = part.flatten(1, 2) @ columns
        weights = torch.softmax(scores, -1, out=scores).square_().unflatten(1, part.shape[1:3])
        squares += weights.sum(1)
    return torch.stack([squares / rows, weights[:, -1]]).sqrt_().flatten(1, 2)


# Choosing anchors, which is done when a chunk is encoded.

AnchorRule = Callable[[Model, KV, Sequence[Tensor]], Tensor]
"""Scores a chunk's tokens, from its stacked KV and, if the rule needs them, each layer's queries."""


def anchor_count(tokens: int, share: float) -> int:
    return math.ceil(round(tokens * share, 6))


def key_norms(model: Model, keys: Tensor) -> Tensor:
    """[..., tokens]: the length of each key, averaged over the heads of all ranks."""
    return model.mean_over_ranks(torch.linalg.vector_norm(keys, dim=-1, dtype=torch.float32).mean(-1))


def high_norm(model: Model, kv: KV, queries: Sequence[Tensor] = ()) -> Tensor:
    """Score tokens by key norm, averaged over heads, and over layers after scaling each by its mean."""
    norms = key_norms(model, kv.keys)
    return (norms / norms.mean(dim=1, keepdim=True)).mean(0)


def low_norm(model: Model, kv: KV, queries: Sequence[Tensor] = ()) -> Tensor:
    return -high_norm(model, kv)


def most_attended(model: Model, kv: KV, queries: Sequence[Tensor]) -> Tensor:
    """Score tokens by the attention they get within their chunk, averaged over the rows that see them."""
    expanded = (options.expand(kv.layer(layer)).keys for layer, options in enumerate(model.attention_options))
    layers = zip(queries, expanded, model.windows, strict=True)
    received = torch.stack(
        [
            attention_received(layer_queries, keys, model.scale, causal=True, window=window)
            for layer_queries, keys, window in layers
        ]
    ).mean(0)
    return model.mean_over_ranks(received) / torch.arange(len(received), 0, -1, device=received.device)


def choose_anchors(scores: Tensor, kv: KV, share: float) -> Anchors:
    """Take the highest-scoring `share` of a chunk's tokens from its stacked KV."""
    rows = scores.topk(anchor_count(len(scores), share)).indices.sort().values.cpu()
    return Anchors(rows, kv.rows(rows))


STORED_ANCHOR_RULES: dict[str, AnchorRule] = {
    "high-norm": high_norm,
    "low-norm": low_norm,
    "attention": most_attended,
}
RULES_NEEDING_QUERIES = ("attention",)
# With "none" the probe sees no passage token, and with "all" every one. Neither reads stored anchors.
ANCHOR_RULES = (*STORED_ANCHOR_RULES, "none", "all")
