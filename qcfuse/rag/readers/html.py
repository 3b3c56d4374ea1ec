"""Reading web pages. An element whose formatting carries meaning is replaced by text that says the same."""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse.rag.files import (
    MAX_CARRIED_STYLES,
    MAX_OPEN_TABLES,
    MAX_OPEN_TAGS,
    Section,
    Warn,
    check_cells,
    decode,
    normalise_text,
)
from qcfuse.rag.readers import formatting
from qcfuse.rag.readers.formatting import Cell, table_lines

_TAG = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1|\Z)|<(/?)([a-z][^\s/<>]*)[^<>]*", re.S | re.I
)
_STYLES = {"b", "big", "code", "em", "font", "i", "s", "small", "strike", "strong", "tt", "u"}
_CLOSED_BY_NEXT = {"p", "li", "dt", "dd", "td", "th", "tr", "option"}
_BLOCKS = {*_CLOSED_BY_NEXT, "div", "blockquote", "center", "section", "h1", "h2", "h3", "h4", "h5", "h6"}
_NEVER_OPEN = {"a", "area", "br", "col", "hr", "img", "input", "link", "meta", "source", "tbody", "wbr"}


def check_nesting(markup: str) -> None:
    """Refuse HTML that would take the parser minutes or gigabytes, before the parser sees it.

    Parsing time grows with the square of the depth, and an unclosed style tag is copied into every later
    block.
    """
    blocks: Counter[str] = Counter()
    spans: Counter[str] = Counter()
    styles: dict[str, str] = {}  # The name of each unclosed style, by its whole tag.
    carried = 0
    for tag in _TAG.finditer(markup):
        name, closes = (tag[3] or "").lower(), bool(tag[2])
        if name in _CLOSED_BY_NEXT:
            spans.clear()
            styles = {} if name in ("td", "th") else styles
        elif name and name not in _NEVER_OPEN and (name == "div" or not tag[0].endswith("/")):
            unclosed = spans if name in _STYLES or name == "span" else blocks
            if (count := unclosed.pop(name, 0) + (-1 if closes else 1)) > 0:
                unclosed[name] = count
        if name in _STYLES and closes:
            styles.pop(next((key for key in reversed(styles) if styles[key] == name), ""), None)
        elif name in _STYLES:
            styles[tag[0]] = name
        elif name in _BLOCKS and not closes:
            carried += len(styles)
        if blocks.total() + spans.total() > MAX_OPEN_TAGS or blocks["table"] > MAX_OPEN_TABLES:
            raise DocumentError(
                f"it nests past the limit of {MAX_OPEN_TAGS:,} tags or {MAX_OPEN_TABLES} tables; close them"
            )
        if carried > MAX_CARRIED_STYLES:
            raise DocumentError(
                f"its unclosed tags, such as <font>, reach past the limit of {MAX_CARRIED_STYLES:,} blocks; "
                "close them"
            )


_NOT_CONTENT = (
    "script, style, template, noscript, nav, svg, iframe, title, rp, datalist, del:has(+ ins), annotation, "
    "annotation-xml, .katex-html"
)
_PARAGRAPHS = {
    *("p", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "blockquote", "ul", "ol", "dl", "table", "hr"),
    *("article", "aside", "footer", "header", "main", "section", "figure", "form", "details", "address"),
    *("center", "dialog", "dir", "fieldset", "hgroup", "listing", "menu", "plaintext", "search", "xmp"),
}
_LINES = {"br", "div", "li", "tr", "td", "th", "dt", "dd", "caption", "figcaption", "summary", "legend"}
"""These and `_PARAGRAPHS` are all the tags that the HTML standard renders as blocks."""
_INLINE_BOXES = {"button", "label", "marquee", "meter", "progress", "select", "textarea"}
_PREFORMATTED = {"pre", "listing", "plaintext", "xmp"}
_FORMULAS = {"mfrac": "{0}/{1}", "msup": "{0}^{1}", "msub": "{0}_{1}", "msubsup": "{0}_{1}^{2} "}
_FORMULAS |= {"mroot": "{0}^(1/{1})", "munder": "{0}_{1} ", "munderover": "{0}_{1}^{2} "}
_ROWS = {"tr", "thead", "tbody", "tfoot"}
_INLINE = {
    *("span", "a", "b", "i", "u", "s", "em", "strong", "small", "font"),
    *("sup", "sub", "del", "mark", "code", "label"),
}
_CONDITIONAL = re.compile(r"/\*.*?\*/|@[^{}@]*+\{(?:[^{}]*+\{[^{}]*+\})*+[^{}]*+\}", re.DOTALL)
_RULE = re.compile(r"(?:^|(?<=[};]))([\w\s.#>,-]++)\{([^{}]*+)")
_MEANINGFUL = re.compile("line-through|vertical-align|display|visibility|float|Symbol|margin|padding")
_HIDDEN = re.compile(r"display:none|visibility:hidden")
_BOX = re.compile(r"display:(block|flex|grid|table|list-item)|float:(left|right)")
_HOLDS_BOXES = re.compile(r"(display:|\s(d-)?)(inline-)?(flex|grid)(?![\w-])")
_SPACED = re.compile(r"display:inline-|(margin|padding)(-left|-right)?:[^;]*[1-9]")
_MAX_RULES, _MAX_RULE_CHARS = 2000, 1000
_MAX_CELL_CHARS = 400  # A longer cell that holds a table or a heading shows that its table is page layout.

# Placeholders in the tree for the breaks between blocks, and for white space that must not be collapsed.
_LINE, _PARAGRAPH = "\u2028", "\u2029"
_KEEP, _RESTORE = str.maketrans(" \t\n", "\xa0\x1f\x1e"), str.maketrans("\x1f\x1e", "\t\n")


def read_html(data: bytes, warn: Warn) -> list[Section]:
    markup = decode(data, warn, any_encoding=True)
    check_nesting(markup)
    return [parse_html(markup)]


def parse_html(markup: str) -> Section:
    from selectolax.lexbor import LexborHTMLParser, SelectolaxError

    page = LexborHTMLParser(markup)
    if (body := page.body) is None:
        return Section("")
    sheets = _CONDITIONAL.sub("", "".join(style.text() for style in page.css("style")))
    rules = [rule for rule in _RULE.findall(sheets) if _MEANINGFUL.search(rule[1])][-_MAX_RULES:]
    for selector, declarations in reversed(rules):  # A later rule wins, and an inline style wins over all.
        with suppress(SelectolaxError):
            for node in body.css(selector):
                node.attrs["style"] = f"{declarations[:_MAX_RULE_CHARS]};{_style(node)}"
    for cell in body.css("tr[style*=line-through] > *"):
        cell.attrs["style"] = "line-through"
    for node in reversed(body.css(_NOT_CONTENT)):
        node.decompose()
    check_cells(sum(_columns(cell) for cell in body.css("td, th")))
    for node in body.css("ol"):
        _number_items(node)
    headers: set[str] = set()
    for node in reversed(body.css("*")):  # Inner elements come first.
        if gap := _PARAGRAPH if node.tag in _PARAGRAPHS else _LINE if node.tag in _LINES else _gap(node):
            node.insert_before(gap)
            node.insert_after(gap)
        if (text := _table(node, headers) if node.tag == "table" else _replacement(node)) is not None:
            _set_text(node, text)
    text = _text(body)
    title = next(filter(None, (_line(page.css_first(name)) for name in ("head > title", "h1"))), None)
    text = text.removeprefix(f"{title}\n") if title and text != title else text
    return Section(text, title, headers=frozenset(headers))


def _style(node: Any) -> str:
    """An element's style declarations, without those that a later one overrules."""
    rules = (node.attributes.get("style") or "").replace(" ", "").lower().split(";")
    return ";".join({rule.partition(":")[0].strip(): rule.strip() for rule in rules}.values())


def _gap(node: Any) -> str:
    """The separator to put around an inline element that is laid out as a box."""
    if _BOX.search(style := _style(node)) or _HOLDS_BOXES.search(
        f"{_style(node.parent)} {node.parent.attributes.get('class')}"
    ):
        return _LINE
    return " " if node.tag in _INLINE_BOXES or _SPACED.search(style) else ""


def _set_text(node: Any, text: str) -> None:
    for child in list(node.iter(include_text=True)):
        child.decompose()
    node.insert_child(text)


def _text(node: Any) -> str:
    text = re.sub(r"[ \t\n\r\f]+", " ", node.text())
    text = re.sub(" ?[\u2028\u2029][ \u2028\u2029]*", lambda gap: "\n" * (1 + (_PARAGRAPH in gap[0])), text)
    return text.strip(" \n").translate(_RESTORE)


def _line(node: Any) -> str:
    return " ".join(normalise_text(_text(node)).split()) if node else ""


def _replacement(node: Any) -> str | None:
    """The text that replaces an element whose plain text would mislead, or None to leave it alone."""
    tag, attributes = node.tag, node.attributes
    style = "" if tag in _ROWS else _style(node)
    if tag in _INLINE and ("hidden" in attributes or _HIDDEN.search(style)):
        return ""
    if font := attributes.get("face") or next(iter(re.findall(r"font-family:\W?(\w+)", style)), None):
        for text in [child for child in node.iter(include_text=True) if child.tag == "-text"]:
            text.replace_with(formatting.in_font(text.text(), font))
    if tag == "sup" or "vertical-align:super" in style:
        note = node.css_first("a[href]") and node.text().strip().isdigit()
        return f"[{node.text().strip()}]" if note else formatting.superscript(node.text())
    if tag == "sub" or "vertical-align:sub" in style:
        return formatting.subscript(node.text(), (node.prev and node.prev.text()) or "")
    if tag in ("del", "s", "strike") or "line-through" in style:
        return "".join(map(formatting.strikethrough, re.split("([\u2028\u2029]+)", node.text())))
    if tag in _PREFORMATTED:
        return node.text().replace(_LINE * 2, "\n").translate(_KEEP)
    if tag == "input":
        kind = (attributes.get("type") or "").lower()
        if kind in ("checkbox", "radio"):
            return f" {formatting.checkbox('checked' in attributes)} "
        return "" if kind in ("hidden", "password", "submit") else f" {attributes.get('value') or ''} "
    if tag == "option":
        return f"{_LINE}{formatting.checkbox(True) if 'selected' in attributes else ''} {node.text()}{_LINE}"
    if tag == "img":
        return f" {alt} " if (alt := attributes.get("alt")) else ""
    if tag == "rt":
        return f"({node.text()})"
    return _formula(node) if tag == "math" else None


def _formula(math: Any) -> str:
    for node in reversed(math.css(", ".join([*_FORMULAS, "msqrt", "mtd", "mtr"]))):
        parts = ["".join(part.text().split()) for part in node.iter()]
        form = {"msqrt": "√{0}", "mtd": "{0},", "mtr": "{0};"}.get(node.tag)
        _set_text(
            node,
            formatting.fill_formula(form, ["".join(parts)])
            if form
            else formatting.fill_formula(_FORMULAS[node.tag], parts),
        )
    return math.text()


def _number_items(ordered: Any) -> None:
    attributes, items = ordered.attributes, [item for item in ordered.iter() if item.tag == "li"]
    if re.search("list-style(-type)?:none", _style(ordered)):
        return
    step = -1 if "reversed" in attributes else 1
    number = _integer(ordered, "start", len(items) if step < 0 else 1)
    for item in items:
        number = _integer(item, "value", number)
        nodes = item.traverse(include_text=True)
        if first := next((node for node in nodes if node.tag == "-text" and node.text().strip()), None):
            first.insert_before(f"{formatting.numeral(number, attributes.get('type') or '1')}. ")
        number += step


def _table(table: Any, headers: set[str]) -> str | None:
    """Render a table and add its header to `headers`. Returns None if it only lays out the page."""
    if table.css_first("h1"):
        return None
    groups = sorted(table.iter(), key=lambda group: {"thead": 0, "tfoot": 2}.get(group.tag, 1))
    rows = []
    for group in groups:
        group_rows = [row for row in group.iter() if row.tag == "tr"]
        for number, row in enumerate(group_rows):
            nodes = [node for node in row.iter() if node.tag in ("td", "th")]
            if any(node.css_first("table, h2") and len(_line(node)) > _MAX_CELL_CHARS for node in nodes):
                return None
            left = len(group_rows) - number  # A cell never reaches past its group of rows.
            rows.append([_cell(node, left, group.tag == "thead") for node in nodes])
    if max(map(len, rows), default=0) < 2:
        return None
    header, lines = table_lines(rows)
    headers.add(header)
    return _LINE.join([*(_line(group) for group in groups if group.tag == "caption"), *lines])


def _cell(node: Any, rows_left: int, in_head: bool) -> Cell:
    rows = min(max(_integer(node, "rowspan", 1), 0) or rows_left, rows_left)
    return Cell(_line(node), _columns(node), rows, in_head or node.tag == "th")


def _columns(node: Any) -> int:
    return min(max(_integer(node, "colspan", 1), 1), 1000)  # As in browsers.


def _integer(node: Any, name: str, default: int) -> int:
    found = re.match(r"\s*-?\d{1,9}", node.attributes.get(name) or "")
    return int(found[0]) if found else default
