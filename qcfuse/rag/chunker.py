"""Splitting text into chunks at paragraph and sentence boundaries.

A table (lines with bars between the cells) is split between rows, and each chunk repeats its header.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from semantic_text_splitter import TextSplitter

from qcfuse.prompt.messages import render_passage
from qcfuse.rag.files import Section, has_quantity
from qcfuse.types import Passage

_RULE = re.compile(r"(?=.*[-=]{2})[-=+|: ]+")
_MAX_HEAD_ROWS = 5
_SAMPLE_ROWS = 12

CHUNK_TOKENS = 224
# An embedder may read a run of unknown characters as one token, where the language model sees hundreds.
_MAX_CHARS_PER_TOKEN = 8
_CHUNKS_PER_WINDOW = 16
_LOOK_AHEAD = 100_000
"""Roughly how many characters of tables are measured before the next chunk is yielded."""
# A line with bars in it, and the Markdown rule (such as ---|---) below it if there is one.
_HEADER = re.compile(r"^(?=.*\|)(.+)\n((?=.*[|+])(?=.*[-=])[-=+|: ]+\n)?", re.MULTILINE)
_MAX_COLUMN_NAME = 100  # A first row with a longer cell than this is not a header.


class Part(NamedTuple):
    """A stretch of a section's text that is split into chunks separately from the rest."""

    above: str
    """The lines that each of its chunks repeats, such as a table's header."""
    text: str
    line: int
    """The index of its first line."""


def cells(row: str) -> list[str]:
    parts = re.split(r"(?<!\\)\|", row.strip().removeprefix("|").removesuffix("|"))
    return ["" if part.strip() == "-" else part.strip() for part in parts]


def header_length(lines: Sequence[str]) -> int:
    """Estimate how many leading lines are the table's header. One too many does no harm."""
    rows = list(map(cells, lines[:_SAMPLE_ROWS]))
    width, has_data = max(map(len, rows)), any(map(has_quantity, rows[1:]))
    for index in range(1, min(_MAX_HEAD_ROWS, len(rows))):
        unfinished = len(rows[index - 1]) < width or not all(rows[index - 1])
        names = len(rows[index]) > 1 and not has_quantity(rows[index]) and (has_data or unfinished)
        if not (names or _RULE.fullmatch(lines[index])):
            return index
    return min(_MAX_HEAD_ROWS, len(rows) - 1)


def table_parts(caption: str, lines: Sequence[str], size: Callable[[str], int], limit: int) -> Iterator[Part]:
    """Group a table's rows into parts that fit, each under the caption, header and latest heading row."""
    depth, empty = header_length(lines), size("")
    head = caption + "".join(f"{line}\n" for line in lines[:depth])
    rows = [cells(line) for line in lines[:depth] if not _RULE.fullmatch(line)]
    names = [" ".join(filter(None, column)) for column in zip_longest(*rows, fillvalue="")]
    heading, above, first, room = "", head, depth, limit - size(head)
    if not (repeats := size(head * 2) <= limit):
        above, first, room = "", 0 if any(map(has_quantity, rows)) else depth, -1

    for index in range(first, len(lines)):
        line = lines[index]
        is_heading = "|" not in line and size(line) - empty < limit // 8
        if (room := room - (cost := max(size(line) - empty, 0) + 1)) >= 0:
            heading = f"{line}\n" if is_heading else heading
            continue
        if index > first:
            yield Part(above, "\n".join(lines[first:index]), first)
        above = head * repeats + heading * (not is_heading)
        heading = f"{line}\n" if is_heading else heading
        first, room = index, limit - size(above) - cost
        if (room < 0 or not repeats) and len(names) > 2 and not any(map(has_quantity, rows)):
            # A split row would lose its columns, so write it as "name: value" lines.
            pairs = zip_longest(names, cells(line), fillvalue="")
            if not is_heading:
                yield Part(
                    heading, "\n".join(": ".join(filter(None, pair)) for pair in pairs if pair[1]), index
                )
            first, room = index + 1, -1
    if first < len(lines):
        yield Part(above, "\n".join(lines[first:]), first)


def split(section: Passage, count_tokens: Callable[[str], int], limit: int) -> list[Passage]:
    """Split a section into chunks of at most `limit` rendered tokens, at the largest boundaries that fit."""
    return list(split_lazily(section, count_tokens, limit))


def split_lazily(section: Passage, count_tokens: Callable[[str], int], limit: int) -> Iterator[Passage]:
    def size(text: str, title: str | None) -> int:
        floor = math.ceil((len(text) + len(title or "")) / _MAX_CHARS_PER_TOKEN)
        return floor if floor > limit else max(floor, count_tokens(render_passage(Passage(text, title))))

    if section.title and size(section.title, None) > limit // 4:  # Too long to repeat in every chunk.
        section = replace(section, text=f"{section.title}\n\n{section.text}", title=None)

    def fits(text: str) -> bool:
        return size(text, section.title) <= limit

    def fitted(text: str) -> list[str]:
        """Halve a chunk until it fits. The splitter can overshoot at the end of a long word."""
        if len(text) <= 1 or fits(text):
            return [text] if text else []
        return fitted(text[: len(text) // 2].strip()) + fitted(text[len(text) // 2 :].strip())

    def cut(header: str, text: str) -> Iterator[str]:
        splitter = TextSplitter.from_callback(lambda text: size(header + text, section.title), limit)
        for chunk in _by_window(splitter, text, _CHUNKS_PER_WINDOW * _MAX_CHARS_PER_TOKEN * limit):
            yield from fitted(header + chunk)

    rows = section.rows if isinstance(section, Section) else ()
    for above, text, line in _section_parts(section, lambda text: size(text, section.title), limit):
        for chunk in cut(above, text):
            metadata = (
                {**section.metadata, "row": rows[min(line, len(rows) - 1)]} if rows else section.metadata
            )
            yield Passage(chunk, section.title, section.id, metadata)
            line += chunk.count("\n") + 1 if text is section.text else 0


def _section_parts(section: Passage, size: Callable[[str], int], limit: int) -> Iterator[Part]:
    """Divide a section into parts, in order. Only a table too large for one chunk gets separate parts."""
    text, done, end = section.text, 0, 0
    headers = section.headers if isinstance(section, Section) else ()
    for found in _HEADER.finditer(text):
        if found.start() < end or not (found[2] or found[1] in headers):
            continue
        end = blank if (blank := text.find("\n\n", found.end() - 1)) >= 0 else len(text)
        table, named = text[found.start() : end], max(map(len, cells(found[1]))) <= _MAX_COLUMN_NAME
        if end <= found.end() or not named or size(table) <= limit:
            if end - done > _LOOK_AHEAD:
                yield Part("", text[done:end], 0)
                done = end
            continue
        lead = text[done : found.start()]
        before, _, caption = lead.rstrip().rpartition("\n")
        repeated = caption and size((caption + "\n") * 5 + found[0] * 2) <= limit
        yield Part("", before if repeated else lead, 0)
        for part in table_parts(f"{caption}\n" if repeated else "", table.split("\n"), size, limit):
            yield part._replace(line=part.line + lead.count("\n"))
        done = end
    yield Part("", text[done:] if done else text, 0)


def _by_window(splitter: TextSplitter, text: str, window: int) -> Iterator[str]:
    """Split one window at a time, since the splitter takes quadratic time on one huge line."""
    start = 0
    while start + window < len(text):
        chunks = splitter.chunk_indices(text[start : start + window])
        # The window's edge is no boundary, so the last chunk is cut again with what follows it.
        advance = chunks.pop()[0] if chunks and chunks[-1][0] else window
        yield from (chunk for _, chunk in chunks)
        start += advance
    yield from splitter.chunks(text[start:])
