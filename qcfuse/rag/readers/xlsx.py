"""Excel workbooks, with values as the sheet shows them."""

import io
import re
import warnings
from bisect import bisect
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from html import escape, unescape
from typing import Any

from qcfuse.rag.limits import check_cells, check_unpacked_size
from qcfuse.rag.readers import marks, office, table
from qcfuse.rag.readers.grid import Cell
from qcfuse.rag.text import Warn
from qcfuse.types import Passage

_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_NEVER_CALCULATED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>')
_RUN = re.compile(rb"(<rPr>(?:<[^<>]*/>){1,20}</rPr><t(?: [^<>]*)?>)([^<]+)")
_DEFAULT_NAME = re.compile(r"(sheet|tabelle|feuil|hoja|foglio|planilha|blad|лист) ?\d*", re.IGNORECASE)
_NUMBERS_AT_ONCE = 50_000


def read_xlsx(data: bytes, warn: Warn) -> list[Passage]:
    from openpyxl.reader.excel import ExcelReader

    sections = []
    with office.unpacked(data, ".xlsx", "an Excel workbook") as parts, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and validation, which it skips.
        texts = {name: _RUN.sub(_marked, xml) for name, xml in parts.items() if name.endswith(".xml")}
        reader = ExcelReader(office.packed(parts | texts), read_only=True, data_only=True)
        reader.read()
        xml = {sheet.name: parts.get(link.target, b"") for sheet, link in reader.parser.find_sheets()}
        shown = [sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible"]
        for sheet in shown:
            name = None if _DEFAULT_NAME.fullmatch(sheet.title) else sheet.title
            sections += [
                replace(one, title=one.title or name, metadata={"sheet": sheet.title, **one.metadata})
                for one in table.sections(_rows(sheet, xml[sheet.title]))
            ]
        drawings = [parts[name] for name in parts if re.fullmatch(r"xl/drawings/[^/]*\.xml", name)]
        lost = {
            "formulas with no saved result": any(map(_NEVER_CALCULATED.search, xml.values())),
            "hidden sheets": len(shown) < len(reader.wb.worksheets),
            "comments": any("comment" in name.lower() for name in parts),
            "text boxes": any(b"<a:t>" in drawing for drawing in drawings),
            "pictures": any(name.startswith("xl/media/") for name in parts),
        }
        office.warn_of(warn, lost)
    return sections


def _rows(sheet: Any, xml: bytes) -> list[tuple[int, list[Cell]]]:
    """The rows that are not blank, in the columns that are used. A merged cell fills its places."""
    from openpyxl.utils import range_boundaries

    sheet.reset_dimensions()  # Some programs save the wrong ones.
    filled, count, size = [], 0, 0
    for cells in sheet.iter_rows():
        filled += (own := [cell for cell in cells if cell.value is not None])
        check_cells(count := count + (own[-1].column if own else 0))
        check_unpacked_size(size := size + sum(len(str(cell.value)) for cell in own))
    numbers = _formatted(
        {(cell.value, cell.number_format) for cell in filled if type(cell.value) in (int, float)}
    )
    rows: dict[int, dict[int, Cell]] = {}
    for cell in filled:
        if text := _shown(cell, numbers):
            rows.setdefault(cell.row, {})[cell.column] = Cell(text)
    used = sorted({column for row in rows.values() for column in row})
    for reference in _MERGED.findall(xml):
        left, top, right, bottom = range_boundaries(reference.decode())
        if first := rows.get(top, {}).get(left):
            check_cells(count := count + (area := (right - left + 1) * (bottom - top + 1)))
            check_unpacked_size(size := size + area * len(first.text))
            merged = Cell(first.text, right - left + 1, bottom - top + 1)
            for number in filter(rows.__contains__, range(top, bottom + 1)):
                rows[number].update(dict.fromkeys(range(left, right + 1), merged))
    return [(n, [row.get(at, Cell("")) for at in used[: bisect(used, max(row))]]) for n, row in rows.items()]


def _formatted(numbers: set[tuple[Any, str]]) -> dict[tuple[Any, str], str]:
    """Anydoc knows Excel's formats. It would drop a sheet's filtered rows, so it gets only the numbers."""
    import anydoc
    from openpyxl import Workbook

    texts, wanted = {}, [number for number in numbers if number[1] != "General"]
    for start in range(0, len(wanted), _NUMBERS_AT_ONCE):
        book, file, batch = Workbook(), io.BytesIO(), wanted[start : start + _NUMBERS_AT_ONCE]
        for row, (value, code) in enumerate(batch, 1):
            book.active.append([row, value, row])
            book.active.cell(row, 2).number_format = code
        book.save(file)
        (grid,) = (
            block.table.grid for block in anydoc.to_document(file.getvalue(), "xlsx").blocks if block.table
        )
        for number, (_, slot, _) in zip(batch, grid, strict=True):
            blocks = slot.cell.blocks if slot.cell else []
            texts[number] = "".join(part.text or "" for block in blocks for part in block.content or ())
    return texts


def _shown(cell: Any, numbers: dict[tuple[Any, str], str]) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
        value = f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}".removesuffix(":00")
    elif isinstance(value, datetime | time):
        value = str(value.replace(microsecond=0)).removesuffix(":00")
    elif isinstance(value, bool | date):
        value = str(value).upper()
    elif isinstance(value, int | float):
        value = numbers.get((value, cell.number_format), f"{value:.15g}")
    text = marks.in_font(str(value).replace("_x000D_", "").replace("\r\n", "\n").strip(), cell.font.name)
    return marks.struck(text) if cell.font.strike else text


def _marked(run: re.Match[bytes]) -> bytes:
    """A part of a cell's text that has its own font. Openpyxl's streaming reader drops the font."""
    font, name = run[1], re.search(rb'<rFont val="([^"]*)', run[1])
    text = escape(marks.in_font(unescape(run[2].decode()), name[1].decode() if name else None))
    if b"superscript" in font or b"subscript" in font:
        text = marks.raised(text) if b"superscript" in font else marks.lowered(text, "")
    return font + (marks.struck(text) if re.search(rb'<strike(?! val="[0f])', font) else text).encode()
