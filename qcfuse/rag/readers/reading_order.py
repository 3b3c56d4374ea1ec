"""The order in which boxes on a slide are read, by a recursive XY-cut."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

_ACROSS, _DOWN = 0, 1


class Box(NamedTuple):
    start: tuple[float, float]
    """Across, in the direction of the writing, and down."""
    end: tuple[float, float]
    number: int
    """In the order in which the boxes were made."""


def reading_order(boxes: Sequence[Box]) -> list[Box]:
    """Boxes that form both rows and columns are read along whichever holds them closer together."""
    (columns, gutter), (rows, leading) = _cut(boxes, _ACROSS), _cut(boxes, _DOWN)
    if len(rows) == len(columns) == 1:
        return sorted(boxes, key=lambda box: box.start[::-1])
    if len(columns) == 1:
        parts = _bands(rows)
    else:
        parts = columns if gutter > leading and not _is_table(rows) else rows
    return [box for part in parts for box in reading_order(part)]


def _cut(boxes: Sequence[Box], axis: int) -> tuple[list[list[Box]], float]:
    """The groups that empty strips divide, and the widest strip."""
    first, *others = sorted(boxes, key=lambda box: box.start[axis])
    groups, edge, widest = [[first]], first.end[axis], 0.0
    for box in others:
        if box.start[axis] > edge:
            groups.append([])
            widest = max(widest, box.start[axis] - edge)
        groups[-1].append(box)
        edge = max(edge, box.end[axis])
    return groups, widest


def _bands(rows: list[list[Box]]) -> list[list[Box]]:
    """Rows that share their columns stay together, apart from a heading or a footer that spans them."""
    bands = rows[:1]
    for row in rows[1:]:
        if all(len(_cut(boxes, _ACROSS)[0]) > 1 for boxes in (bands[-1], [*bands[-1], *row])):
            bands[-1] = [*bands[-1], *row]
        else:
            bands.append(row)
    return bands


def _is_table(rows: list[list[Box]]) -> bool:
    """Labels and values can stand far apart. They fill many rows alike, and are made a row at a time."""
    numbers = chain.from_iterable(sorted(box.number for box in row) for row in rows)
    return len(rows) > 2 and len(set(map(len, rows))) == 1 and all(a < b for a, b in pairwise(numbers))
