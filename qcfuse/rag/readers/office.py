"""Helpers for Word, PowerPoint and Excel files: the zip archive, its XML, and conversion by Anydoc."""

import io
import posixpath
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any
from urllib.parse import unquote

from qcfuse.errors import DocumentError
from qcfuse.rag.files import Warn, check_unpacked_size
from qcfuse.rag.readers import formatting

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_LARGE_PICTURE = 1_828_800**2  # Two inches square, in Office's units: more than a logo.
_RAISED, _LOWERED = "\ufdd1\ufdd2", "\ufdd3\ufdd4"
_TAGS = str.maketrans(dict(zip(_RAISED + _LOWERED, ("<sup>", "</sup>", "<sub>", "</sub>"), strict=True)))
_STYLES = {"lower_alpha": "a", "upper_alpha": "A", "lower_roman": "i", "upper_roman": "I"}


@contextmanager
def unpacked(data: bytes, extension: str, kind: str) -> Iterator[dict[str, bytes]]:
    """Yield the archive's parts, with media emptied. An error within the block is reported as damage."""
    if data.startswith(_COMPOUND_FILE):
        raise DocumentError(
            f"it is encrypted, or an old {extension[:-1]} file; save it as {extension} with no password"
        )
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:  # It never unpacks more than a member declares.
            parts = dict.fromkeys(archive.namelist(), b"")
            wanted = [name for name in parts if "/media/" not in name and "/embeddings/" not in name]
            check_unpacked_size(sum(archive.getinfo(name).file_size for name in wanted))
            parts.update((name, archive.read(name)) for name in wanted)
        yield parts
    except (DocumentError, ImportError):
        raise
    except Exception as error:  # Zip, zlib, XML and the converters have no common base.
        raise DocumentError(
            f"it is damaged, or not {kind} ({type(error).__name__}); save it again as {extension}"
        ) from error


def unpacked_size(part: bytes) -> int:
    """The size of a part, or of its contents if it is an archive itself."""
    if not zipfile.is_zipfile(file := io.BytesIO(part)):
        return len(part)
    return sum(member.file_size for member in zipfile.ZipFile(file).infolist())


def packed(parts: dict[str, bytes]) -> io.BytesIO:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return file


def parse(xml: bytes) -> Any:
    from lxml import etree

    return etree.fromstring(
        xml, etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    )


def name_of(element: Any) -> str:
    return element.tag.rpartition("}")[2]


def value(element: Any, path: str = ".", attribute: str = "val") -> Any:
    """An attribute of the element at `path`, or None. Names match in any namespace."""
    found = (
        None
        if element is None
        else element.find("/".join(p if p == "." else f"{{*}}{p}" for p in path.split("/")))
    )
    names = {} if found is None else {name.rpartition("}")[2]: text for name, text in found.attrib.items()}
    return names.get(attribute)


def related(parts: dict[str, bytes], name: str) -> dict[str, str]:
    """The parts that a part refers to, by the ids of its relationships."""
    folder, file = posixpath.split(name)
    links = parse(parts.get(f"{folder}/_rels/{file}.rels", b"<none/>"))
    paths = {link.get("Id"): posixpath.join("/", folder, unquote(link.get("Target", ""))) for link in links}
    return {key: target for key, path in paths.items() if (target := posixpath.normpath(path)[1:]) in parts}


def converted(parts: dict[str, bytes], kind: Any) -> Any:
    """Convert the parts to Anydoc's document model. This call never reaches Anydoc's hosted service."""
    import anydoc

    try:
        return anydoc.to_document(packed(parts).getvalue(), kind)
    except anydoc.ResourceLimitError as error:
        raise DocumentError(f"it is past a limit of the converter ({error}); split it") from error


def as_html(blocks: Iterable[Any]) -> str:
    return "".join(map(_block_html, blocks))


def _block_html(block: Any) -> str:
    if listing := block.list:
        items = []
        for number, item in enumerate(listing.items, listing.start):
            label = (
                ""
                if listing.marker == "bullet"
                else f"{formatting.numeral(number, _STYLES.get(listing.marker, '1'))}."
            )
            inner = as_html(item.blocks).removeprefix("<p>").replace("</p>", "", 1)
            items.append(f"<li>{escape(item.marker_label or label)} {inner}</li>")
        return f"<ul>{''.join(items)}</ul>"
    if block.table:
        rows = ([slot.cell for slot in row if slot.cell] for row in block.table.grid)
        cells = (
            (f"<td colspan={c.col_span} rowspan={c.row_span}>{as_html(c.blocks)}" for c in row)
            for row in rows
        )
        return f"<table>{''.join('<tr>' + ''.join(row) for row in cells)}</table>"
    tag = {"heading": f"h{block.level}", "code_block": "pre"}.get(block.kind, "p")
    return (
        f"<{tag}>{inline(block.content or ())}{escape(block.text or '')}</{tag}>{as_html(block.blocks or ())}"
    )


def inline(parts: Iterable[Any]) -> str:
    def shown(part: Any) -> str:
        text = escape(part.text or "") + inline(part.content or ())
        if part.style and part.style.strike:
            return f"<s>{text}</s>"
        others = {"math": f"${text}$", "line_break": "<br>", "checkbox": formatting.checkbox(part.checked)}
        return f"[{escape(part.note_id)}]" if part.note_id else others.get(part.kind, text)

    text = "".join(map(shown, parts))
    return text.replace(_RAISED[::-1], "").replace(_LOWERED[::-1], "").translate(_TAGS)


def mark(run: Any, font: str | None, rise: int) -> None:
    """Write into a run's text what Anydoc ignores: a symbol font, and a superscript or subscript."""
    for text in run.iterfind("{*}t"):
        ends = _RAISED if rise > 0 else _LOWERED if rise else ""
        text.text = ends[:1] + formatting.in_font(text.text or "", font) + ends[1:]


def has_unread_charts(parts: dict[str, bytes]) -> bool:
    """Whether there are charts that Anydoc skips: scatter, bubble, and kinds newer than 2016."""
    return any("chartEx" in name or b"yVal>" in xml for name, xml in parts.items() if "/charts/" in name)


def has_large_picture(root: Any) -> bool:
    sizes = root.iterfind(".//{*}pic/{*}spPr/{*}xfrm/{*}ext")
    return any(int(size.get("cx", 0)) * int(size.get("cy", 0)) >= _LARGE_PICTURE for size in sizes)


def warn_of(warn: Warn, lost: dict[str, Any]) -> None:
    if names := [name for name, present in lost.items() if present]:
        warn(f"these were not read: {', '.join(names)}")
