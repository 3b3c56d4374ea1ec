"""The text of a web page, with its paragraphs, lists and table rows kept apart."""

import re
from collections.abc import Iterator
from typing import Any

from qcfuse.corpus.text import Warn, decode
from qcfuse.types import Passage

_CHARSET = re.compile(rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_NOT_CONTENT = {"script", "style", "template", "noscript", "nav", "svg", "iframe", "title"}
_PARAGRAPHS = {
    *("p", "h1", "h2", "h3", "h4", "h5", "h6", "pre", "blockquote", "ul", "ol", "dl", "table", "hr"),
    *("article", "aside", "footer", "header", "main", "section", "figure", "form", "details", "address"),
}
_LINES = {"br", "div", "li", "tr", "dt", "dd", "caption", "figcaption", "summary", "option", "legend"}
_SPACES = re.compile(r"[ \t\n\r\f]+")

# The gaps between two pieces of text. Where several meet, the widest stands.
_GAPS = ("", " ", " | ", "\n", "\n\n")
_NONE, _SPACE, _CELL, _LINE, _PARAGRAPH = range(len(_GAPS))


def read_html(data: bytes, warn: Warn) -> list[Passage]:
    declared = _CHARSET.search(data[:4096])
    return [parse_html(decode(data, warn, declared[1].decode() if declared else None))]


def parse_html(markup: str) -> Passage:
    from selectolax.lexbor import LexborHTMLParser

    page = LexborHTMLParser(markup)
    text = _text(page.body)
    titles = (" ".join(_text(page.css_first(selector)).split()) for selector in ("head > title", "h1"))
    title = next(filter(None, titles), None)
    return Passage(text.removeprefix(f"{title}\n") if title and text != title else text, title)


def _text(root: Any) -> str:
    parts: list[str] = []
    gap = _NONE
    for piece in _pieces(root) if root else ():
        if isinstance(piece, int):
            gap = max(gap, piece)
        elif piece:
            parts += [_GAPS[gap] if parts else "", piece]
            gap = _NONE
    return "".join(parts)


def _pieces(root: Any) -> Iterator[str | int]:
    """Text and gaps in reading order. Not recursive, since unclosed tags nest without end."""
    stack: list[tuple[Any, bool, bool]] = [(root, False, False)]
    while stack:
        node, verbatim, in_cell = stack.pop()
        if isinstance(node, int):
            yield node
        elif node.tag == "-text" and verbatim:
            yield node.text()
        elif node.tag == "-text":
            for index, word in enumerate(_SPACES.split(node.text())):
                yield from (_SPACE if index else _NONE, word)
        elif node is root or node.tag not in _NOT_CONTENT:
            is_cell = node.tag in ("td", "th")
            gap = _CELL if is_cell else _gap_around(node.tag, in_cell)
            yield gap
            if is_cell and node.child is None:
                yield "-"  # Or the cells after it would seem to be in other columns.
            stack.append((gap, verbatim, in_cell))
            inside = verbatim or node.tag == "pre", in_cell or is_cell
            stack += [(child, *inside) for child in reversed(list(node.iter(include_text=True)))]


def _gap_around(tag: str, in_cell: bool) -> int:
    gap = _PARAGRAPH if tag in _PARAGRAPHS else _LINE if tag in _LINES else _NONE
    return min(gap, _SPACE) if in_cell and tag != "tr" else gap
