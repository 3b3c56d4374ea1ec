"""Reading Word files through Anydoc and HTML. What Anydoc would drop is first rewritten as plain text."""

import email.policy
import re
from dataclasses import replace
from functools import cache
from html import escape
from typing import Any

from qcfuse.rag.files import Section, Warn, check_unpacked_size, decode
from qcfuse.rag.readers import formatting, office
from qcfuse.rag.readers.html import parse_html, read_html

_OFF = ("0", "false", "off")
_PAGE_NUMBER = re.compile(r"(?:[\W\d]|page|of)*", re.IGNORECASE)
_WRAPPERS = ("sdt", "sdtContent", "customXml", "smartTag")
"""Content controls and similar tags, which may wrap runs, paragraphs, cells or rows."""
_IMPORT = re.compile("\ufdd0([0-9]+)\ufdd0")
"""The placeholder for an imported part, which holds the part's number."""


def read_docx(data: bytes, warn: Warn, *, is_import: bool = False) -> list[Section]:
    from lxml import etree

    with office.unpacked(data, ".docx", "a Word document") as parts:

        def named(pattern: str) -> list[str]:
            return [name for name in parts if re.fullmatch(rf"word/({pattern})\d*\.xml", name)]

        styles = office.parse(parts.get("word/styles.xml", b"<none/>"))
        roots = {name: office.parse(parts[name]) for name in named("document|footnotes|endnotes")}
        imported: list[Section] = []
        for name, root in roots.items():
            etree.strip_elements(root, "{*}sdtPr", "{*}sdtEndPr", "{*}customXmlPr", "{*}smartTagPr")
            etree.strip_tags(root, *(f"{{*}}{wrapper}" for wrapper in _WRAPPERS))
            _rewrite_formatting(root, styles)
            if not is_import:
                _mark_imports(root, parts, name, imported, warn)
            parts[name] = etree.tostring(root)
        document = office.converted(parts, "docx")
        markup = office.as_html(document.blocks)
        markup += "".join(
            f"<p>[{escape(note.id)}] {office.as_html(note.blocks)[3:]}" for note in document.notes
        )
        markup += _headers_and_footers([parts[name] for name in named("header|footer")])

        def holds(*tags: str) -> bool:
            return any(root.find(f".//{{*}}{tag}") is not None for root in roots.values() for tag in tags)

        lost = {
            "pictures": any(map(office.has_large_picture, roots.values())),
            "comments": holds("commentReference"),
            "embedded files": holds("OLEObject", "altChunk"),
            "some charts": office.has_unread_charts(parts),
        }
        office.warn_of(warn, lost)
        body = parse_html(markup)
        text = _IMPORT.sub(lambda found: imported[int(found[1])].text, body.text) if imported else body.text
    return [replace(body, text=text, headers=body.headers.union(*(part.headers for part in imported)))]


def _mark_imports(root: Any, parts: dict[str, bytes], name: str, imported: list[Section], warn: Warn) -> None:
    """Read the parts in other formats that report generators embed, and leave a placeholder for each."""
    targets, size = office.related(parts, name), 0
    for chunk in root.findall(".//{*}altChunk"):
        target = targets.get(office.value(chunk, ".", "id"), "")
        check_unpacked_size(size := size + office.unpacked_size(data := parts.get(target, b"")))
        if data and (section := _read_import(target.rpartition(".")[2].lower(), data, warn)):
            word = chunk.tag.removesuffix("altChunk")
            chunk.clear()
            chunk.tag = f"{word}p"
            chunk.append(run := chunk.makeelement(f"{word}r"))
            run.append(text := chunk.makeelement(f"{word}t"))
            text.text = f"\ufdd0{len(imported)}\ufdd0"
            imported.append(replace(section, text=f"{section.title or ''}\n\n{section.text}".strip()))


def _read_import(extension: str, data: bytes, warn: Warn) -> Section | None:
    import anydoc

    if (kind := anydoc.format_from_bytes(data)) == "docx":
        return read_docx(data, warn, is_import=True)[0]
    if kind == "rtf":
        return parse_html(office.as_html(anydoc.to_document(data, kind).blocks))
    if extension in ("mht", "mhtml"):
        page: Any = email.message_from_bytes(data, policy=email.policy.default).get_body(("html",))
        if page is None:
            return None
        data, charset = page.get_payload(decode=True), page.get_content_charset()
        return read_html(data.decode(charset, "replace").encode("utf-8-sig") if charset else data, warn)[0]
    if extension in ("htm", "html", "xhtml") or b"<html" in data[:1024].lower():
        return read_html(data, warn)[0]
    return Section(decode(data, warn)) if extension == "txt" else None


def _headers_and_footers(parts: list[bytes]) -> str:
    """The distinct lines of the page headers and footers as HTML, without page numbers."""
    paragraphs = (paragraph for xml in parts for paragraph in office.parse(xml).iter("{*}p"))
    lines = (
        "".join(node.text or " " for node in paragraph.iter("{*}t", "{*}tab")) for paragraph in paragraphs
    )
    return "".join(f"<p>{escape(line)}" for line in dict.fromkeys(lines) if not _PAGE_NUMBER.fullmatch(line))


def _rewrite_formatting(root: Any, styles: Any) -> None:
    """Rewrite as text what only formatting shows (symbols, superscripts), and drop hidden text."""
    by_id = {office.value(style, ".", "styleId"): style for style in styles.iterfind("{*}style")}
    word = root.tag[: root.tag.index("}") + 1]

    @cache
    def of_style(name: str | None, depth: int = 20) -> list[Any]:  # Styles can be based on each other.
        style = by_id.get(name) if depth else None
        return (
            []
            if style is None
            else [*style.iterfind("{*}rPr/*"), *of_style(office.value(style, "basedOn"), depth - 1)]
        )

    for run in list(root.iter(f"{word}r")):
        names = (
            office.value(run, "rPr/rStyle"),
            office.value(next(run.iterancestors(f"{word}p"), None), "pPr/pStyle"),
        )
        looks = [*run.iterfind(f"{word}rPr/*"), *of_style(names[0]), *of_style(names[1])]
        look = {office.name_of(setting): setting for setting in reversed(looks)}
        if "vanish" in look and office.value(look["vanish"]) not in _OFF:
            run.getparent().remove(run)
        alignment, shift = office.value(look.get("vertAlign")), office.value(look.get("position")) or ""
        lifted = re.fullmatch(r"[4-9]|\d\d", shift) and len(run.findtext(f"{word}t") or "") < 5
        rise = 1 if lifted or alignment == "superscript" else -(alignment == "subscript")
        office.mark(run, office.value(look.get("rFonts"), ".", "ascii"), rise)
    for element in list(root.iter(*(word + name for name in ("sym", "noBreakHyphen", "ruby", "fldChar")))):
        if text := _text_of(element):
            element.addprevious(spelled := root.makeelement(f"{word}t"))
            spelled.text = text
    for row in root.findall(f".//{word}tr/{word}trPr/{word}del/../.."):
        row.getparent().remove(row)


def _text_of(element: Any) -> str:
    """The text of a symbol, a non-breaking hyphen, a ruby annotation's base, or a form's menu or box."""
    if code := office.value(element, ".", "char"):
        return formatting.in_font(chr(int(code, 16)), office.value(element, ".", "font"))
    if choices := element.findall("{*}ffData/{*}ddList/{*}listEntry"):
        return office.value(choices[int(office.value(element, "ffData/ddList/result") or 0)])
    if states := element.xpath(
        "*/*[local-name()='checkBox']/*[local-name()='default' or local-name()='checked']"
    ):
        return formatting.checkbox(office.value(states[-1]) not in _OFF)
    return (
        "-"
        if element.tag.endswith("Hyphen")
        else "".join(element.xpath("*[local-name()='rubyBase']//text()"))
    )
