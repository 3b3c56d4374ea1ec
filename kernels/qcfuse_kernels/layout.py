"""Where a batch's query rows stand, where their keys live, and where stored KV goes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor


class RowLayout:
    """Built once for a forward pass and shared by its layers, so that no layer waits for the device.

    For each request, `positions` is [rows], ascending and on the CPU, and `slots` is [positions]:
    the pool slot of each position up to its last row's, on the pool's device.
    """

    def __init__(self, positions: Sequence[Tensor], slots: Sequence[Tensor]) -> None:
        self.slots: list[Tensor] = []
        for rows, table in zip(positions, slots, strict=True):
            if bool((rows.diff() <= 0).any()):
                raise ValueError("a request's positions must ascend")
            seen = int(rows[-1]) + 1 if len(rows) else 0
            if seen > len(table):
                raise ValueError(f"position {seen - 1} is beyond a slot table of {len(table)}")
            self.slots.append(table[:seen])
        self.positions = torch.cat(list(positions)).to(slots[0].device, non_blocking=True)
        self.flat_slots = torch.cat(self.slots)
        self._row_starts = [0, *accumulate(map(len, positions))]
        self._slot_starts = [0, *accumulate(map(len, self.slots))]
        self._block_tables: dict[int, Tensor] = {}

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
            # Late blocks see the most keys. Launched first, they do not straggle.
            self._block_tables[size] = torch.tensor(table[::-1], dtype=torch.int32).to(
                self.positions.device, non_blocking=True
            )
        return self._block_tables[size]


def as_slice(slots: Tensor) -> slice | None:
    """The slots as a run, if they are one. It reads them, so it is for the CPU."""
    return (
        slice(int(slots[0]), int(slots[-1]) + 1) if len(slots) and bool((slots.diff() == 1).all()) else None
    )


class Shift(NamedTuple):
    """What is added to a layer's stored KV: `features` times each map. All are contiguous, in one type."""

    features: Tensor
    """[tokens, features]."""
    keys: Tensor
    """[features, KV heads, head size], like `values`."""
    values: Tensor


class Placement:
    """For some stored tokens, alike at every layer: their slots, and the angles that their keys turn by."""

    def __init__(self, slots: Tensor, cos: Tensor, sin: Tensor) -> None:
        """`slots` is [tokens]. The others are [tokens, 1, head size / 2], contiguous and in float32."""
        self.slots, self.cos, self.sin = slots, cos, sin
        self.run = None if slots.is_cuda else as_slice(slots)
        self._parts: dict[tuple[int, int], Placement] = {}

    def part(self, start: int, end: int) -> "Placement":
        """Of these tokens only."""
        if (start, end) not in self._parts:
            self._parts[start, end] = Placement(*(t[start:end] for t in (self.slots, self.cos, self.sin)))
        return self._parts[start, end]
