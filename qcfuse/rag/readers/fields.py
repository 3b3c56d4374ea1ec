"""A PDF's filled form fields and comments, which are no part of its pages' text."""

from collections.abc import Iterator
from typing import Any

from qcfuse.rag.readers import marks
from qcfuse.rag.readers.layout import Line, Piece


def add_fields(lines: list[Line], page: Any) -> None:
    """`page` is pypdf's."""
    for name, box, text in _fields(page):
        _place(lines, name, box, text)


def _fields(page: Any) -> Iterator[tuple[str, list[float], str]]:
    """The name, place and text of each filled field and comment."""
    for reference in page.annotations or ():
        note = reference.get_object()
        if not hasattr(note, "keys") or "/Rect" not in note:
            continue
        kind, name = note.get_inherited("/FT"), note.get_inherited("/TU") or note.get_inherited("/T") or ""
        value = note.get_inherited("/V") or ""
        if kind == "/Btn" and not int(note.get_inherited("/Ff", 0)) & 1 << 16:  # It is no push button.
            value = marks.box((note.get("/AS") or value) not in ("", "/Off"))
        elif kind not in ("/Tx", "/Ch"):
            if note.get("/Subtype") in ("/Link", "/Popup", "/Widget") or not note.get("/Contents"):
                continue
            prefix = "" if note.get("/Subtype") == "/FreeText" else "Comment: "
            name, value = "", f"{prefix}{note['/Contents']}"
        if text := " ".join((", ".join(map(str, value)) if isinstance(value, list) else str(value)).split()):
            yield str(name), [float(edge.get_object()) for edge in note["/Rect"]], text


def _place(lines: list[Line], name: str, box: list[float], text: str) -> None:
    """Puts a field beside the words nearest to it on its line. With none there, its name says what it is."""
    (left, right), (low, high) = sorted(box[::2]), sorted(box[1::2])
    beside = [piece for line in lines if low - 3 <= line.baseline <= high for piece in line.pieces]
    if not beside:
        at = next((index for index, line in enumerate(lines) if line.baseline < low), len(lines))
        lines.insert(at, Line([Piece(f"{name}: {text}" if name else text, left, left)], low, 10))
        return
    if text not in "☒☐":  # A value follows its label, where a box may stand on either side.
        beside = [piece for piece in beside if piece.left < left] or beside
    piece = min(beside, key=lambda piece: max(piece.left - right, left - piece.right))
    piece.text = f"{piece.text} {text}" if piece.left < left else f"{text} {piece.text}"
