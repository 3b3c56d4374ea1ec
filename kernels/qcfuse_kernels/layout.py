"""The kernels' arguments: where a batch's query rows and their keys are, and where stored KV goes."""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class RowLayout:
    """The positions of a batch's query rows, and the pool slots of the keys that they see.

    For each request, `positions` is [rows], ascending and on the CPU, and `slots` is [positions], on the
    pool's device: the slot of each position up to its last row's. A forward pass builds the layout once for
    all its layers, so that no layer waits for the device.
    """

    def __init__(self, positions: Sequence[Tensor], slots: Sequence[Tensor]) -> None:
        self.slots: list[Tensor] = []
        for rows, table in zip(positions, slots, strict=True):
            if (np.diff(row_positions := rows.numpy()) <= 0).any():
                raise ValueError("a request's positions must ascend")
            seen = int(row_positions[-1]) + 1 if len(row_positions) else 0
            if seen > len(table):
                raise ValueError(f"position {seen - 1} is beyond a slot table of {len(table)}")
            self.slots.append(table[:seen])
        self.positions = torch.cat(list(positions)).to(slots[0].device, non_blocking=True)
        self.flat_slots = torch.cat(self.slots)
        self._row_starts = [0, *accumulate(map(len, positions))]
        self._slot_starts = [0, *accumulate(map(len, self.slots))]
        self._block_tables: dict[int, Tensor] = {}

    @cached_property
    def gathered(self) -> "RowLayout":
        """The same rows, over a pool that holds only `flat_slots`, in that order."""
        layout = copy(self)
        layout.flat_slots = torch.arange(len(self.flat_slots), device=self.flat_slots.device)
        layout.slots = list(layout.flat_slots.split([len(table) for table in self.slots]))
        return layout

    def blocks(self, request: int, size: int) -> Iterator[slice]:
        """The request's rows, in blocks of at most `size`."""
        first, end = self._row_starts[request : request + 2]
        return (slice(start, min(start + size, end)) for start in range(first, end, size))

    def block_table(self, size: int) -> Tensor:
        """[blocks, 3]: each block's first row, its end, and its request's start in `flat_slots`."""
        if size not in self._block_tables:
            table = [
                (block.start, block.stop, self._slot_starts[request])
                for request in range(len(self.slots))
                for block in self.blocks(request, size)
            ]
            # Late blocks see the most keys, so launch them first, or they would be stragglers.
            self._block_tables[size] = torch.tensor(table[::-1], dtype=torch.int32).to(
                self.positions.device, non_blocking=True
            )
        return self._block_tables[size]


def as_slice(slots: Tensor) -> slice | None:
    """The slots as a slice if they are consecutive, or else None. It reads them, so it is for the CPU."""
    return (
        slice(int(slots[0]), int(slots[-1]) + 1) if len(slots) and bool((slots.diff() == 1).all()) else None
    )


class Shift(NamedTuple):
    """A correction to add to stored KV: `features` times each matrix. All are contiguous, in one dtype."""

    features: Tensor
    """[tokens, features]."""
    keys: Tensor
    """[features, KV heads, head size], like `values`. Both may have a leading axis of layers."""
    values: Tensor

    def layers(self, index: int | slice) -> "Shift":
        return Shift(self.features, self.keys[index], self.values[index])


class Pairing(NamedTuple):
    """Which of a key's dimensions RoPE rotates together. The pairs fill one range; the rest is fixed."""

    start: int = 0
    interleaved: bool = False
    """Whether a pair is two adjacent dimensions. Otherwise it has one from each half of the range."""

    def split(self, keys: Tensor, pairs: int) -> Sequence[Tensor]:
        """Views of the first element of each pair, and of the second."""
        run = keys[..., self.start : self.start + 2 * pairs]
        return (run[..., ::2], run[..., 1::2]) if self.interleaved else run.chunk(2, dim=-1)


HALVES = Pairing()


class Placement:
    """Where some stored tokens go: their slots, and the angles that their keys rotate by."""

    def __init__(self, slots: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing = HALVES) -> None:
        """`slots` is [tokens]. The angles are [tokens, KV heads or 1, pairs], contiguous and in float32."""
        self.slots, self.cos, self.sin, self.pairing = slots, cos, sin, pairing
        self._parts: dict[tuple[int, int], Placement] = {}

    @cached_property
    def run(self) -> slice | None:
        return None if self.slots.is_cuda else as_slice(self.slots)

    def part(self, start: int, end: int) -> "Placement":
        """The placement of only the tokens from `start` to `end`."""
        if (start, end) not in self._parts:
            slots, cos, sin = (whole[start:end] for whole in (self.slots, self.cos, self.sin))
            self._parts[start, end] = Placement(slots, cos, sin, self.pairing)
        return self._parts[start, end]
