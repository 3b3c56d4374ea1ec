"""Reading PowerPoint files through Anydoc and HTML. Each slide becomes a section, in reading order."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, NamedTuple

from qcfuse.rag.files import Section, Warn
from qcfuse.rag.readers import office
from qcfuse.rag.readers.html import parse_html

_ACROSS, _DOWN = 0, 1
# Anydoc does not say where a slide ends, so this shape is appended to each slide to name it.
_END_MARKER = (
    '<sp xmlns="{}" xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main">'
    "<txBody><a:p><a:r><a:t>\ufdd0{}</a:t></a:r></a:p></txBody></sp>"
)
_SHAPES = ("sp", "grpSp", "graphicFrame", "pic", "AlternateContent")
_TITLES = ("title", "ctrTitle")
_INSET = 0.15
"""The share of a box that is trimmed from each side, since frames often overlap where their texts do not."""


class Box(NamedTuple):
    """The bounding box of a shape on a slide."""

    start: tuple[float, float]
    """The first corner: x in the direction of the writing, and y downwards."""
    end: tuple[float, float]
    number: int
    """The shape's index in the order of creation."""


def reading_order(boxes: Sequence[Box]) -> list[Box]:
    """Sort boxes by a recursive XY-cut. A grid is read along the axis where its boxes are closer."""
    (columns, gutter), (rows, leading) = _cut(boxes, _ACROSS), _cut(boxes, _DOWN)
    if len(rows) == len(columns) == 1:
        return sorted(boxes, key=lambda box: box.start[::-1])
    if len(columns) == 1:
        parts = _bands(rows)
    else:
        parts = columns if gutter > leading and not _is_table(rows) else rows
    return [box for part in parts for box in reading_order(part)]


def _cut(boxes: Sequence[Box], axis: int) -> tuple[list[list[Box]], float]:
    """Group the boxes by the empty strips along `axis`. Also returns the width of the widest strip."""
    first, *others = sorted(boxes, key=lambda box: box.start[axis])
    groups, edge, widest = [[first]], first.end[axis], 0.0
    for box in others:
        if box.start[axis] > edge:
            groups.append([])
            widest = max(widest, box.start[axis] - edge)
        groups[-1].append(box)
        edge = max(edge, box.end[axis])
    return groups, widest


def _bands(rows: list[list[Box]]) -> list[list[Box]]:
    """Merge neighbouring rows that share columns. A heading or footer that spans them stays apart."""
    bands = rows[:1]
    for row in rows[1:]:
        if all(len(_cut(boxes, _ACROSS)[0]) > 1 for boxes in (bands[-1], [*bands[-1], *row])):
            bands[-1] = [*bands[-1], *row]
        else:
            bands.append(row)
    return bands


def _is_table(rows: list[list[Box]]) -> bool:
    """Whether the boxes form a table, however wide its gaps: equal rows that were created row by row."""
    numbers = chain.from_iterable(sorted(box.number for box in row) for row in rows)
    return len(rows) > 2 and len(set(map(len, rows))) == 1 and all(a < b for a, b in pairwise(numbers))


def read_pptx(data: bytes, warn: Warn) -> list[Section]:
    from lxml import etree

    with office.unpacked(data, ".pptx", "a PowerPoint presentation") as parts:
        roots = {
            n: office.parse(parts[n]) for n in parts if re.fullmatch(r"ppt/(notesS|s)lides/[^/]+\.xml", n)
        }
        for name, root in roots.items():
            for run in root.iter("{*}r"):
                baseline = float((office.value(run, "rPr", "baseline") or "0").rstrip("%"))
                office.mark(run, office.value(run, "rPr/latin", "typeface"), round(baseline))
            if office.name_of(root) == "sld":
                _sort_shapes(root.find(".//{*}spTree"), _inherited_placeholders(parts, name))
                end = _END_MARKER.format(etree.QName(root).namespace, name)
                root.find(".//{*}spTree").append(office.parse(end.encode()))
            parts[name] = etree.tostring(root)
        slides: list[tuple[Any, list[Any]]] = []
        blocks: list[Any] = []
        for block in office.converted(parts, "pptx").blocks:
            if (text := office.inline(block.content or ())).startswith("\ufdd0"):
                slides.append((roots[text[1:]], blocks))
                blocks = []
            else:  # Notes come as a quotation, after their slide.
                (slides[-1][1] if block.kind == "block_quote" and slides else blocks).append(block)
        shown = {n: pair for n, pair in enumerate(slides, 1) if pair[0].get("show") not in ("0", "false")}
        pictured = [str(number) for number, (root, _) in shown.items() if office.has_large_picture(root)]
        lost = {
            f"pictures on slide {', '.join(pictured)}": pictured,
            "hidden slides": len(shown) < len(slides),
            "comments": any(name.startswith("ppt/comments/") for name in parts),
            "embedded files": any(root.find(".//{*}oleObj") is not None for root, _ in slides),
            "some charts": office.has_unread_charts(parts),
        }
        office.warn_of(warn, lost)
    pages = {number: office.as_html(body).replace("h2>", "h1>") for number, (_, body) in shown.items()}
    return [replace(parse_html(page), metadata={"slide": number}) for number, page in pages.items()]


def _inherited_placeholders(parts: dict[str, bytes], slide: str) -> list[Any]:
    """The placeholders of a slide's layout, and then those of its master."""
    placeholders, name = [], slide
    for kind in ("slideLayouts", "slideMasters"):
        if name := next((part for part in office.related(parts, name).values() if f"/{kind}/" in part), ""):
            placeholders += office.parse(parts[name]).iterfind(".//{*}ph/../../..")
    return placeholders


def _sort_shapes(tree: Any, inherited: list[Any]) -> None:
    """Reorder the shapes, which are stored back to front: the title first, the rest in reading order."""
    shapes = [shape for shape in tree if office.name_of(shape) in _SHAPES and _has_content(shape)]
    leftward = 2 * len(tree.findall(".//{*}pPr[@rtl='1']")) > len(tree.findall(".//{*}p"))
    boxes, unplaced = [], []
    for number, shape in enumerate(shapes):
        if office.name_of(shape) == "grpSp":
            _sort_shapes(shape, inherited)
        if _placeholder(shape, "type") in _TITLES:
            continue
        if (frame := _frame(shape, inherited)) is None:
            unplaced.append(shape)
            continue
        x, y = (float(office.value(frame, "off", name) or 0) for name in ("x", "y"))
        width, height = (float(office.value(frame, "ext", name) or 0) for name in ("cx", "cy"))
        x = -x - width if leftward else x
        start, end = ((x + share * width, y + share * height) for share in (_INSET, 1 - _INSET))
        boxes.append(Box(start, end, number))
    tree.extend([*(shapes[box.number] for box in (reading_order(boxes) if boxes else ())), *unplaced])


def _has_content(shape: Any) -> bool:
    """Whether a shape has text or a graphic. An empty backdrop would hide the gaps between boxes."""
    return bool("".join(shape.itertext()).strip()) or shape.find(".//{*}graphicData") is not None


def _placeholder(shape: Any, attribute: str) -> str | None:
    return office.value(shape.find("*/{*}nvPr/{*}ph"), ".", attribute)


def _frame(shape: Any, inherited: list[Any]) -> Any:
    """A shape's position and size. A placeholder that was never moved inherits its layout's or master's."""
    index, kind = _placeholder(shape, "idx"), _placeholder(shape, "type") or "body"
    alike = [other for other in inherited if index and _placeholder(other, "idx") == index][:1]
    alike += [other for other in inherited if index and _placeholder(other, "type") == kind]
    return next((frame for other in (shape, *alike) for frame in other.iter("{*}xfrm")), None)
