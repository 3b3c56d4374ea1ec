"""The layer pipeline: load cached KV, overwrite the planned rows, attend, and read ahead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.fusion.attention import Repositioner, attention, quant_scales_of
from qcfuse.fusion.correction import PromptCorrection
from qcfuse.fusion.hybrid import States, carrying
from qcfuse.fusion.interface import (
    KV,
    ForwardOptions,
    KVPool,
    KVSource,
    LoRAAdapter,
    MixerFn,
    Model,
    RecurrentFn,
    to_device,
)
from qcfuse_kernels import RowLayout, place

Watch = Callable[[int, Tensor], object]
"""Is shown each layer's number and its rotated queries [rows, heads, head size]."""


@dataclass(frozen=True)
class PrefillWindow:
    """One request's share of a forward pass."""

    tokens: Tensor
    """[positions], on the CPU: the prompt."""
    slots: Tensor
    """[positions], on the model's device: each position's slot in the pool, up to the window's end."""
    positions: range
    """The positions to fill now. Those before it are in the pool, and stay as they are."""
    plan: Tensor | None = None
    """[rows], ascending, on the CPU: the positions to compute. None means all of them."""
    source: KVSource | None = None
    """Has every position that the plan leaves out."""
    wanted_from: int = 0
    """Of the rows before this position, but for the last of all, the KV is enough."""
    exact: KV | None = None
    """Stacked, with a row for each position: KV to use at the first layers in place of the source's."""
    correction: PromptCorrection | None = None
    depths: Tensor | None = None
    """[positions], on the CPU: at how many layers a row's fresh KV replaces the source's. None means all."""
    adapter: LoRAAdapter | None = None
    adapted: range = range(0)
    """The positions for which the adapter is on."""
    states: States | None = None
    """Of a hybrid. It has the window's first position, and gets the one after its last."""
    recur: RecurrentFn | None = None
    """Takes the place of `states`."""
    layer_by_layer: bool = False
    """Whether the pool holds only one layer at a time."""

    @cached_property
    def rows(self) -> Tensor:
        """The positions to compute now."""
        if self.plan is None:
            return torch.arange(self.positions.start, self.positions.stop)
        start, end = self.plan.numpy().searchsorted([self.positions.start, self.positions.stop])
        return self.plan[start:end]


class _Loader:
    """Copies a window's cached KV into the pool, while the source reads the layers after."""

    def __init__(self, model: Model, pool: KVPool, window: PrefillWindow, source: KVSource) -> None:
        if window.exact is None:
            source.read_ahead()
        self._source, self._model, self._pool = source, model, pool
        positions = to_device(model, source.positions)
        self._exact = window.exact.rows(positions) if window.exact else None
        self._placements = Repositioner(model, source.shifts).to(window.slots[positions])
        self._shift = window.correction.shift(model, source.positions) if window.correction else None
        self._most = 1 if window.layer_by_layer else model.kv_spec.layers
        self._placed = 0
        self._stage: tuple[range, Sequence[KV]] = range(0), ()

    def load(self, layer: int) -> None:
        """This layer, and with it as many of the next as have arrived."""
        if layer < self._placed:
            return
        if self._exact and layer < len(self._exact.keys):
            self._pool(layer).write(self._placements[layer].slots, self._exact.layer(layer))
            return
        arrived, pieces = self._stage if layer in self._stage[0] else self._source.stage(layer)
        self._placed = end = min(arrived.stop, layer + self._most)
        self._stage = (arrived, pieces) if end < arrived.stop else (range(0), ())
        if range(layer, end) != arrived:
            pieces = [piece.layer(slice(layer - arrived.start, end - arrived.start)) for piece in pieces]
        layers, pools = slice(layer, end), list(map(self._pool, range(layer, end)))
        shift = self._shift and self._shift.layers(layers)
        place(pieces, pools, self._placements[layers], shift, quant_scales_of(self._model, layers))


class _Subset(NamedTuple):
    """Some of a pass's rows."""

    rows: Tensor
    layout: RowLayout


def _narrowing(
    model: Model, windows: Sequence[PrefillWindow], rows: Sequence[Tensor]
) -> tuple[dict[int, _Subset], dict[int, Tensor]]:
    """By layer, unless it is all of them: the rows whose output is needed, and those whose KV is kept."""
    last, pairs = model.kv_spec.layers - 1, list(zip(windows, rows, strict=True))
    needs, kept = {last: [own >= own[-1:].clamp(max=window.wanted_from) for window, own in pairs]}, {}
    if any(window.depths is not None for window in windows):
        depths = [torch.full_like(own, last + 1) if w.depths is None else w.depths[own] for w, own in pairs]
        joined = torch.cat(depths)
        for layer in range(last + 1):
            kept[layer] = to_device(model, (joined > layer).nonzero().flatten())
            deeper = [
                (depth > layer + 1) | (own == own[-1:]) for depth, own in zip(depths, rows, strict=True)
            ]
            needs.setdefault(layer, deeper)
    needed = {
        layer: _Subset(
            to_device(model, flat.nonzero().flatten()),
            RowLayout([own[need] for own, need in zip(rows, masks, strict=True)], [w.slots for w in windows]),
        )
        for layer, masks in needs.items()
        if not (flat := torch.cat(masks)).all()
    }
    return needed, kept


def _adapters(
    model: Model, windows: Sequence[PrefillWindow], rows: Sequence[Tensor]
) -> list[tuple[LoRAAdapter, Tensor]]:
    """As in `ForwardOptions`."""
    gates = []
    for adapter in {id(w.adapter.weights): w.adapter for w in windows if w.adapter}.values():
        runs = [
            w.adapted if w.adapter and w.adapter.weights is adapter.weights else range(0) for w in windows
        ]
        on = torch.cat([(own >= run.start) & (own < run.stop) for own, run in zip(rows, runs, strict=True)])
        gates.append((adapter, to_device(model, on[:, None].to(model.kv_spec.dtype))))
    return gates


def _recurrence(windows: Sequence[PrefillWindow], rows: Sequence[Tensor]) -> RecurrentFn:
    def of(window: PrefillWindow, own: Tensor) -> RecurrentFn:
        assert window.states is not None
        window.states.setdefault(window.positions.stop, {})
        return carrying(
            window.states, window.positions.start, own, window.source.cached_spans() if window.source else ()
        )

    each = [window.recur or of(window, own) for window, own in zip(windows, rows, strict=True)]

    def recur(layer: int, hidden: Tensor, mix: MixerFn) -> Tensor:
        parts = zip(each, hidden.split(list(map(len, rows))), strict=True)
        return torch.cat([own(layer, part, mix) for own, part in parts])

    return recur


@torch.inference_mode()
def recompute(
    model: Model,
    pool: KVPool,
    windows: Sequence[PrefillWindow],
    *,
    kv_only: bool = False,
    watch: Watch | None = None,
) -> Tensor | None:
    """Fill each window in the pool, in one pass over the layers.

    Returns the final hidden states of all rows, the requests end to end, or None if there are no
    rows. Only those that a window wants mean anything. With `kv_only` it stops, and returns None, as soon
    as the last layer's KV is written.
    """
    sources = [(window, window.source.touching(window.positions)) for window in windows if window.source]
    loaders = [_Loader(model, pool, window, source) for window, source in sources if len(source.positions)]
    rows = [window.rows for window in windows]
    layout = RowLayout(rows, [window.slots for window in windows])
    tokens = torch.cat([window.tokens[own] for window, own in zip(windows, rows, strict=True)])
    slots = torch.cat(
        [window.slots[to_device(model, own)] for window, own in zip(windows, rows, strict=True)]
    )
    # A recurrent layer needs every row's output, also after the last attention.
    needed, kept = ({}, {}) if model.is_hybrid else _narrowing(model, windows, rows)

    def load(layer: int) -> KV:
        for loader in loaders:
            loader.load(layer)
        return pool(layer)

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
        if watch:
            watch(layer, queries)
        stored = load(layer)
        if layer in kept:
            stored.write(slots[kept[layer]], fresh.rows(kept[layer]))
        else:
            stored.write(slots, fresh)
        if kv_only and not model.is_hybrid and layer == model.kv_spec.layers - 1:
            return None
        if some := needed.get(layer):
            attended = attention(model, layer, queries[some.rows], stored, some.layout)
            return queries.new_zeros(queries.shape).index_copy_(0, some.rows, attended)
        return attention(model, layer, queries, stored, layout)

    if len(tokens):
        forward_options = ForwardOptions(
            {layer: some.rows for layer, some in needed.items()},
            _adapters(model, windows, rows),
            _recurrence(windows, rows) if model.is_hybrid else None,
        )
        return model.run(to_device(model, tokens), layout.positions, attend, forward_options)
    for layer in range(model.kv_spec.layers):
        load(layer)
    return None
