"""Cutting a table, whose lines have bars between their cells, so that each part still says what it holds."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

_QUANTITY = re.compile(r"(?!(?:19|20)\d\d$)[^\w\s]*\s?\d[\d\W]*")
_RULE = re.compile(r"(?=.*[-=]{2})[-=+|: ]+")
_MOST_HEAD_ROWS = 5
_ROWS_LOOKED_AT = 12


class Part(NamedTuple):
    above: str
    """The lines that each of its chunks repeats."""
    text: str
    line: int
    """Where it begins."""


def cells(row: str) -> list[str]:
    parts = re.split(r"(?<!\\)\|", row.strip().removeprefix("|").removesuffix("|"))
    return ["" if part.strip() == "-" else part.strip() for part in parts]


def has_quantity(row: Sequence[str]) -> bool:
    """A year is none, since columns are often named by years."""
    return any(map(_QUANTITY.fullmatch, row))


def head_length(lines: Sequence[str]) -> int:
    """How many of the first lines may name the columns or give their units. One too many does no harm."""
    rows = list(map(cells, lines[:_ROWS_LOOKED_AT]))
    width, counted = max(map(len, rows)), any(map(has_quantity, rows[1:]))
    for at in range(1, min(_MOST_HEAD_ROWS, len(rows))):
        unfinished = len(rows[at - 1]) < width or not all(rows[at - 1])
        names = len(rows[at]) > 1 and not has_quantity(rows[at]) and (counted or unfinished)
        if not (names or _RULE.fullmatch(lines[at])):
            return at
    return min(_MOST_HEAD_ROWS, len(rows) - 1)


def parts(caption: str, lines: Sequence[str], size: Callable[[str], int], limit: int) -> Iterator[Part]:
    """Whole rows, as many as fit, under the caption, the head, and the last row that was a heading."""
    depth, empty = head_length(lines), size("")
    head = caption + "".join(f"{line}\n" for line in lines[:depth])
    rows = [cells(line) for line in lines[:depth] if not _RULE.fullmatch(line)]
    names = [" ".join(filter(None, column)) for column in zip_longest(*rows, fillvalue="")]
    heading, above, first, room = "", head, depth, limit - size(head)
    if not (repeats := size(head * 2) <= limit):
        above, first, room = "", 0 if any(map(has_quantity, rows)) else depth, -1

    for at in range(first, len(lines)):
        line = lines[at]
        is_heading = "|" not in line and size(line) - empty < limit // 8
        if (room := room - (cost := max(size(line) - empty, 0) + 1)) >= 0:
            heading = f"{line}\n" if is_heading else heading
            continue
        if at > first:
            yield Part(above, "\n".join(lines[first:at]), first)
        above = head * repeats + heading * (not is_heading)
        heading = f"{line}\n" if is_heading else heading
        first, room = at, limit - size(above) - cost
        if (room < 0 or not repeats) and len(names) > 2 and not any(map(has_quantity, rows)):
            # A row that is cut would lose its columns, so each value gets its name.
            pairs = zip_longest(names, cells(line), fillvalue="")
            if not is_heading:
                yield Part(heading, "\n".join(": ".join(filter(None, pair)) for pair in pairs if pair[1]), at)
            first, room = at + 1, -1
    if first < len(lines):
        yield Part(above, "\n".join(lines[first:]), first)
