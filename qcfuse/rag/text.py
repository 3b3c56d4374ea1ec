"""From a file's bytes to text."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from qcfuse.errors import DocumentError
from qcfuse.types import Passage

Warn = Callable[[str], None]
"""Tells the user what was assumed or left out in a file that is read nonetheless."""

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "koi8-r"),
    *("gb18030", "big5", "cp932", "euc_jp", "iso2022_jp_2", "cp949"),
)


@dataclass(frozen=True)
class Section(Passage):
    """A passage with tables in it."""

    headers: frozenset[str] = frozenset()
    """The lines that name columns. Each one's table runs to the next blank line."""
    rows: tuple[int, ...] = ()
    """In a spreadsheet, each line's row."""


def decode(data: bytes, warn: Warn, *, any_encoding: bool = False) -> str:
    """Text with plain newlines, however it was saved. `any_encoding` is for a file that may name its own."""
    import chardet

    among = None if any_encoding else _ENCODINGS
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=among, prefer_superset=True)
    if not (encoding := found["encoding"]):
        raise DocumentError("it is binary, not text; save it as UTF-8 text")
    text = data.decode(encoding, "replace")
    if not text.isascii() and not encoding.lower().startswith("utf"):
        warn(f"it is not UTF-8, so it was read as {encoding}")
    if damaged := text.count("\ufffd") + text.count("\0"):
        warn(f"{damaged} of its characters are damaged")
    # Joining files leaves byte-order marks at the starts of lines, and DOS ends a file with Ctrl-Z.
    return re.sub(r"\r\r\n|\r\n?", "\n", text.replace("\0", "")).replace("\n\ufeff", "\n").strip("\ufeff\x1a")


def tidy(text: str) -> str:
    """One spelling for what looks the same: composed accents, plain spaces, and no soft hyphens."""
    lines = unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\xad", "").split("\n")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in lines)).strip()
