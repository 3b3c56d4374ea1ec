"""Rebuilding paragraphs and tables from a PDF page's printed lines, and adding its fields and comments."""

import re
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from qcfuse.rag.readers import formatting
from qcfuse.rag.readers.formatting import Cell, table_lines

_BULLET = r"[•◦▪■●○‣·*\u2013\u2014☐☒\ue000-\uf8ff-]|\(?(\d{1,3}|[a-z]|[ivx]+)[.)]|\d+(\.\d+)+\.?|\[\d+\]"
_ITEM = re.compile(rf"({_BULLET})(\s|$)")
_SENTENCE_END = re.compile(r"[.!?:。\uff01\uff1f][\"'”\u2019)\]]*$")
_VALUE = re.compile(r"\| \W*(?!(19|20)\d\d\b)\d")
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_COMPOUND = re.compile(r"self|well|non|half|cross|(twen|thir|for|fif|six|seven|eigh|nine)ty|.*\d|\w")
_INDENT = 6  # In points.
WORD = re.compile(r"\w+(?:-\w+)*")


@dataclass
class Piece:
    """A run of words on a line, with no wide gap between them."""

    text: str
    left: float
    right: float


@dataclass
class Line:
    """A printed line, with its font size."""

    pieces: list[Piece]
    baseline: float
    size: float

    @property
    def text(self) -> str:
        return " ".join(piece.text.strip() for piece in self.pieces)

    @property
    def width(self) -> float:
        return self.pieces[-1].right - self.pieces[0].left

    @property
    def is_row(self) -> bool:
        return len(self.pieces) > 1 + bool(_ITEM.fullmatch(self.pieces[0].text.strip()))


def page_text(lines: list[Line], words: Container[str]) -> tuple[str, frozenset[str]]:
    """A page's text, and the headers of its tables. `words` are the whole document's, in lower case."""
    parts, headers, lines = [], set(), _by_columns(lines)
    tabled = {id(line) for pair in pairwise(lines) if pair[0].is_row and pair[1].is_row for line in pair}
    for is_table, group in groupby(lines, key=lambda line: id(line) in tabled):
        run = list(group)
        if is_table:
            header, rows = table_lines(_cells(run))
            if not _VALUE.search(header):  # With numbers, it is a row of a table that began earlier.
                headers.add(header)
            parts.append("\n".join(rows))
        else:
            parts += [_unwrapped(block, words) for block in _blocks(run)]
    return "\n\n".join(parts), frozenset(headers)


def _by_columns(lines: list[Line]) -> list[Line]:
    """Put columns of prose in reading order. Some programs print a line of each column in turn."""
    starts = Counter(round(piece.left / _INDENT) for line in lines for piece in line.pieces)
    edges = [start for start, _ in starts.most_common(4) if start > min(starts) + 4]
    if not edges:
        return lines
    edge, ordered = (edges[0] - 1) * _INDENT, list[Line]()
    for _, group in groupby(lines, lambda line: any(p.left < edge < p.right - _INDENT for p in line.pieces)):
        run = list(group)
        sides = [
            [
                replace(line, pieces=pieces)
                for line in run
                if (pieces := [p for p in line.pieces if (p.left < edge) == left])
            ]
            for left in (True, False)
        ]
        switches = len(list(groupby(piece.left < edge for line in run for piece in line.pieces)))
        interleaved = switches > 4 and all(map(_is_prose, sides))
        ordered += [*_by_columns(sides[0]), *_by_columns(sides[1])] if interleaved else run
    return ordered


def _is_prose(lines: list[Line]) -> bool:
    """Whether most lines fill the column and end in mid-sentence, which table cells do not."""
    pieces = [piece for line in lines for piece in line.pieces]
    wide = max(0.7 * max(piece.right - piece.left for piece in pieces), 9 * lines[0].size)
    full = sum(piece.right - piece.left > wide and not _SENTENCE_END.search(piece.text) for piece in pieces)
    return 2 * full > len(pieces) and any(
        re.search(r"[^\s\d][.!?,](\s|$)|。", piece.text) for piece in pieces
    )


def _cells(rows: list[Line]) -> list[list[Cell]]:
    """Assign each piece to the column that it lies under, so that an empty cell shifts no value."""
    columns = max(rows, key=lambda row: len(row.pieces)).pieces
    table = []
    for row in rows:
        texts = [""] * len(columns)
        for index, piece in enumerate(row.pieces):
            overlaps = [min(piece.right, col.right) - max(piece.left, col.left) for col in columns]
            target = index if len(row.pieces) == len(columns) else overlaps.index(max(overlaps))
            texts[target] += f" {piece.text}"
        table.append([Cell(" ".join(text.split())) for text in texts])
    return table


def _blocks(lines: list[Line]) -> Iterator[list[Line]]:
    """Group lines into blocks that have one font size and no unusually large gap between lines."""
    drops = sorted(drop for above, below in pairwise(lines) if (drop := _line_gap(above, below)) > 0.8)
    usual = min(drops[len(drops) // 4], 2.5) if drops else 1.2
    block = lines[:1]
    for above, below in pairwise(lines):
        # A sentence can run on across any gap, even into the next column.
        runs_on = below.text[0].islower() and not _SENTENCE_END.search(above.text)
        if not 0.87 < above.size / below.size < 1.15 or not (
            runs_on or 0 < _line_gap(above, below) < 1.3 * usual
        ):
            yield block
            block = []
        block.append(below)
    yield block


def _line_gap(above: Line, below: Line) -> float:
    return (above.baseline - below.baseline) / above.size


def _unwrapped(block: list[Line], words: Container[str]) -> str:
    """Join a block's lines, dropping each break that is there only because the next word did not fit."""
    widest = max(line.width for line in block)
    is_prose = any(re.search(r"[^\s\d][.!?](\s|$)|。", line.text) for line in block)
    is_prose &= 2 * sum(bool(_SENTENCE_END.search(line.text)) for line in block[:-1]) <= len(block)
    parts = [block[0].text]
    for above, below in pairwise(block):
        end, start = above.text, below.text
        full = above.width > widest * (0.5 if start[0].islower() else 0.75) and above.width > 8 * above.size
        wraps = is_prose or (start[0].islower() and above.width > 25 * above.size)
        item = _ITEM.match(start) and (
            _SENTENCE_END.search(end) or not start[0].isdigit() or _ITEM.match(end)
        )
        if re.search(r"\w[-\xad\u2010]$", end) and start[0].isalnum():
            parts[-1] = parts[-1][:-1] + "-" * (end[-1] != "\xad" and _is_compound(end[:-1], start, words))
        elif wraps and full and not item and not (_SENTENCE_END.search(end) and above.width < 0.9 * widest):
            parts.append("" if _UNSPACED.match(end[-1]) and _UNSPACED.match(start) else " ")
        else:
            parts.append("\n")
        parts.append(start)
    return "".join(parts)


def _is_compound(end: str, start: str, words: Container[str]) -> bool:
    """Whether a hyphen at the end of a line belongs to the word, going by the rest of the document."""
    head, tail = WORD.findall(end)[-1], WORD.findall(start)[0]
    if (known := f"{head}-{tail}".lower() in words) or (head + tail).lower() in words:
        return known
    if "-" in head + tail or not (tail[0].islower() or (head + tail).isupper()) or not tail[0].isalpha():
        return True
    halves = (head.lower(), tail.lower())
    both_words = all(len(half) > 3 and half in words and half not in ("over", "under") for half in halves)
    return both_words or bool(_COMPOUND.fullmatch(halves[0]))


def add_fields(lines: list[Line], page: Any) -> None:
    """Insert the filled form fields and comments of a pypdf `page`, which its text layer lacks."""
    for name, box, text in _fields(page):
        _insert_field(lines, name, box, text)


def _fields(page: Any) -> Iterator[tuple[str, list[float], str]]:
    """The name, bounding box and text of each filled field and comment."""
    for reference in page.annotations or ():
        note = reference.get_object()
        if not hasattr(note, "keys") or "/Rect" not in note:
            continue
        kind, name = note.get_inherited("/FT"), note.get_inherited("/TU") or note.get_inherited("/T") or ""
        value = note.get_inherited("/V") or ""
        if (
            kind == "/Btn" and not int(note.get_inherited("/Ff", 0)) & 1 << 16
        ):  # That flag marks a push button.
            value = formatting.checkbox((note.get("/AS") or value) not in ("", "/Off"))
        elif kind not in ("/Tx", "/Ch"):
            if note.get("/Subtype") in ("/Link", "/Popup", "/Widget") or not note.get("/Contents"):
                continue
            prefix = "" if note.get("/Subtype") == "/FreeText" else "Comment: "
            name, value = "", f"{prefix}{note['/Contents']}"
        if text := " ".join((", ".join(map(str, value)) if isinstance(value, list) else str(value)).split()):
            yield str(name), [float(edge.get_object()) for edge in note["/Rect"]], text


def _insert_field(lines: list[Line], name: str, box: list[float], text: str) -> None:
    """Put a field's text beside the nearest words on its line, or else on a new line with its name."""
    (left, right), (low, high) = sorted(box[::2]), sorted(box[1::2])
    beside = [piece for line in lines if low - 3 <= line.baseline <= high for piece in line.pieces]
    if not beside:
        position = next((index for index, line in enumerate(lines) if line.baseline < low), len(lines))
        lines.insert(position, Line([Piece(f"{name}: {text}" if name else text, left, left)], low, 10))
        return
    if text not in "☒☐":  # A value follows its label, but a tick box may be on either side.
        beside = [piece for piece in beside if piece.left < left] or beside
    piece = min(beside, key=lambda piece: max(piece.left - right, left - piece.right))
    piece.text = f"{piece.text} {text}" if piece.left < left else f"{text} {piece.text}"
