"""Excel workbooks, a section for each row, with values as the sheet shows them."""

import re
import warnings
from bisect import bisect
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import pairwise, zip_longest
from typing import Any

from qcfuse.corpus.limits import check_cells, check_unpacked_size
from qcfuse.corpus.readers import marks, office
from qcfuse.corpus.readers.table import Row, header_index, row_section
from qcfuse.corpus.text import Warn
from qcfuse.types import Passage

_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_NEVER_CALCULATED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^>]*>(?:[^<]*</f>)?(?:<v ?/>|<v></v>)?</c>')
_RUN = re.compile(rb"(<rPr>(?:<[^<>]*/>){1,20}</rPr><t(?: [^<>]*)?>)([^<]+)")
_DEFAULT_NAME = re.compile(r"(sheet|tabelle|feuil|hoja|foglio|planilha|blad|лист) ?\d*", re.IGNORECASE)
_NUMBER = re.compile(r"\W*\d[\d\W]*")
_LITERAL = r'(?:"[^"]*"|\[[^\]]*\]|[\\_*].|[^"\[\\_*#0?@/Ee])*'
_FORMAT = re.compile(rf"({_LITERAL})([#,]*0*(?<!,))(?:\.(0*)(#*))?({_LITERAL})")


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
            tables = list(_tables(_rows(sheet, xml[sheet.title])))
            for table in tables:
                start = header_index(table)
                above = " ".join(text for _, cells in table[:start] for text in cells if text)
                if above and len(tables) == 1:  # Of several tables, that is what tells them apart.
                    warn(
                        f"in {sheet.title}, row {table[start][0]} was taken for the header, "
                        "and the text above it is left out"
                    )
                title = (len(tables) > 1 and above) or name
                sections += [
                    replace(one, title=one.title or title, metadata={"sheet": sheet.title, **one.metadata})
                    for one in _sections(table[start:])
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


def _rows(sheet: Any, xml: bytes) -> list[Row]:
    """The rows that are not blank, from the first column that is used. A merged cell fills its places."""
    from openpyxl.utils import range_boundaries

    sheet.reset_dimensions()  # Some programs save the wrong ones.
    rows: dict[int, dict[int, str]] = {}
    count = size = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if row := {cell.column: text for cell in cells if cell.value is not None and (text := _shown(cell))}:
            rows[number] = row
            check_cells(count := count + max(row))
            check_unpacked_size(size := size + sum(map(len, row.values())))
    titles = {number for number, row in rows.items() if len(row) == 1}
    for reference in _MERGED.findall(xml):
        left, top, right, bottom = range_boundaries(reference.decode())
        if text := rows.get(top, {}).get(left, ""):
            check_cells(count := count + (area := (right - left + 1) * (bottom - top + 1)))
            check_unpacked_size(size := size + area * len(text))
            for number in range(top, bottom + 1):
                if number in rows and (top not in titles or left == right):
                    rows[number].update(dict.fromkeys(range(left, right + 1), text))
    used = sorted({column for row in rows.values() for column in row})
    return [
        (number, [row.get(at, "") for at in used[: bisect(used, max(row))]]) for number, row in rows.items()
    ]


def _tables(rows: list[Row]) -> Iterator[list[Row]]:
    """After a blank row, words above a column of numbers, or a wider row of words, begin another table."""
    table: list[Row] = []
    for (number, cells), following in zip_longest(rows, rows[1:]):
        if following and _is_names(cells) and len(last := _last_wide_rows(table)) == 2:
            end, before = last[0]
            titles = [row for row in table[-3:] if row[0] > end]
            numbers = any(_NUMBER.fullmatch(old) and new for old, new in zip(before, cells, strict=False))
            wider = len(cells) > max(len(before), len(table[0][1]), len(last[1][1]))
            if number - end > 1 + len(titles) and (numbers or wider) and not _is_names(following[1]):
                yield table[: len(table) - len(titles)]
                table = titles
        table.append((number, cells))
    if table:
        yield table


def _last_wide_rows(table: list[Row]) -> list[Row]:
    return [row for row in table[:-6:-1] if sum(map(bool, row[1])) > 1][:2]


def _is_names(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and not any(map(_NUMBER.fullmatch, cells))


def _sections(table: list[Row]) -> list[Passage]:
    (number, names), *rows = table
    labelled = len(names) == 2 and _NUMBER.fullmatch(names[1]) and not re.fullmatch(r"(19|20)\d\d", names[1])
    if not rows or labelled or max(len(cells) for _, cells in table) == 1:  # There is no header.
        return [Passage("\n".join(" | ".join(cells) for _, cells in table), metadata={"row": number})]
    merged = any(name and name == after for name, after in pairwise(names))
    if merged and rows[1:] and (_is_names(rows[0][1]) or rows[0][1][0] in ("", names[0])):
        pairs = zip_longest(names, rows.pop(0)[1], fillvalue="")  # A merged name groups those below it.
        names = [" ".join(dict.fromkeys(pair)) for pair in pairs]
    return [row_section(names, row) for row in rows if row[1] != names]


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        value = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removesuffix(":00")
    elif isinstance(value, datetime | time):
        value = str(value.replace(microsecond=0)).removesuffix(":00")
    elif isinstance(value, bool | date):
        value = str(value).upper()
    elif isinstance(value, int | float):
        value = _number(value, cell.number_format or "")
    text = str(value).replace("_x000D_", "").replace("\r\n", "\n").strip()
    return marks.struck(text) if cell.font.strike else text


def _marked(run: re.Match[bytes]) -> bytes:
    """A part of a cell's text that has its own font. Openpyxl's streaming reader drops the font."""
    font, text = run[1], run[2].decode()
    if b"superscript" in font or b"subscript" in font:
        text = marks.raised(text) if b"superscript" in font else marks.lowered(text, "")
    return font + (marks.struck(text) if re.search(rb'<strike(?! val="[0f])', font) else text).encode()


def _number(value: float, code: str) -> str:
    """With its format's percentage, unit, leading zeros and decimals. In any other format, in full."""
    form = _FORMAT.fullmatch(code.split(";")[0])
    if not form or not form[2]:
        return f"{value:.15g}"
    before, after = (
        re.sub(r'"([^"]*)"|\[\$([^\]-]*)[^\]]*\]|\\(.)|\[[^\]]*\]|[_*].', r"\1\2\3", form[at])
        for at in (1, 5)
    )
    if after.startswith(","):  # It is shown in thousands.
        return f"{value:.15g}"
    scale = 100 if "%" in re.sub(r'"[^"]*"|\\.', "", form[5]) else 1
    fixed, places = len(form[3] or ""), len((form[3] or "") + (form[4] or ""))
    exact = Decimal(f"{abs(value) * scale:.15g}").quantize(
        Decimal(10) ** -places, ROUND_HALF_UP, Context(999)
    )
    whole, _, part = f"{exact:{',' * (',' in form[2])}f}".partition(".")
    digits = f"{whole.zfill(form[2].count('0'))}.{part[:fixed]}{part[fixed:].rstrip('0')}".rstrip(".")
    return f"{'-' * (value < 0)}{before.lstrip()}{digits}{after}"
