"""What Word, PowerPoint and Excel files share: the archive, formulas, charts and diagrams."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

from qcfuse.corpus.limits import check_unpacked_size
from qcfuse.corpus.readers import marks
from qcfuse.corpus.text import Warn
from qcfuse.errors import DocumentError

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_LARGE_PICTURE = 1_828_800**2  # Two inches square, in Office's units: more than a logo.
_FORMULAS = {
    "f": ("{0}/{1}", "num", "den"),
    "sSup": ("{0}^{1}", "e", "sup"),
    "sSub": ("{0}_{1}", "e", "sub"),
    "sSubSup": ("{0}_{1}^{2}", "e", "sub", "sup"),
    "sPre": ("_{0}^{1} {2}", "sub", "sup", "e"),
    "limLow": ("{0}_{1} ", "e", "lim"),
    "limUpp": ("{0}^{1} ", "e", "lim"),
    "func": ("{0} {1}", "fName", "e"),
    "bar": ("bar {0}", "e"),
}


@contextmanager
def unpacked(data: bytes, extension: str, kind: str) -> Iterator[dict[str, bytes]]:
    """The archive's parts, with pictures and attachments emptied. An error while it is open means damage."""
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


def formula(element: Any) -> str:
    """An equation as it would be typed, such as (a+b)/2."""
    name = name_of(element)
    if name == "t":
        return element.text or ""
    parts = [(name_of(child), formula(child)) for child in element if name_of(child) != "del"]
    part, items = dict(parts), [text for key, text in parts if key in ("e", "mr")]
    if name in _FORMULAS:
        form, *keys = _FORMULAS[name]
        return marks.filled(form, [part.get(key, "") for key in keys])
    if name == "rad":
        return marks.filled("{0}^(1/{1})" if part.get("deg") else "√{0}", [part["e"], part.get("deg", "")])
    if name == "nary":
        ends = [
            mark + marks.grouped(part[key]) for mark, key in (("_", "sub"), ("^", "sup")) if part.get(key)
        ]
        return f"{value(element, 'naryPr/chr') or '∫'}{''.join(ends)} {part['e']}"
    if name == "d":
        signs = {key: value(element, f"dPr/{key}") for key in ("begChr", "sepChr", "endChr")}
        start, between, end = (
            usual if sign is None else sign for sign, usual in zip(signs.values(), "(|)", strict=True)
        )
        return start + between.join(items) + end
    if name == "acc":
        return part["e"] + (value(element, "accPr/chr") or "\u0302")
    return (
        {"m": "; ", "eqArr": "; ", "mr": ", "}.get(name, "").join(items)
        if len(items) > 1
        else "".join(text for _, text in parts)
    )


def figure(xml: bytes) -> str:
    """As HTML, the words of a diagram, or the words and values of a chart."""
    root = parse(xml)
    lines = ["".join(text.text or "" for text in line.iter("{*}t")) for line in root.iter("{*}p")]
    for series in root.iter("{*}ser"):
        names, values = _points(series, "cat", "xVal"), _points(series, "val", "yVal")
        points = ", ".join(f"{names.get(index, '')} = {text}".lstrip(" =") for index, text in values.items())
        lines.append(f"{series.findtext('{*}tx//{*}v') or 'Values'}: {points}")
    return f"<p>{'<br>'.join(map(escape, lines))}</p>"


def _points(series: Any, *axes: str) -> dict[str, str]:
    points = [point for axis in axes for point in series.iterfind(f"{{*}}{axis}//{{*}}pt")]
    return {point.get("idx"): point.findtext("{*}v") or "" for point in points}


def has_large_picture(root: Any) -> bool:
    sizes = root.iterfind(".//{*}pic/{*}spPr/{*}xfrm/{*}ext")
    return any(int(size.get("cx", 0)) * int(size.get("cy", 0)) >= _LARGE_PICTURE for size in sizes)


def warn_of(warn: Warn, lost: dict[str, Any]) -> None:
    if names := [name for name, present in lost.items() if present]:
        warn(f"these were not read: {', '.join(names)}")
