"""Splitting text at paragraph and sentence boundaries."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from semantic_text_splitter import TextSplitter

from qcfuse.prompt.passages import render
from qcfuse.rag.tables import Part, cells, parts
from qcfuse.rag.text import Section
from qcfuse.types import Passage

CHUNK_TOKENS = 224

# An embedder may read a run of unknown characters as one token, where the language model sees hundreds.
_MOST_CHARACTERS_A_TOKEN = 8
_CHUNKS_A_WINDOW = 16
_LOOK_AHEAD = 100_000
"""About the most characters of tables that are measured before the next chunk is given."""
_HEADER = re.compile(
    r"^(?=.*\|)(.+)\n((?=.*[|+])(?=.*[-=])[-=+|: ]+\n)?", re.MULTILINE
)  # With Markdown's rule.
_LONGEST_NAME = 100  # A first row with a longer cell names no columns.


def split(section: Passage, count_tokens: Callable[[str], int], limit: int) -> list[Passage]:
    """Chunks of at most `limit` tokens as they are rendered, each cut at the largest boundary that fits."""
    return list(split_lazily(section, count_tokens, limit))


def split_lazily(section: Passage, count_tokens: Callable[[str], int], limit: int) -> Iterator[Passage]:
    def size(text: str, title: str | None) -> int:
        floor = math.ceil((len(text) + len(title or "")) / _MOST_CHARACTERS_A_TOKEN)
        return floor if floor > limit else max(floor, count_tokens(render(Passage(text, title))))

    if section.title and size(section.title, None) > limit // 4:  # Too long to repeat in every chunk.
        section = replace(section, text=f"{section.title}\n\n{section.text}", title=None)

    def fits(text: str) -> bool:
        return size(text, section.title) <= limit

    def fitted(text: str) -> list[str]:
        """The splitter can overshoot with the last piece of a long word."""
        if len(text) <= 1 or fits(text):
            return [text] if text else []
        return fitted(text[: len(text) // 2].strip()) + fitted(text[len(text) // 2 :].strip())

    def cut(header: str, text: str) -> Iterator[str]:
        splitter = TextSplitter.from_callback(lambda text: size(header + text, section.title), limit)
        for chunk in _by_window(splitter, text, _CHUNKS_A_WINDOW * _MOST_CHARACTERS_A_TOKEN * limit):
            yield from fitted(header + chunk)

    rows = section.rows if isinstance(section, Section) else ()
    for above, text, line in _parts(section, lambda text: size(text, section.title), limit):
        for chunk in cut(above, text):
            metadata = (
                {**section.metadata, "row": rows[min(line, len(rows) - 1)]} if rows else section.metadata
            )
            yield Passage(chunk, section.title, section.id, metadata)
            line += chunk.count("\n") + 1 if text is section.text else 0


def _parts(section: Passage, size: Callable[[str], int], limit: int) -> Iterator[Part]:
    """The text in order. The rows of a table that needs several chunks come with the lines to repeat."""
    text, done, end = section.text, 0, 0
    headers = section.headers if isinstance(section, Section) else ()
    for found in _HEADER.finditer(text):
        if found.start() < end or not (found[2] or found[1] in headers):
            continue
        end = blank if (blank := text.find("\n\n", found.end() - 1)) >= 0 else len(text)
        table, named = text[found.start() : end], max(map(len, cells(found[1]))) <= _LONGEST_NAME
        if end <= found.end() or not named or size(table) <= limit:
            if end - done > _LOOK_AHEAD:
                yield Part("", text[done:end], 0)
                done = end
            continue
        lead = text[done : found.start()]
        before, _, caption = lead.rstrip().rpartition("\n")
        repeated = caption and size((caption + "\n") * 5 + found[0] * 2) <= limit
        yield Part("", before if repeated else lead, 0)
        for part in parts(f"{caption}\n" if repeated else "", table.split("\n"), size, limit):
            yield part._replace(line=part.line + lead.count("\n"))
        done = end
    yield Part("", text[done:] if done else text, 0)


def _by_window(splitter: TextSplitter, text: str, window: int) -> Iterator[str]:
    """For each chunk the splitter looks ahead to the next boundary, which is quadratic on one huge line."""
    start = 0
    while start + window < len(text):
        chunks = splitter.chunk_indices(text[start : start + window])
        # The window's edge is no boundary, so the last chunk is cut again with what follows it.
        advance = chunks.pop()[0] if chunks and chunks[-1][0] else window
        yield from (chunk for _, chunk in chunks)
        start += advance
    yield from splitter.chunks(text[start:])
