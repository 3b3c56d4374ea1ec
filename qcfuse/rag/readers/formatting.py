"""A table with merged cells, as lines in which every value stands under its column's name."""

import re
from bisect import bisect
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from qcfuse.rag.files import check_cells, check_unpacked_size

# Plain text for what a page shows by its looks: raised and struck text, formulas, ticks and numbering.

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


def raised(text: str) -> str:
    """10^3, but 1st and Acme®."""
    return text if _NO_EXPONENT.fullmatch(text.strip()) else _around(text, "^{}", grouped(text.strip()))


def lowered(text: str, before: str) -> str:
    """V_max and 101_2, but H2O, which is what people search for."""
    plain = not text.strip() or (text.strip().isdigit() and not before[-1:].isdigit())
    return text if plain else _around(text, "_{}", grouped(text.strip()))


def struck(text: str) -> str:
    return _around(text, "~~{}~~", text.strip()) if text.strip() else text


def in_font(text: str, font: str | None) -> str:
    """Symbol draws "m" as "μ", and Wingdings draws letters as signs."""
    if not (table := _FONTS.get((font or "").lower())):
        return text
    return "".join(table.get(ord(own) % 0xF000, own) for own in text)  # Word may add that to a code.


def box(ticked: bool) -> str:
    return "☒" if ticked else "☐"


def grouped(text: str) -> str:
    return (
        text
        if re.fullmatch(r"[+\u2212-]?(\d+(\.\d+)?|[^\W\d_]+)|[+\u2212-]|\([^()]*\)|", text)
        else f"({text})"
    )


def filled(form: str, parts: Sequence[str]) -> str:
    """A piece of a formula, such as "{0}/{1}" of "a+b" and "2", which is (a+b)/2."""
    return form.format(*(grouped(part.strip()) for part in [*parts, "", "", ""]))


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
    """Spaces at the ends stay outside the mark."""
    return text.replace(text.strip(), form.format(core), 1)


# A table with merged cells, as lines in which every value stands under its column's name.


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
