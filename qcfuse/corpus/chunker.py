"""Splitting text at paragraph and sentence boundaries."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby, zip_longest

from semantic_text_splitter import TextSplitter

from qcfuse.corpus.text import Section
from qcfuse.prompt.passages import render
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

    texts = (chunk for header, text in _parts(section, fits) for chunk in cut(header, text))
    return (Passage(text, section.title, section.id, section.metadata) for text in texts)


def _parts(section: Passage, fits: Callable[[str], bool]) -> Iterator[tuple[str, str]]:
    """The text in order. The rows of a table that needs several chunks come with the header to repeat."""
    text, done, end = section.text, 0, 0
    headers = section.headers if isinstance(section, Section) else ()
    for found in _HEADER.finditer(text):
        if found.start() < end or not (found[2] or found[1] in headers):
            continue
        end = blank if (blank := text.find("\n\n", found.end() - 1)) >= 0 else len(text)
        header, names, rows = found[0], _cells(found[1]), text[found.end() : end]
        if not rows or max(map(len, names)) > _LONGEST_NAME or fits(header + rows):
            if end - done > _LOOK_AHEAD:
                yield "", text[done:end]
                done = end
            continue
        lead = text[done : found.start()]
        before, _, caption = lead.rstrip().rpartition("\n")
        if caption and fits((caption + "\n") * 5 + header * 2):
            lead, header = before, f"{caption}\n{header}"
        yield "", lead
        yield from _rows(header, names, rows, fits)
        done = end
    yield "", text[done:]


def _rows(header: str, names: list[str], rows: str, fits: Callable[[str], bool]) -> Iterator[tuple[str, str]]:
    room, lines = fits(header * 2), rows.split("\n")

    def kind(placed: tuple[str, int]) -> tuple[bool, int]:
        row, end = placed
        return room and (len(names) < 3 or fits(header + row)), end // _LOOK_AHEAD

    for (whole, _), placed in groupby(zip(lines, accumulate(map(len, lines)), strict=True), kind):
        group = [row for row, _ in placed]
        if whole:
            yield header, "\n".join(group)
        else:  # A row that is cut would lose its columns, so each value gets its name.
            yield "", "\n\n".join(_labelled(names, row) for row in group)


def _cells(row: str) -> list[str]:
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", row.strip().removeprefix("|").removesuffix("|"))]


def _labelled(names: list[str], row: str) -> str:
    pairs = zip_longest(names, _cells(row), fillvalue="")
    return "\n".join(": ".join(filter(None, pair)) for pair in pairs) if "|" in row else row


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
