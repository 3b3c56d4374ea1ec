"""Step 4: compute the planned rows through every layer, over the cached KV of all the other tokens.

At each layer, the cached KV is placed in the pool, the fresh KV of the computed rows overwrites it, and those
rows attend. Later layers load meanwhile. With no cached KV, this is an ordinary prefill.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from qcfuse.fusion.attention import Repositioner, attention, quant_scales_of
from qcfuse.fusion.correction import PromptCorrection
from qcfuse.fusion.hybrid import StatesByPosition, recur_from_states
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

QueryCallback = Callable[[int, Tensor], object]
"""A callback that gets each layer's index and its rotated queries [rows, heads, head size]."""


@dataclass(frozen=True)
class PrefillWindow:
    """One request's part of a forward pass: its whole prompt, or one piece of it under chunked prefill."""

    tokens: Tensor
    """[positions], on the CPU: the prompt."""
    slots: Tensor
    """[positions], on the model's device: each position's slot in the pool, up to the window's end."""
    positions: range
    """The positions that this pass fills. Earlier ones are in the pool already, and do not change."""
    plan: Tensor | None = None
    """[rows], ascending, on the CPU: the positions to compute. None means all of them."""
    source: KVSource | None = None
    """Supplies the cached KV of every position that the plan leaves out."""
    outputs_from: int = 0
    """Final hidden states are needed from this position on, and for the last row. Other rows need only KV."""
    override_kv: KV | None = None
    """Stacked, with a row for each position: KV to use at the first layers in place of the source's."""
    correction: PromptCorrection | None = None
    depths: Tensor | None = None
    """[positions], on the CPU: at how many layers a row's fresh KV replaces the source's. None means all."""
    adapter: LoRAAdapter | None = None
    adapted: range = range(0)
    """The positions for which the adapter is on."""
    states: StatesByPosition | None = None
    """A hybrid's recurrent states. The pass reads the one at its start, and adds the one at its end."""
    recur: RecurrentFn | None = None
    """Runs the recurrent layers in place of the default, which uses `states`."""
    layer_by_layer: bool = False
    """Whether the pool holds only one layer at a time."""

    @cached_property
    def rows(self) -> Tensor:
        """The positions to compute now."""
        if self.plan is None:
            return torch.arange(self.positions.start, self.positions.stop)
        start, end = self.plan.numpy().searchsorted([self.positions.start, self.positions.stop])
        return self.plan[start:end]


@torch.inference_mode()
def recompute(
    model: Model,
    pool: KVPool,
    windows: Sequence[PrefillWindow],
    *,
    kv_only: bool = False,
    watch: QueryCallback | None = None,
) -> Tensor | None:
    """Fill each window's positions in the pool, in one pass over the layers.

    Returns the final hidden states of all rows, request after request, or None if there are no rows. Only the
    rows that a window wants (see `outputs_from`) are valid. With `kv_only`, the pass stops and returns None
    as soon as the last layer's KV is written.
    """
    sources = [(window, window.source.restricted_to(window.positions)) for window in windows if window.source]
    placers = [_KVPlacer(model, pool, window, source) for window, source in sources if len(source.positions)]
    layout = RowLayout([window.rows for window in windows], [window.slots for window in windows])
    tokens = torch.cat([window.tokens[window.rows] for window in windows])
    slots = torch.cat([window.slots[to_device(model, window.rows)] for window in windows])
    # A recurrent layer needs every row's output, even after the last attention layer, so no row is dropped.
    output_rows, kv_write_rows = ({}, {}) if model.is_hybrid else _rows_by_layer(model, windows)

    def load(layer: int) -> KV:
        for placer in placers:
            placer.place_layer(layer)
        return pool(layer)

    def attend(layer: int, queries: Tensor, fresh: KV) -> Tensor | None:
        if watch:
            watch(layer, queries)
        stored = load(layer)
        if layer in kv_write_rows:  # Under a layer budget, the other rows keep their cached KV here.
            stored.write(slots[kv_write_rows[layer]], fresh.rows(kv_write_rows[layer]))
        else:
            stored.write(slots, fresh)
        if kv_only and not model.is_hybrid and layer == model.kv_spec.layers - 1:
            return None
        if subset := output_rows.get(layer):
            attended = attention(model, layer, queries[subset.rows], stored, subset.layout)
            return queries.new_zeros(queries.shape).index_copy_(0, subset.rows, attended)
        return attention(model, layer, queries, stored, layout)

    if len(tokens):
        forward_options = ForwardOptions(
            {layer: subset.rows for layer, subset in output_rows.items()},
            _adapter_masks(model, windows),
            _batched_recurrence(windows) if model.is_hybrid else None,
        )
        return model.run(to_device(model, tokens), layout.positions, attend, forward_options)
    for layer in range(model.kv_spec.layers):  # No row is computed, so only place the cached KV.
        load(layer)
    return None


class _KVPlacer:
    """Copies a window's cached KV into the pool, while the source reads the layers after."""

    def __init__(self, model: Model, pool: KVPool, window: PrefillWindow, source: KVSource) -> None:
        if window.override_kv is None:
            source.read_ahead()
        self._source, self._model, self._pool = source, model, pool
        positions = to_device(model, source.positions)
        self._override_kv = window.override_kv.rows(positions) if window.override_kv else None
        self._placements = Repositioner(model, source.shifts).to(window.slots[positions])
        self._correction_shift = (
            window.correction.shift(model, source.positions) if window.correction else None
        )
        self._max_layers_at_once = 1 if window.layer_by_layer else model.kv_spec.layers
        self._layers_placed = 0
        self._stage: tuple[range, Sequence[KV]] = range(0), ()

    def place_layer(self, layer: int) -> None:
        """Place this layer's KV, and that of any later layers which arrived with it."""
        if layer < self._layers_placed:
            return
        if self._override_kv and layer < len(self._override_kv.keys):
            self._pool(layer).write(self._placements[layer].slots, self._override_kv.layer(layer))
            return
        arrived, pieces = self._stage if layer in self._stage[0] else self._source.load_stage(layer)
        self._layers_placed = end = min(arrived.stop, layer + self._max_layers_at_once)
        self._stage = (arrived, pieces) if end < arrived.stop else (range(0), ())
        if range(layer, end) != arrived:
            pieces = [piece.layer(slice(layer - arrived.start, end - arrived.start)) for piece in pieces]
        layers, pools = slice(layer, end), list(map(self._pool, range(layer, end)))
        shift = self._correction_shift and self._correction_shift.layers(layers)
        place(pieces, pools, self._placements[layers], shift, quant_scales_of(self._model, layers))


class _RowSubset(NamedTuple):
    """The indices of some rows of a pass, with the attention layout for just those."""

    rows: Tensor
    layout: RowLayout


def _rows_by_layer(
    model: Model, windows: Sequence[PrefillWindow]
) -> tuple[dict[int, _RowSubset], dict[int, Tensor]]:
    """By layer: the rows whose output is needed, and those whose fresh KV is kept. No entry means all."""
    last, kv_write_rows = model.kv_spec.layers - 1, {}
    # The last layer outputs only the rows from `outputs_from` on, and the last row.
    output_masks = {last: [w.rows >= w.rows[-1:].clamp(max=w.outputs_from) for w in windows]}
    if any(window.depths is not None for window in windows):
        depths = [
            torch.full_like(w.rows, last + 1) if w.depths is None else w.depths[w.rows] for w in windows
        ]
        joined = torch.cat(depths)
        for layer in range(last + 1):
            kv_write_rows[layer] = to_device(model, (joined > layer).nonzero().flatten())
            deeper = [
                (depth > layer + 1) | (w.rows == w.rows[-1:])
                for w, depth in zip(windows, depths, strict=True)
            ]
            output_masks.setdefault(layer, deeper)
    output_rows = {
        layer: _RowSubset(
            to_device(model, flat.nonzero().flatten()),
            RowLayout([w.rows[m] for w, m in zip(windows, masks, strict=True)], [w.slots for w in windows]),
        )
        for layer, masks in output_masks.items()
        if not (flat := torch.cat(masks)).all()
    }
    return output_rows, kv_write_rows


def _adapter_masks(model: Model, windows: Sequence[PrefillWindow]) -> list[tuple[LoRAAdapter, Tensor]]:
    """Each adapter that the windows use, with the mask of the rows that it is on for."""
    gates = []
    for adapter in {id(w.adapter.weights): w.adapter for w in windows if w.adapter}.values():
        runs = [
            w.adapted if w.adapter and w.adapter.weights is adapter.weights else range(0) for w in windows
        ]
        masks = [(w.rows >= run.start) & (w.rows < run.stop) for w, run in zip(windows, runs, strict=True)]
        gates.append((adapter, to_device(model, torch.cat(masks)[:, None].to(model.kv_spec.dtype))))
    return gates


def _batched_recurrence(windows: Sequence[PrefillWindow]) -> RecurrentFn:
    """A `RecurrentFn` that runs each window's rows from that window's state."""

    def from_states(window: PrefillWindow) -> RecurrentFn:
        assert window.states is not None
        window.states.setdefault(window.positions.stop, {})
        spans = window.source.cached_spans() if window.source else ()
        return recur_from_states(window.states, window.positions.start, window.rows, spans)

    per_window = [window.recur or from_states(window) for window in windows]

    def recur(layer: int, hidden: Tensor, mix: MixerFn) -> Tensor:
        parts = zip(per_window, hidden.split([len(window.rows) for window in windows]), strict=True)
        return torch.cat([window_recur(layer, part, mix) for window_recur, part in parts])

    return recur
