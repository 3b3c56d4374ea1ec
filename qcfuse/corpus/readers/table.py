"""CSV as spreadsheets save it, a section for each row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice, zip_longest

from qcfuse.corpus.limits import MAX_FILE_BYTES
from qcfuse.corpus.text import Warn, decode
from qcfuse.errors import DocumentError
from qcfuse.types import Passage

Row = tuple[int, list[str]]
"""Its number, as a spreadsheet shows it, and its cells."""

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_SAMPLE_ROWS = 200


def read_table(data: bytes, warn: Warn) -> list[Passage]:
    names, rows = read_rows(data, warn)
    return [row_section(names, row) for row in rows]


def read_rows(data: bytes, warn: Warn) -> tuple[list[str], list[Row]]:
    """The columns' names, and the rows below them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))  # A cell may hold a whole article.
    text = decode(data, warn)
    if hint := re.match(r'"?sep=([^\n"])"?\n', text, re.IGNORECASE):  # Excel's, which it does not show.
        text = text[hint.end() :]
    rows = list(_rows(text, hint[1] if hint else _delimiter(text)))
    if not rows:
        return [], []
    start = header_index(rows)
    number, header = rows[start]
    if start:
        warn(f"row {number} was taken for the header, and the text above it is left out")
    if start == len(rows) - 1:
        raise DocumentError("it has a header but no rows")
    names = [_name(name, index) for index, name in enumerate(header, 1)]
    for number, cells in rows[start + 1 :]:
        if _extent(cells) > len(names):
            raise DocumentError(
                f"row {number} has {_extent(cells)} cells but the header has {len(names)}; "
                "put quotes around cells that hold the separator"
            )
    return names, [row for row in rows[start + 1 :] if row[1] != header]


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    """The rows that are not blank."""
    text = re.sub(f'" +(?=[\n{re.escape(delimiter)}]|$)', '"', text)  # Or they would count as stray quotes.
    number = 0
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
        for number, cells in enumerate(reader, 1):
            if any(stripped := [cell.strip() for cell in cells]):
                yield number, stripped
    except csv.Error as error:
        raise DocumentError(f"row {number + 1} has a stray or unclosed quote ({error}); mend it") from None


def _commonest(numbers: Iterable[int]) -> tuple[int, int]:
    """How often the commonest number occurs, and that number. Of equals, the largest."""
    return max(((count, number) for number, count in Counter(numbers).items()), default=(0, 0))


def _delimiter(text: str) -> str:
    """The one that gives most rows the same width. `csv.Sniffer` is misled by titles and by prose."""
    fits = {}
    for delimiter in _DELIMITERS:
        with suppress(DocumentError):
            widths = [len(cells) for _, cells in islice(_rows(text, delimiter, strict=False), _SAMPLE_ROWS)]
            table = list(dropwhile(lambda width: width == 1, widths))
            if len(table) >= min(2, len(widths)) and 2 * table.count(1) < len(table):
                fits[delimiter] = _commonest(width for width in table if width > 1)
    best = [delimiter for delimiter, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        raise DocumentError(
            f"its columns could be separated by {' or by '.join(map(_DELIMITERS.__getitem__, best))}; "
            f"say which with a first line such as sep={best[1]}"
        )
    return best[0] if best else "\0"  # One column: text never holds this character.


def _extent(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell)


def header_index(rows: list[Row]) -> int:
    """Titles and notes above a header reach one or two columns, and not as far as the table does."""
    extents = [_extent(cells) for _, cells in rows[:_SAMPLE_ROWS]]
    _, usual = _commonest(extent for extent in extents if extent > 1)
    return next(index for index, extent in enumerate(extents) if extent >= min(usual, 3))


def _name(name: str | None, index: int) -> str:
    return " ".join((name or "").split()) or f"column {index}"


def row_section(names: list[str], row: Row) -> Passage:
    number, cells = row
    title, lines = None, []
    for index, (given, cell) in enumerate(zip_longest(names, cells), 1):
        if (name := _name(given, index)).lower() == "title" and not title:
            title = cell
        elif cell:
            lines.append(f"{name}: {cell}")
    return Passage("\n".join(lines), title, metadata={"row": number})
