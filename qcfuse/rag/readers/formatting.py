"""Plain text for what a page shows visually: superscripts, struck text, formulas, numbering and tables."""

import re
from bisect import bisect
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from qcfuse.rag.files import check_cells, check_unpacked_size

_NO_EXPONENT = re.compile(r"st|nd|rd|th|er|re|e|ème|TM|SM|\[.*\]|[^\w+\u2212-]*|[ºª]")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10}
_ROMAN |= {"ix": 9, "v": 5, "iv": 4, "i": 1}
_SYMBOL = "≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ"
_UPPER_SYMBOL = "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊〈®©™∑"  # noqa: RUF001
_FONTS = {
    "symbol": dict(
        [*enumerate(" !∀#∃%&∍()*+,-./0123456789:;<=>?" + _SYMBOL, 32), *enumerate(_UPPER_SYMBOL, 161)]
    ),
    "wingdings": dict(
        zip(b"JKLlnoqx\xa7\xa8\xdf\xe0\xe8\xfb\xfc\xfd\xfe", "☺😐☹●■☐☐☒▪☐←→→✗✓☒☑", strict=True)
    ),
    "wingdings 2": dict(zip(b"OPQRST\xa3", "✗✓☒☑☒☒☐", strict=True)),
}


def superscript(text: str) -> str:
    """Write a superscript: 10^3, but 1st and Acme® stay plain."""
    return text if _NO_EXPONENT.fullmatch(text.strip()) else _around(text, "^{}", parenthesised(text.strip()))


def subscript(text: str, before: str) -> str:
    """Write a subscript: V_max and 101_2, but H2O stays plain, since people search for that."""
    plain = not text.strip() or (text.strip().isdigit() and not before[-1:].isdigit())
    return text if plain else _around(text, "_{}", parenthesised(text.strip()))


def strikethrough(text: str) -> str:
    return _around(text, "~~{}~~", text.strip()) if text.strip() else text


def in_font(text: str, font: str | None) -> str:
    """Translate text in a symbol font to the characters shown. Symbol draws "m" as "μ", for example."""
    if not (table := _FONTS.get((font or "").lower())):
        return text
    return "".join(table.get(ord(char) % 0xF000, char) for char in text)  # Word may add 0xF000 to a code.


def checkbox(ticked: bool) -> str:
    return "☒" if ticked else "☐"


def parenthesised(text: str) -> str:
    return (
        text
        if re.fullmatch(r"[+\u2212-]?(\d+(\.\d+)?|[^\W\d_]+)|[+\u2212-]|\([^()]*\)|", text)
        else f"({text})"
    )


def fill_formula(form: str, parts: Sequence[str]) -> str:
    """Fill in a piece of a formula. For example, "{0}/{1}" with "a+b" and "2" gives (a+b)/2."""
    return form.format(*(parenthesised(part.strip()) for part in [*parts, "", "", ""]))


def numeral(number: int, style: str) -> str:
    """A list item's number in one of HTML's styles: 1, a, A, i or I."""
    if style.lower() not in ("a", "i") or not 0 < number < 4000:
        return str(number)
    text = ""
    if style.lower() == "a":
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    else:
        for letters, value in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    return text.upper() if style.isupper() else text


def _around(text: str, form: str, core: str) -> str:
    """Replace the text with `core` in `form`, keeping its outer spaces outside the markup."""
    return text.replace(text.strip(), form.format(core), 1)


class Cell(NamedTuple):
    """A table cell, with the number of columns and rows that it spans."""

    text: str
    columns: int = 1
    rows: int = 1
    heading: bool = False


def table_lines(rows: Sequence[Sequence[Cell]], *, placed: bool = False) -> tuple[str, list[str]]:
    """Render a table as lines with bars. Returns the header line ("" if there is none) and all lines.

    A merged cell's text is repeated in every position that it covers. `placed` says that `rows` does so
    already.
    """
    grid = [list(row) for row in (rows if placed else _unmerged(rows)) if any(cell.text for cell in row)]
    titles = list(takewhile(_is_one_cell, grid))
    grid = grid[len(titles) :]
    lines = [_flat(row[0].text) for row in titles]
    if not grid:
        return "", lines
    depth = _header_depth(grid)
    columns = range(max(map(len, grid[:depth])))
    names = [dict.fromkeys(row[col].text for row in grid[:depth] if col < len(row)) for col in columns]
    header = " | ".join(_flat(" ".join(name)) or "-" for name in names)
    body = [row[:1] if _is_one_cell(row) else row for row in grid[depth:]]
    # If the first row starts with a heading and ends with data, the headings name rows and not columns.
    named = not grid[0][0].heading or grid[0][-1].heading or not grid[0][-1].text
    body_lines = [" | ".join(_flat(cell.text) or "-" for cell in row) for row in body]
    return header if named else "", [*lines, header, *body_lines]


def _flat(text: str) -> str:
    return " ".join(text.replace("|", "\\|").split())


def _header_depth(grid: list[list[Cell]]) -> int:
    """How many rows form the header. It is more than one only if the first row groups columns."""
    if len(grid) < 3 or all(cell.columns == 1 for cell in grid[0]):
        return 1
    marked = len(list(takewhile(lambda row: all(cell.heading or not cell.text for cell in row), grid)))
    depth = marked or max(*(cell.rows for cell in grid[0]), 1 if grid[1][0].text else 2)
    return depth if depth < len(grid) else 1


def _is_one_cell(row: list[Cell]) -> bool:
    """Whether one cell fills the row, as a title or a heading between rows does."""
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
            for covered_row in covered:
                covered_row.update(dict.fromkeys(range(column, column + cell.columns), cell))
            column += cell.columns
    # A column in which no cell begins only repeats the one before it.
    begun = sorted({col for row in grid for col, cell in row.items() if cell is not row.get(col - 1)})
    return [[row.get(col, Cell("")) for col in begun[: bisect(begun, max(row))]] for row in grid if row]
