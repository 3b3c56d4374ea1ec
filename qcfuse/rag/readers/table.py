"""Reading CSV files, and turning the rows of a CSV file or an Excel sheet into sections."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, islice, pairwise

from qcfuse.errors import DocumentError
from qcfuse.rag.files import MAX_FILE_BYTES, Section, Warn, decode, has_quantity
from qcfuse.rag.readers.formatting import Cell, table_lines
from qcfuse.types import Passage

Row = tuple[int, list[str]]
"""A row's number, as a spreadsheet shows it, and its cells up to the last that has a value."""

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_SAMPLE_ROWS = 200


def read_table(data: bytes, warn: Warn) -> list[Passage]:
    return sections([(number, list(map(Cell, cells))) for number, cells in read_rows(data, warn)])


def read_rows(data: bytes, warn: Warn) -> list[Row]:
    """Parse a CSV file, and return the rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))  # A cell may hold a whole article.
    text = decode(data, warn)
    if hint := re.match(r'"?sep=([^\n"])"?\n', text, re.IGNORECASE):  # Excel's hidden delimiter hint.
        text = text[hint.end() :]
    return list(_rows(text, hint[1] if hint else _delimiter(text)))


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    # Spaces after a closing quote would make it count as a stray quote.
    text = re.sub(f'" +(?=[\n{re.escape(delimiter)}]|$)', '"', text)
    number = 0
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
        for number, cells in enumerate(reader, 1):
            if used := list(dropwhile(lambda cell: not cell, map(str.strip, reversed(cells)))):
                yield number, used[::-1] if strict else cells
    except csv.Error as error:
        raise DocumentError(f"row {number + 1} has a stray or unclosed quote ({error}); mend it") from None


def _delimiter(text: str) -> str:
    """Pick the delimiter that gives most rows the same width. Titles and prose mislead `csv.Sniffer`."""
    fits = {}
    for delimiter in _DELIMITERS:
        with suppress(DocumentError):
            widths = [len(cells) for _, cells in islice(_rows(text, delimiter, strict=False), _SAMPLE_ROWS)]
            table = list(dropwhile(lambda width: width == 1, widths))
            if len(table) >= min(2, len(widths)) and 2 * table.count(1) < len(table):
                fits[delimiter] = max((count, width) for width, count in Counter(table).items() if width > 1)
    best = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        raise DocumentError(
            f"its columns could be separated by {' or by '.join(map(_DELIMITERS.__getitem__, best))}; "
            f"say which with a first line such as sep={best[1]}"
        )
    return best[0] if best else "\0"  # One column: text never holds this character.


def sections(rows: Sequence[tuple[int, list[Cell]]]) -> list[Passage]:
    """Split a sheet into tables. One starts where a blank row is followed by words, and then numbers."""
    wide = [(index, [cell.text for cell in cells]) for index, (_, cells) in enumerate(rows) if len(cells) > 1]
    starts = [0]
    for (end, above), (index, row), (_, below) in zip(wide, wide[1:], wide[2:], strict=False):
        apart = rows[index][0] - rows[end][0] > index - end
        if apart and has_quantity(above) and not has_quantity(row) and has_quantity(below):
            starts.append(end + 1)
    return [part for start, end in pairwise([*starts, len(rows)]) for part in _table(rows[start:end])]


def _table(rows: Sequence[tuple[int, list[Cell]]]) -> list[Passage]:
    """Make one section of a table, or one of each row if a column is named "title"."""
    texts = [[cell.text for cell in cells] for _, cells in rows]
    start, names = max(enumerate(texts[:_SAMPLE_ROWS]), key=lambda row: len(row[1]), default=(0, []))
    lower, below = [name.lower() for name in names], texts[start + 1 :]
    if "title" in lower and all(names) and below and all(1 < len(row) <= len(names) for row in below):
        found = _table(rows[:start])
        for (number, _), row in zip(rows[start + 1 :], below, strict=True):
            pairs = list(zip(names, row + [""] * len(names), strict=False))
            title = pairs.pop(lower.index("title"))[1]
            found.append(Passage("\n".join(f"{a}: {b}" for a, b in pairs if b), title, None, {"row": number}))
        return found
    header, lines = table_lines([cells for _, cells in rows], placed=True)
    # The rows of a header may have become one line.
    numbers = [number for number, _ in [*rows[:1], *rows[len(rows) - len(lines) + 1 :]]]
    return [Section("\n".join(lines), headers=frozenset([header]), rows=tuple(numbers))] if lines else []
