"""Splitting text at paragraph and sentence boundaries."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from semantic_text_splitter import TextSplitter

from qcfuse.prompt.passages import render
from qcfuse.types import Passage

CHUNK_TOKENS = 224

# An embedder may read a run of unknown characters as one token, where the language model sees hundreds.
_MOST_CHARACTERS_A_TOKEN = 8
_CHUNKS_A_WINDOW = 16


def split(section: Passage, count_tokens: Callable[[str], int], limit: int) -> list[Passage]:
    """Chunks of at most `limit` tokens as they are rendered, each cut at the largest boundary that fits."""

    def size(text: str, title: str | None) -> int:
        floor = math.ceil((len(text) + len(title or "")) / _MOST_CHARACTERS_A_TOKEN)
        return floor if floor > limit else max(floor, count_tokens(render(Passage(text, title))))

    if section.title and size(section.title, None) > limit // 4:  # Too long to repeat in every chunk.
        section = replace(section, text=f"{section.title}\n\n{section.text}", title=None)

    def fitted(text: str) -> list[str]:
        """The splitter can overshoot with the last piece of a long word."""
        if len(text) <= 1 or size(text, section.title) <= limit:
            return [text] if text else []
        return fitted(text[: len(text) // 2].strip()) + fitted(text[len(text) // 2 :].strip())

    splitter = TextSplitter.from_callback(lambda text: size(text, section.title), limit)
    chunks = _by_window(splitter, section.text, _CHUNKS_A_WINDOW * _MOST_CHARACTERS_A_TOKEN * limit)
    return [replace(section, text=text) for chunk in chunks for text in fitted(chunk)]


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
