"""From a file's bytes to text."""

import codecs
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress

from qcfuse.errors import DocumentError

Warn = Callable[[str], None]
"""Tells the user what was assumed or left out in a file that is read nonetheless."""

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16's, which it begins with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SAMPLE = 1 << 16
_BINARY = "it is binary, not text; save it as UTF-8 text"
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")  # Not those of logs, such as bell and escape.
_COMMON_UTF8 = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]")  # Accents, quotes and dashes.
# What other code pages look like when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"(?=[^\0-\x7f]{0,3}[À-ÿ][^\0-\x7f]?[À-ÿ])[^\0-\x7f\xa0«»“”‘’…]{4,}"  # noqa: RUF001 (a word with no ASCII)
    r"|[a-z][À-ÖØ-ÞŠŒŽŸ]"  # A capital within a word.
    r"|[A-Za-z][‚ƒ†‡ˆ‰¡¢£¤¥¦§¨¬¯±³¹¼¾¿]+[a-z]"  # noqa: RUF001 (a symbol within a word)
)


def decode(data: bytes, warn: Warn, declared: str | None = None) -> str:
    """Text with plain newlines, however it was saved. `declared` is the encoding that the file names."""
    marked = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _bare_utf16(data)
    if not marked and b"\0" in data:
        raise DocumentError(_BINARY)
    try:
        text = data.decode(marked or "utf-8")
    except UnicodeDecodeError as error:
        if marked or (_COMMON_UTF8.search(data) and not declared):
            raise DocumentError(
                f"byte {error.start} is not valid {error.encoding.upper()}, so the file is damaged or mixes "
                "encodings; save it again as UTF-8"
            ) from None
        text = _decode_legacy(data, declared, warn)
    if "\0" in text or _is_binary(text):
        raise DocumentError(_BINARY)
    # Joining files leaves byte-order marks at the starts of lines, and DOS ends a file with Ctrl-Z.
    return re.sub(r"\r\r\n|\r\n?", "\n", text).replace("\n\ufeff", "\n").strip("\ufeff\x1a")


def tidy(text: str) -> str:
    """One spelling for what looks the same: composed accents, plain spaces, and none at the end of a line."""
    lines = unicodedata.normalize("NFC", text).replace("\xa0", " ").split("\n")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in lines)).strip()


def _is_binary(text: str) -> bool:
    sample = text[:_SAMPLE]
    return len(_CONTROL.findall(sample)) > max(2, len(sample) / 25)


def _bare_utf16(data: bytes) -> str | None:
    """With no byte-order mark, UTF-16 shows by the zero in every other byte of its ASCII."""
    sample = data[:_SAMPLE]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if len(data) % 2 or max(even, odd) <= len(sample) / 4 or min(even, odd) > max(even, odd) / 10:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _decode_legacy(data: bytes, declared: str | None, warn: Warn) -> str:
    if _is_binary(data[:_SAMPLE].decode("latin-1")):
        raise DocumentError(_BINARY)
    with suppress(LookupError, ValueError):
        # As in browsers, Latin-1 means its superset. A declared UTF would have been read by now, if true.
        if declared and not (name := codecs.lookup(declared).name).startswith("utf"):
            return data.decode("cp1252" if name == "iso8859-1" else name)
    with suppress(UnicodeDecodeError):
        text = data.decode("cp1252")
        odd = sum(map(len, _NOT_WESTERN.findall(text)))
        if 5 * odd <= len(data) - len(text.encode("ascii", "ignore")):
            warn("it is not UTF-8, so it was read as Windows-1252")
            return text
    raise DocumentError("its encoding is not UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
