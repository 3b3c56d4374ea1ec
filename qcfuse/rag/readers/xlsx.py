"""Reading Excel workbooks, with each value formatted as the sheet shows it."""

import io
import re
import warnings
from bisect import bisect
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from html import escape, unescape
from typing import Any

from qcfuse.rag.files import Section, Warn, check_cells, check_unpacked_size
from qcfuse.rag.readers import formatting, office, table
from qcfuse.rag.readers.formatting import Cell
from qcfuse.types import Passage

_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_NEVER_CALCULATED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>')
_RUN = re.compile(rb"(<rPr>(?:<[^<>]*/>){1,20}</rPr><t(?: [^<>]*)?>)([^<]+)")
_DEFAULT_NAME = re.compile(r"(sheet|tabelle|feuil|hoja|foglio|planilha|blad|лист) ?\d*", re.IGNORECASE)
_STRICT = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/")
_FILTERED = re.compile(rb'(<(?:\w+:)?(?:row|col)\b[^<>]*?) hidden="\w+"')
_HIDDEN = re.compile(rb'<(?:\w+:)?sheet [^<>]*state="(?:hidden|veryHidden)"')
_NUMBERS_PER_BATCH = 50_000


def read_xlsx(data: bytes, warn: Warn) -> list[Passage]:
    with office.unpacked(data, ".xlsx", "an Excel workbook") as parts:
        for name in [name for name in parts if name.endswith((".xml", ".rels"))]:
            parts[name] = _RUN.sub(_mark_run, _STRICT.sub(_transitional, parts[name]))
        try:
            sheets = _sheets(parts)
        except (TypeError, ValueError, LookupError):  # Openpyxl rejects many files that Excel opens.
            sheets = _fallback_sheets(parts)
            warn("it departs from Excel's format, so struck cells are not marked and rows are not numbered")
        cells = [xml for name, xml in parts.items() if name.startswith("xl/worksheets/")]
        drawings = [parts[name] for name in parts if re.fullmatch(r"xl/drawings/[^/]*\.xml", name)]
        lost = {
            "formulas with no saved result": any(map(_NEVER_CALCULATED.search, cells)),
            "hidden sheets": _HIDDEN.search(parts.get("xl/workbook.xml", b"")),
            "comments": any("comment" in name.lower() for name in parts),
            "text boxes": any(b"<a:t>" in drawing for drawing in drawings),
            "pictures": any(name.startswith("xl/media/") for name in parts),
        }
        office.warn_of(warn, lost)
    return [
        replace(part, title=part.title or name, metadata={"sheet": title, **part.metadata})
        for title, sections in sheets.items()
        for name in [None if _DEFAULT_NAME.fullmatch(title) else title]
        for part in sections
    ]


def _transitional(strict: re.Match[bytes]) -> bytes:
    """Map a namespace of Strict Open XML to the usual (transitional) name for it."""
    return b"http://schemas.openxmlformats.org/%s/2006/" % strict[1]


def _sheets(parts: dict[str, bytes]) -> dict[str, list[Passage]]:
    """The tables of each sheet that is not hidden."""
    from openpyxl.reader.excel import ExcelReader

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles and validation that it skips.
        reader = ExcelReader(office.packed(parts), read_only=True, data_only=True)
        reader.read()
        xml = {sheet.name: parts.get(link.target, b"") for sheet, link in reader.parser.find_sheets()}
        shown = [sheet for sheet in reader.wb.worksheets if sheet.sheet_state == "visible"]
        return {sheet.title: table.sections(_rows(sheet, xml[sheet.title])) for sheet in shown}


def _fallback_sheets(parts: dict[str, bytes]) -> dict[str, list[Passage]]:
    """Like `_sheets`, but with Anydoc. It names sheets only if there are several, and skips hidden rows."""
    listed = office.parse(parts["xl/workbook.xml"]).iter("{*}sheet")
    shown = [sheet.get("name") for sheet in listed if sheet.get("state", "visible") == "visible"]
    sheets, title = dict[str, list[Passage]]({name: [] for name in shown}), next(iter(shown), "")
    unfiltered = {name: _FILTERED.sub(rb"\1", xml) for name, xml in parts.items()}
    for block in office.converted(unfiltered, "xlsx").blocks:
        if block.table:
            # Anydoc does not say at which row a sheet begins.
            sheets[title] = [
                Section(part.text, part.title, headers=getattr(part, "headers", frozenset()))
                for part in table.sections(_fallback_rows(block.table.grid))
            ]
        else:
            title = _plain([block])
    return sheets


def _fallback_rows(grid: list[list[Any]]) -> list[tuple[int, list[Cell]]]:
    rows: list[list[Cell]] = []
    for slots in grid:
        rows.append([])
        for slot in slots:
            source = slot.cell
            rows[-1].append(
                Cell(_plain(source.blocks), source.col_span, source.row_span)
                if source
                else rows[slot.origin_row][slot.origin_col]
            )
    ends = (max((col for col, cell in enumerate(row, 1) if cell.text), default=0) for row in rows)
    return [(number, rows[number][:end]) for number, end in enumerate(ends) if end]


def _plain(blocks: list[Any]) -> str:
    return "".join(part.text or "" for block in blocks for part in block.content or ())


def _rows(sheet: Any, xml: bytes) -> list[tuple[int, list[Cell]]]:
    """The rows that are not blank, in the columns that are used. A merged cell fills all that it covers."""
    from openpyxl.utils import range_boundaries

    sheet.reset_dimensions()  # Some programs save wrong dimensions.
    filled, count, size = [], 0, 0
    for cells in sheet.iter_rows():
        filled += (values := [cell for cell in cells if cell.value is not None])
        check_cells(count := count + (values[-1].column if values else 0))
        check_unpacked_size(size := size + sum(len(str(cell.value)) for cell in values))
    numbers = _format_numbers(
        {(cell.value, cell.number_format) for cell in filled if type(cell.value) in (int, float)}
    )
    rows: dict[int, dict[int, Cell]] = {}
    for cell in filled:
        if text := _cell_text(cell, numbers):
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
    return [
        (n, [row.get(col, Cell("")) for col in used[: bisect(used, max(row))]]) for n, row in rows.items()
    ]


def _format_numbers(numbers: set[tuple[Any, str]]) -> dict[tuple[Any, str], str]:
    """Apply Excel's number formats with Anydoc. It gets only the numbers, since it drops filtered rows."""
    import anydoc
    from openpyxl import Workbook

    texts, wanted = {}, [number for number in numbers if number[1] != "General"]
    for start in range(0, len(wanted), _NUMBERS_PER_BATCH):
        book, file, batch = Workbook(), io.BytesIO(), wanted[start : start + _NUMBERS_PER_BATCH]
        for row, (value, code) in enumerate(batch, 1):
            book.active.append([row, value, row])
            book.active.cell(row, 2).number_format = code
        book.save(file)
        (grid,) = (
            block.table.grid for block in anydoc.to_document(file.getvalue(), "xlsx").blocks if block.table
        )
        for number, (_, slot, _) in zip(batch, grid, strict=True):
            texts[number] = _plain(slot.cell.blocks if slot.cell else [])
    return texts


def _cell_text(cell: Any, numbers: dict[tuple[Any, str], str]) -> str:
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
    text = formatting.in_font(str(value).replace("_x000D_", "").replace("\r\n", "\n").strip(), cell.font.name)
    return formatting.strikethrough(text) if cell.font.strike else text


def _mark_run(run: re.Match[bytes]) -> bytes:
    """Write a run's formatting into its text, since Openpyxl's streaming reader drops a run's font."""
    font, name = run[1], re.search(rb'<rFont val="([^"]*)', run[1])
    text = escape(formatting.in_font(unescape(run[2].decode()), name[1].decode() if name else None))
    if b"superscript" in font or b"subscript" in font:
        text = formatting.superscript(text) if b"superscript" in font else formatting.subscript(text, "")
    return (
        font
        + (formatting.strikethrough(text) if re.search(rb'<strike(?! val="[0f])', font) else text).encode()
    )
