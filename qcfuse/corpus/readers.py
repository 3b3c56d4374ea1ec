"""From a file to sections of text, by its extension."""

import re
from collections.abc import Callable
from pathlib import Path

from qcfuse.corpus.text import decode
from qcfuse.errors import DocumentError
from qcfuse.types import Passage

Reader = Callable[[bytes], list[Passage]]
"""Chunks never span two sections, and inherit their section's title and metadata."""


def _read_text(data: bytes) -> list[Passage]:
    return [Passage(decode(data))]


def _read_markdown(data: bytes) -> list[Passage]:
    text = decode(data).strip()
    if titled := re.fullmatch(r"# +([^\n]+)\n(.+)", text, re.DOTALL):
        return [Passage(titled[2], titled[1].strip())]
    return [Passage(text)]


READERS: dict[str, Reader] = {".txt": _read_text, ".md": _read_markdown, ".markdown": _read_markdown}


def reader_for(path: Path) -> Reader:
    if reader := READERS.get(path.suffix.lower()):
        return reader
    raise DocumentError(f"its type is not supported; convert it to one of {', '.join(READERS)}")


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise DocumentError("it is not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise DocumentError(f"it cannot be read ({error.strerror})") from error
