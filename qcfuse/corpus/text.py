"""From a file's bytes to text."""

import codecs
import re
import unicodedata

from qcfuse.errors import DocumentError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16's, which it begins with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def decode(data: bytes, *, normalise: bool = True) -> str:
    """Text with plain newlines, however it was saved. `normalise` also composes its accents."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise DocumentError(f"byte {error.start} is not valid {encoding}; save the file as UTF-8") from None
    if "\0" in text:
        raise DocumentError("it is binary, not text; save it as UTF-8 text")
    text = re.sub(r"\r\n?", "\n", text)
    return unicodedata.normalize("NFC", text) if normalise else text
