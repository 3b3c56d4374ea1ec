"""PowerPoint presentations, a section for each slide, by way of HTML."""

from dataclasses import replace
from html import escape
from typing import Any

from qcfuse.corpus.readers import marks, office
from qcfuse.corpus.readers.html import parse_html
from qcfuse.corpus.text import Section, Warn

_STYLES = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_FURNITURE = ("sldNum", "dt", "sldImg")


def read_pptx(data: bytes, warn: Warn) -> list[Section]:
    from pptx import Presentation

    with office.unpacked(data, ".pptx", "a PowerPoint presentation") as parts:
        slides = list(Presentation(office.packed(parts)).slides)
        shown = {
            number: slide
            for number, slide in enumerate(slides, 1)
            if slide.element.get("show") not in ("0", "false")
        }
        markup = {number: _slide(slide) for number, slide in shown.items()}
        pictured = [str(number) for number, slide in shown.items() if office.has_large_picture(slide.element)]
        lost = {
            f"pictures on slide {', '.join(pictured)}": pictured,
            "hidden slides": len(shown) < len(slides),
            "comments": any(name.startswith("ppt/comments/") for name in parts),
            "embedded files": any(slide.element.find(".//{*}oleObj") is not None for slide in slides),
            "some charts": any("chartEx" in name for name in parts),
        }
        office.warn_of(warn, lost)
    return [replace(parse_html(page), metadata={"slide": number}) for number, page in markup.items()]


def _slide(slide: Any) -> str:
    markup = _shapes(office.parse(slide.part.blob))
    for link in slide.part.rels.values():
        if link.reltype.endswith(("/chart", "/diagramData")) and not link.is_external:
            markup += office.figure(link.target_part.blob)
    return markup + (_shapes(office.parse(slide.notes_slide.part.blob)) if slide.has_notes_slide else "")


def _shapes(element: Any) -> str:
    name, role = office.name_of(element), office.value(element, "nvSpPr/nvPr/ph", "type")
    if name == "Fallback" or role in _FURNITURE:
        return ""
    if name == "txBody":
        return f"<p>{_paragraphs(element)}</p>"
    if name == "tc" and {element.get("hMerge"), element.get("vMerge")} & {"1", "true"}:
        return ""
    inner = "".join(map(_shapes, element))
    if name == "tc":
        return (
            f"<td colspan={int(element.get('gridSpan', 1))} rowspan={int(element.get('rowSpan', 1))}>{inner}"
        )
    if role in ("title", "ctrTitle"):
        return f"<h1>{inner}</h1>"
    return {"tbl": f"<table>{inner}</table>", "tr": f"<tr>{inner}"}.get(name, inner)


def _paragraphs(body: Any) -> str:
    lines: list[str] = []
    counts: dict[int, int] = {}
    for paragraph in body.iterfind("{*}p"):
        if not (line := "".join(map(_run, paragraph))):
            continue
        depth, style = (
            int(office.value(paragraph, "pPr", "lvl") or 0),
            office.value(paragraph, "pPr/buAutoNum", "type"),
        )
        counts = {at: count for at, count in counts.items() if at < depth + bool(style)}
        if style:
            counts[depth] = counts.get(depth, 0) + 1
            number = counts[depth] - 1 + int(office.value(paragraph, "pPr/buAutoNum", "startAt") or 1)
            line = f"{marks.numeral(number, _STYLES.get(style[:7], '1'))}. {line}"
        lines.append(line)
    return "<br>".join(lines)


def _run(run: Any) -> str:
    if office.name_of(run) == "br":
        return "<br>"
    text = escape(office.formula(run))  # Of a plain run, that is its text.
    if baseline := (office.value(run, "rPr", "baseline") or "").strip("0%"):
        text = f"<sub>{text}</sub>" if baseline.startswith("-") else f"<sup>{text}</sup>"
    return f"<s>{text}</s>" if office.value(run, "rPr", "strike") in ("sngStrike", "dblStrike") else text
