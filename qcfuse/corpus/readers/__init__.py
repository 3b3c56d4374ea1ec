"""From a file to sections of text, by its extension.

Chunks never span two sections, and inherit their section's title and metadata. Each reader imports
its parsing library when it is called, so that the command starts quickly.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from qcfuse.corpus.files import warner
from qcfuse.corpus.readers.docx import read_docx
from qcfuse.corpus.readers.html import read_html
from qcfuse.corpus.readers.jsonl import read_jsonl
from qcfuse.corpus.readers.pdf import read_pdf
from qcfuse.corpus.readers.plain import read_markdown, read_text
from qcfuse.corpus.readers.table import read_table
from qcfuse.corpus.text import Warn, tidy
from qcfuse.errors import DocumentError
from qcfuse.types import Passage

READERS: dict[str, Callable[[bytes, Warn], list[Passage]]] = {
    ".txt": read_text,
    ".md": read_markdown,
    ".markdown": read_markdown,
    ".html": read_html,
    ".htm": read_html,
    ".pdf": read_pdf,
    ".docx": read_docx,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".csv": read_table,
    ".tsv": read_table,
}


def reader_for(path: Path, warn: Warn | None = None) -> Callable[[bytes], list[Passage]]:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise DocumentError(f"its type is not supported; convert it to one of {', '.join(READERS)}")
    return lambda data: [_tidied(section) for section in reader(data, warn or warner(path))]


def _tidied(section: Passage) -> Passage:
    text, title = tidy(section.text), " ".join(tidy(section.title or "").split())
    return replace(section, text=text or title, title=title if text and title else None)
