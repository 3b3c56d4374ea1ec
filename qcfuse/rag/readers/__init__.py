"""Readers, which turn a file's bytes into sections of text. `reader_for` picks one by the extension.

Chunks never span two sections, and inherit their section's title and metadata. Each reader imports its
parsing library when it is called, so that the command starts quickly. Most files here are named after their
format; table.py reads CSV, and office.py, formatting.py and pdf_layout.py are helpers.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from qcfuse.errors import DocumentError
from qcfuse.rag.files import Warn, normalise_text, warning_logger
from qcfuse.rag.readers.docx import read_docx
from qcfuse.rag.readers.html import read_html
from qcfuse.rag.readers.jsonl import read_json, read_jsonl
from qcfuse.rag.readers.pdf import read_pdf
from qcfuse.rag.readers.plain import read_log, read_markdown, read_rst, read_text
from qcfuse.rag.readers.pptx import read_pptx
from qcfuse.rag.readers.table import read_table
from qcfuse.rag.readers.xlsx import read_xlsx
from qcfuse.types import Passage

READERS_VERSION = "4"
"""Raise it when a reader or the chunker improves: indexing then reads every file again."""

_DOCUMENT_READERS: dict[str, Callable[[bytes, Warn], Sequence[Passage]]] = {
    ".txt": read_text,
    ".md": read_markdown,
    ".markdown": read_markdown,
    ".rst": read_rst,
    ".log": read_log,
    ".html": read_html,
    ".htm": read_html,
    ".pdf": read_pdf,
    ".docx": read_docx,
    ".pptx": read_pptx,
    ".xlsx": read_xlsx,
    ".json": read_json,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".csv": read_table,
    ".tsv": read_table,
}
_CODE_EXTENSIONS = (
    ".bash .bat .c .cc .cfg .cjs .clj .cmake .conf .cpp .cs .css .cu .cuh .cxx .dart .erl .ex .exs .f90 "
    ".go .gradle .graphql .groovy .h .hpp .hs .ini .java .jl .js .jsx .kt .kts .lua .m .mjs .mk .ml .php "
    ".pl .proto .ps1 .py .pyi .r .rb .rs .scala .scss .sh .sql .svelte .swift .tex .tf .toml .ts .tsx .vb "
    ".vue .xml .yaml .yml .zig .zsh"
)
_CODE_NAMES = {"dockerfile", "makefile"}

READERS = _DOCUMENT_READERS | dict.fromkeys(_CODE_EXTENSIONS.split(), read_text)


def reader_for(path: Path, warn: Warn | None = None) -> Callable[[bytes], list[Passage]]:
    """The function that reads this file. Warnings go to `warn`, or else to the log."""
    extension = ".log" if re.search(r"\.log[.-][\d_-]+$", path.name.lower()) else path.suffix.lower()
    reader = read_text if path.name.lower() in _CODE_NAMES else READERS.get(extension)
    if reader is None:
        raise DocumentError(f"its type is not supported; convert it to one of {', '.join(_DOCUMENT_READERS)}")
    name = None if extension in _DOCUMENT_READERS else path.name.encode(errors="replace").decode()
    return lambda data: [_tidied(section, name) for section in reader(data, warn or warning_logger(path))]


def _tidied(section: Passage, code_file: str | None) -> Passage:
    """Normalise a section's text and title. Source code gets its file's name as a title."""
    text, title = normalise_text(section.text), " ".join(normalise_text(section.title or "").split())
    return replace(section, text=text or title, title=(title or code_file) if text else None)
