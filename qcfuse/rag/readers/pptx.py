"""PowerPoint presentations, a section for each slide, by way of Anydoc and HTML."""

import re
from dataclasses import replace
from typing import Any

from qcfuse.rag.readers import office
from qcfuse.rag.readers.html import parse_html
from qcfuse.rag.text import Section, Warn

# Anydoc does not say where a slide ends, so each gets a last shape that names it.
_END = (
    '<sp xmlns="{}" xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main">'
    "<txBody><a:p><a:r><a:t>\ufdd0{}</a:t></a:r></a:p></txBody></sp>"
)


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
                end = _END.format(etree.QName(root).namespace, name)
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
        shown = {n: own for n, own in enumerate(slides, 1) if own[0].get("show") not in ("0", "false")}
        pictured = [str(number) for number, (root, _) in shown.items() if office.has_large_picture(root)]
        lost = {
            f"pictures on slide {', '.join(pictured)}": pictured,
            "hidden slides": len(shown) < len(slides),
            "comments": any(name.startswith("ppt/comments/") for name in parts),
            "embedded files": any(root.find(".//{*}oleObj") is not None for root, _ in slides),
            "some charts": office.has_unread_charts(parts),
        }
        office.warn_of(warn, lost)
    pages = {number: office.as_html(own).replace("h2>", "h1>") for number, (_, own) in shown.items()}
    return [replace(parse_html(page), metadata={"slide": number}) for number, page in pages.items()]
