"""Refusing HTML that would take its parser minutes or gigabytes, before the parser sees it."""

import re
from collections import Counter

from qcfuse.errors import DocumentError
from qcfuse.rag.limits import MAX_CARRIED_STYLES, MAX_OPEN_TABLES, MAX_OPEN_TAGS

_TAG = re.compile(
    r"<!--.*?(?:-->|\Z)|<(script|style)\b.*?(?:</\1|\Z)|<(/?)([a-z][^\s/<>]*)[^<>]*", re.S | re.I
)
_STYLES = {"b", "big", "code", "em", "font", "i", "s", "small", "strike", "strong", "tt", "u"}
_CLOSED_BY_NEXT = {"p", "li", "dt", "dd", "td", "th", "tr", "option"}
_BLOCKS = {*_CLOSED_BY_NEXT, "div", "blockquote", "center", "section", "h1", "h2", "h3", "h4", "h5", "h6"}
_NEVER_OPEN = {"a", "area", "br", "col", "hr", "img", "input", "link", "meta", "source", "tbody", "wbr"}


def check_nesting(markup: str) -> None:
    """Time grows with the square of the depth, and an unclosed style is copied into every later block."""
    blocks: Counter[str] = Counter()
    spans: Counter[str] = Counter()
    styles: dict[str, str] = {}  # The name of each unclosed one, by its whole tag.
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
