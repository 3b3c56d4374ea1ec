"""The text layer of a PDF, a section for each page."""

import io
import logging
import re
import unicodedata
from typing import Any

from qcfuse.corpus.limits import check_unpacked_size
from qcfuse.corpus.text import Warn
from qcfuse.errors import DocumentError
from qcfuse.types import Passage

# It remarks on harmless flaws without naming the file. We report the pages that gave no text.
logging.getLogger("pypdf").addHandler(logging.NullHandler())

_NOT_A_TITLE = re.compile(r"^\(?(untitled|anonymous)\)?$|^microsoft \w+ - |\.[a-z]{3,4}$", re.IGNORECASE)
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_pdf(data: bytes, warn: Warn) -> list[Passage]:
    import pypdf

    try:
        pdf = pypdf.PdfReader(io.BytesIO(data))
        if pdf.is_encrypted and not pdf.decrypt(""):  # Many are locked only against editing.
            raise DocumentError("it is encrypted; save a copy with no password")
        drawn = _pages_with_content(pdf)
        texts = {number: _clean(pdf.pages[number - 1].extract_text()) for number in drawn}
        title = pdf.metadata.title if pdf.metadata else None
    except DocumentError:
        raise
    except pypdf.errors.LimitReachedError as error:
        raise DocumentError("one of its parts unpacks to more than the limit; export it again") from error
    except Exception as error:  # A damaged file raises errors of every kind.
        raise DocumentError(
            f"it is damaged, or not a PDF ({type(error).__name__}); export it again"
        ) from error

    unread = [number for number, text in texts.items() if not text.strip()]
    if unread and len(unread) == len(texts):
        raise DocumentError("it has no text layer, so it is probably scanned; run OCR on it first")
    if unread:
        pages = ", ".join(map(str, unread[:10])) + (" and more" if unread[10:] else "")
        warn(f"no text was found on page {pages}; if that is scanned, run OCR on the file")
    title = _clean(title) if isinstance(title, str) and not _NOT_A_TITLE.search(title) else None
    return [Passage(text, title, metadata={"page": number}) for number, text in texts.items() if text.strip()]


def _pages_with_content(pdf: Any) -> list[int]:
    """Also checks the unpacked size, which is far quicker than extracting the text."""
    numbers, size = [], 0
    for number, page in enumerate(pdf.pages, 1):
        if (content := page.get_contents()) is not None:
            numbers.append(number)
            size += len(content.get_data())
            check_unpacked_size(size)
    return numbers


def _clean(text: str) -> str:
    text = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return _NOT_TEXT.sub("\ufffd", text)
