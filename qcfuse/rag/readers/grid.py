"""A table with merged cells, as lines in which every value stands under its column's name."""

from bisect import bisect
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from qcfuse.rag.limits import check_cells, check_unpacked_size


class Cell(NamedTuple):
    text: str
    columns: int = 1
    rows: int = 1
    heading: bool = False


def table_lines(rows: Sequence[Sequence[Cell]], *, placed: bool = False) -> tuple[str, list[str]]:
    """The line that names the columns, and all the lines. A merged cell's text is in each of its places.

    It may have been `placed` there already.
    """
    grid = [list(row) for row in (rows if placed else _unmerged(rows)) if any(cell.text for cell in row)]
    titles = list(takewhile(_is_one_cell, grid))
    grid = grid[len(titles) :]
    lines = [_flat(row[0].text) for row in titles]
    if not grid:
        return "", lines
    depth = _header_depth(grid)
    columns = range(max(map(len, grid[:depth])))
    names = [dict.fromkeys(row[at].text for row in grid[:depth] if at < len(row)) for at in columns]
    header = " | ".join(_flat(" ".join(name)) or "-" for name in names)
    body = [row[:1] if _is_one_cell(row) else row for row in grid[depth:]]
    named = (
        not grid[0][0].heading or grid[0][-1].heading or not grid[0][-1].text
    )  # Or the rows have the names.
    return header if named else "", [
        *lines,
        header,
        *(" | ".join(_flat(cell.text) or "-" for cell in row) for row in body),
    ]


def _flat(text: str) -> str:
    return " ".join(text.replace("|", "\\|").split())


def _header_depth(grid: list[list[Cell]]) -> int:
    """Several rows name the columns only where the first one groups them."""
    if len(grid) < 3 or all(cell.columns == 1 for cell in grid[0]):
        return 1
    marked = len(list(takewhile(lambda row: all(cell.heading or not cell.text for cell in row), grid)))
    depth = marked or max(*(cell.rows for cell in grid[0]), 1 if grid[1][0].text else 2)
    return depth if depth < len(grid) else 1


def _is_one_cell(row: list[Cell]) -> bool:
    """As a title, or a heading between rows, is."""
    return all(cell is row[0] for cell in row)


def _unmerged(rows: Sequence[Sequence[Cell]]) -> list[list[Cell]]:
    grid: list[dict[int, Cell]] = [{} for _ in rows]
    count = size = 0
    for number, row in enumerate(rows):
        column = 0
        for cell in row:
            while column in grid[number]:
                column += 1
            covered = grid[number : number + cell.rows]
            check_cells(count := count + len(covered) * cell.columns)
            check_unpacked_size(size := size + len(covered) * cell.columns * len(cell.text))
            for places in covered:
                places.update(dict.fromkeys(range(column, column + cell.columns), cell))
            column += cell.columns
    # A column in which no cell begins only repeats the one before it.
    begun = sorted({at for row in grid for at, cell in row.items() if cell is not row.get(at - 1)})
    return [[row.get(at, Cell("")) for at in begun[: bisect(begun, max(row))]] for row in grid if row]
