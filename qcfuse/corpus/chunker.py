"""Splitting text at paragraph and sentence boundaries."""

import math
from collections.abc import Callable
from dataclasses import replace

from semantic_text_splitter import TextSplitter

from qcfuse.types import Passage

CHUNK_TOKENS = 224

# An embedder may read a run of unknown characters as one token, where the language model sees hundreds.
_MOST_CHARACTERS_A_TOKEN = 8


def split(section: Passage, count_tokens: Callable[[str], int], limit: int) -> list[Passage]:
    """Chunks of at most `limit` tokens, title included, each cut at the largest boundary that fits."""

    def size(text: str) -> int:
        floor = math.ceil(len(text) / _MOST_CHARACTERS_A_TOKEN)
        return floor if floor > limit else max(floor, count_tokens(text))

    if section.title and size(section.title) > limit // 4:  # Too long to repeat in every chunk.
        section = replace(section, text=f"{section.title}\n\n{section.text}", title=None)
    splitter = TextSplitter.from_callback(size, limit - size(section.title or ""))
    return [replace(section, text=text) for text in splitter.chunks(section.text)]
