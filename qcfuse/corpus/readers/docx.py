"""Word documents, by way of HTML. What Mammoth would drop is first written into the document as text."""

import re
from copy import copy
from html import escape
from typing import Any

from qcfuse.corpus.readers import office
from qcfuse.corpus.readers.html import parse_html
from qcfuse.corpus.readers.numbering import Numbering
from qcfuse.corpus.text import Section, Warn

_LINK_BACK_FROM_NOTE = re.compile(r'<a href="#(?:foot|end)note-ref-[^"]*">↑</a>')
_LIST = re.compile("<ol>(?!<li id=)")  # But for that of the notes, its items have their numbers already.
_PAGE_NUMBER = re.compile(r"(?:[\W\d]|page|of)*", re.IGNORECASE)


def read_docx(data: bytes, warn: Warn) -> list[Section]:
    import mammoth
    from lxml import etree

    with office.unpacked(data, ".docx", "a Word document") as parts:

        def named(pattern: str) -> list[str]:
            return [name for name in parts if re.fullmatch(rf"word/({pattern})\d*\.xml", name)]

        lists, styles = (
            office.parse(parts.get(f"word/{name}.xml", b"<none/>")) for name in ("numbering", "styles")
        )
        numbering = Numbering(lists, styles)
        roots = {name: office.parse(parts[name]) for name in named("document|footnotes|endnotes")}
        for name, root in roots.items():
            _spell_out(root, numbering)
            _restyle(root, styles)
            parts[name] = etree.tostring(root)
        markup = mammoth.convert_to_html(
            office.packed(parts),
            style_map="p[style-name='Title'] => h1:fresh",
            include_embedded_style_map=False,
            convert_image=lambda image: [],
        ).value
        markup = _LIST.sub('<ol style="list-style: none">', _LINK_BACK_FROM_NOTE.sub("", markup))
        markup += "".join(office.figure(parts[name]) for name in named("charts/chart|diagrams/data"))
        markup += _margins([parts[name] for name in named("header|footer")])

        def holds(*tags: str) -> bool:
            return any(root.find(f".//{{*}}{tag}") is not None for root in roots.values() for tag in tags)

        lost = {
            "pictures": any(map(office.has_large_picture, roots.values())),
            "comments": holds("commentReference"),
            "embedded files": holds("OLEObject", "altChunk"),
            "some charts": named("charts/chartEx"),
        }
        office.warn_of(warn, lost)
    return [parse_html(markup)]


def _margins(parts: list[bytes]) -> str:
    """Each line of the pages' headers and footers once, less page numbers."""
    paragraphs = (paragraph for xml in parts for paragraph in office.parse(xml).iter("{*}p"))
    lines = ("".join(one.text or " " for one in paragraph.iter("{*}t", "{*}tab")) for paragraph in paragraphs)
    return "".join(f"<p>{escape(line)}" for line in dict.fromkeys(lines) if not _PAGE_NUMBER.fullmatch(line))


def _restyle(root: Any, styles: Any) -> None:
    """Text is also raised, lowered or struck by a style, or by shifting it."""
    by_id = {office.value(style, ".", "styleId"): style for style in styles.iterfind("{*}style")}
    word = root.tag[: root.tag.index("}") + 1]
    for look in root.findall(f".//{word}r/{word}rPr"):
        if (style := by_id.get(office.value(look, "rStyle"))) is not None:
            look.extend(map(copy, style.iter(f"{word}vertAlign", f"{word}strike")))
        shift = office.value(look, "position") or ""
        if re.fullmatch(r"[4-9]|\d\d", shift) and len(look.getparent().findtext(f"{word}t") or "") < 5:
            look.append(look.makeelement(f"{word}vertAlign", {f"{word}val": "superscript"}))


def _spell_out(root: Any, numbering: Numbering) -> None:
    from lxml import etree

    word = root.tag[: root.tag.index("}") + 1]

    def run(text: str) -> Any:
        element = etree.Element(f"{word}r")
        etree.SubElement(element, f"{word}t").text = text
        return element

    for choices in list(root.iter("{*}AlternateContent")):  # A text box is there twice, in two dialects.
        del choices[:-1]
    for drawing in list(root.iter(f"{word}drawing", f"{word}pict")):
        if (holder := next(drawing.iterancestors(f"{word}p"), None)) is not None:
            for text_box in reversed(list(drawing.iter(f"{word}txbxContent"))):
                holder.addnext(text_box)
    for equation in list(root.iter("{*}oMath")):
        if (parent := equation.getparent()) is not None:
            parent.replace(
                equation, run(office.formula(equation) + "\n" * (office.name_of(parent) == "oMathPara"))
            )
    for menu in root.findall(f".//{word}ddList"):
        choices = [office.value(entry) for entry in menu.iterfind(f"{word}listEntry")] or [""]
        next(menu.iterancestors(f"{word}r")).addprevious(run(choices[int(office.value(menu, "result") or 0)]))
    for paragraph in root.iter(f"{word}p"):
        deleted = paragraph.find(f"{word}pPr/{word}rPr/{word}del") is not None
        if not deleted and (label := numbering.next_label(paragraph)):
            paragraph.insert(1, run(f"{label} "))
    for skipped in root.findall(f".//{word}trPr/{word}gridBefore"):
        for _ in range(min(int(office.value(skipped)), 63)):  # Word's most columns.
            skipped.getparent().addnext(etree.Element(f"{word}tc"))
    for element in root.iter(f"{word}dstrike", f"{word}cr", f"{word}ptab", f"{word}br"):
        element.tag = word + {"dstrike": "strike", "ptab": "tab"}.get(office.name_of(element), "br")
        element.attrib.pop(f"{word}type", None)  # Or a page break would join two words.
    etree.strip_elements(root, f"{word}rt", f"{word}bookmarkStart")  # One between rows undoes their merging.
    wrappers = "AlternateContent Choice Fallback oMathPara fldSimple dir bdo ruby rubyBase"
    etree.strip_tags(root, *(f"{{*}}{name}" for name in wrappers.split()))
