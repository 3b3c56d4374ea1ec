"""Reading the text layer and form fields of a PDF. Each page becomes a section.

PDFium finds the characters. Pypdf reads the fields, and first checks how much the pages unpack to.
"""

import ctypes
import io
import logging
import math
import re
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from qcfuse.errors import DocumentError
from qcfuse.rag.files import Section, Warn, check_unpacked_size
from qcfuse.rag.readers import formatting
from qcfuse.rag.readers.pdf_layout import WORD, Line, Piece, add_fields, page_text

# Pypdf logs harmless flaws without naming the file, so silence it. We report pages that gave no text.
logging.getLogger("pypdf").addHandler(logging.NullHandler())

_PDFIUM = threading.Lock()  # PDFium is not thread-safe, even on different files.
_NOT_A_TITLE = re.compile(r"^\(?(untitled|anonymous)\)?$|^microsoft \w+ - |\.[a-z]{3,4}$", re.IGNORECASE)
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_UNKNOWN = "\ufffd"
_ACCENTS = dict(
    zip(
        "`\xb4\u02c6^\u02dc~\xaf\u02c9\u02d8\u02d9\xa8\u02da\u02dd\u02c7\xb8\u02db",
        "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
"""Maps each stand-alone accent to its combining form."""
_DOTTED = str.maketrans("\u0131\u0237", "ij")


class _Glyph(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    size: float


def read_pdf(data: bytes, warn: Warn) -> list[Section]:
    import pypdf
    import pypdfium2

    try:
        pdf = pypdf.PdfReader(io.BytesIO(data))
        if pdf.is_encrypted and not pdf.decrypt(""):  # Many are locked only against editing.
            raise DocumentError("it is encrypted; save a copy with no password")
        drawn = _pages_with_content(pdf)
        with _PDFIUM, pypdfium2.PdfDocument(data) as document:
            title = document.get_metadata_value("Title")
            if document.count_attachments() or document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
                warn("its attached files or XFA forms were not read")
            read = {number: _page(document, number) for number in drawn}
        pages = {number: lines for number, (lines, _) in read.items()}
        for number, lines in pages.items():
            try:
                add_fields(lines, pdf.pages[number - 1])
            except (ValueError, TypeError, AttributeError):
                warn(f"the fields and comments on page {number} are damaged, and were not all read")
    except DocumentError:
        raise
    except pypdf.errors.LimitReachedError as error:
        raise DocumentError("one of its parts unpacks to more than the limit; export it again") from error
    except Exception as error:  # A damaged file raises errors of every kind.
        raise DocumentError(
            f"it is damaged, or not a PDF ({type(error).__name__}); export it again"
        ) from error

    texts = {number: "\n".join(line.text for line in lines) for number, lines in pages.items()}
    unknown = {number: text.count(_UNKNOWN) / len(text) for number, text in texts.items() if _UNKNOWN in text}
    kept = [number for number, text in texts.items() if text and unknown.get(number, 0) < 0.5]
    if unknown and not kept:
        raise DocumentError("its fonts do not say which characters they draw; run OCR on it first")
    if texts and not kept:
        raise DocumentError("it has no text layer, so it is probably scanned; run OCR on it first")
    if unread := [number for number, text in texts.items() if not text]:
        warn(f"no text was found on page {_listed(unread)}; if that is scanned, run OCR on the file")
    if pictures := [number for number in kept if read[number][1] and len(texts[number]) < 200]:
        warn(f"page {_listed(pictures)} is mostly a picture; if that is scanned, run OCR on the file")
    if unknown:
        warn(f"a font on page {_listed(list(unknown))} does not say which characters it draws; run OCR")
    if reversible := [number for number in kept if _RIGHT_TO_LEFT.search(texts[number])]:
        warn(f"page {_listed(reversible)} has Arabic or Hebrew, whose words can come out in reverse order")
    words = {word for text in texts.values() for word in WORD.findall(re.sub(r"\S+-\n\S+", "", text).lower())}
    laid_out = {number: page_text(pages[number], words) for number in kept}
    name = None if _NOT_A_TITLE.search(title) else title
    return [Section(text, name, None, {"page": page}, headers) for page, (text, headers) in laid_out.items()]


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[:10])) + (" and more" if numbers[10:] else "")


def _pages_with_content(pdf: Any) -> list[int]:
    """The numbers of the pages that are not empty. It checks their unpacked size before any extraction."""
    numbers, size, seen = [], 0, set()
    for number, page in enumerate(pdf.pages, 1):
        if (content := page.get_contents()) is not None:
            check_unpacked_size(size := size + len(content.get_data()))
        holders = [page]
        while holders:  # A page can draw forms, which can draw others.
            resources = holders.pop().get_inherited("/Resources")
            drawn = resources.get_inherited("/XObject") if hasattr(resources, "keys") else None
            for form in (ref.get_object() for ref in drawn.values()) if isinstance(drawn, dict) else ():
                if isinstance(form, dict) and form.get("/Subtype") == "/Form" and id(form) not in seen:
                    seen.add(id(form))
                    holders.append(form)
                    check_unpacked_size(size := size + len(holders[-1].get_data()))
        if content is not None or page.annotations:
            numbers.append(number)
    return numbers


def _page(document: Any, number: int) -> tuple[list[Line], bool]:
    """A page's lines, and whether pictures cover more than half of it."""
    from pypdfium2 import raw

    with closing(document[number - 1]) as page, closing(page.get_textpage()) as text:
        drawings = page.get_objects([raw.FPDF_PAGEOBJ_PATH, raw.FPDF_PAGEOBJ_IMAGE], max_depth=1)
        boxes = [(obj.type == raw.FPDF_PAGEOBJ_IMAGE, *obj.get_bounds()) for obj in drawings]
        rules = [box for image, *box in boxes if not image and min(box[2] - box[0], box[3] - box[1]) < 3]
        areas = [(right - left) * (high - low) for image, left, low, right, high in boxes if image]
        pictured = sum(areas) > math.prod(page.get_size()) / 2
        return [_line(_with_accents(glyphs), rules) for glyphs in _printed_lines(text)], pictured


def _printed_lines(text: Any) -> Iterator[list[_Glyph]]:
    """Yield each line's glyphs, measured along the text's direction so that rotated pages work too."""
    from pypdfium2 import raw

    matrix, box, x, y = raw.FS_MATRIX(), raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    line: list[_Glyph] = []
    gap, ended, handle = "", False, text.raw
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(handle, index)
        if raw.FPDFText_HasUnicodeMapError(handle, index) == 1 or not 0 < code <= 0x10FFFF:
            code = ord(_UNKNOWN)
        if (character := "-" if code == 2 else chr(code)).isspace():  # 2 is PDFium's line-end hyphen.
            gap, ended = (gap, True) if character in "\r\n" else (" ", ended)
            continue
        raw.FPDFText_GetMatrix(handle, index, matrix)
        raw.FPDFText_GetLooseCharBox(handle, index, box)
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        scale = math.hypot(matrix.a, matrix.b) or 1
        cos, sin = matrix.a / scale, matrix.b / scale
        size = abs(raw.FPDFText_GetFontSize(handle, index) * (matrix.d * cos - matrix.c * sin)) or 10
        left, right = sorted((box.left * cos + box.bottom * sin, box.right * cos + box.top * sin))
        glyph = _Glyph(gap + character, left, right, y.value * cos - x.value * sin, size)
        if ended and line and abs(glyph.baseline - line[-1].baseline) > 0.7 * max(size, line[-1].size):
            yield line
            line = []
        line.append(glyph)
        gap, ended = "", code == 2
    if line:
        yield line


def _with_accents(glyphs: list[_Glyph]) -> list[_Glyph]:
    """Join accents to their letters. TeX draws the two as overlapping glyphs, in either order."""
    joined = glyphs[:1]
    for before, glyph in pairwise(glyphs):
        last = joined[-1]
        accent, letter = (glyph, last) if glyph.text[-1] in _ACCENTS else (last, glyph)
        if (
            (mark := _ACCENTS.get(accent.text[-1]))
            and letter.text.lstrip()[0].isalpha()
            and abs(accent.left + accent.right - letter.left - letter.right) < letter.size / 3
        ):
            gap = " " * last.text.startswith(" ")
            joined[-1] = letter._replace(text=gap + letter.text.lstrip().translate(_DOTTED) + mark)
        elif before.text[-1] in _ACCENTS and last is not before and glyph.left - last.right < last.size / 10:
            # PDFium measures a gap from the accent, which is narrower than its letter, and sees a space.
            joined.append(glyph._replace(text=glyph.text.lstrip()))
        else:
            joined.append(glyph)
    return joined


def _line(glyphs: list[_Glyph], rules: list[list[float]]) -> Line:
    """Split a line at wide gaps and table borders, and mark its raised, lowered and struck text."""
    main = sorted(glyphs, key=lambda glyph: glyph.size)[len(glyphs) * 3 // 4]
    start, end = glyphs[0].left - 2, glyphs[-1].right + 2
    near = [rule for rule in rules if start < rule[0] < rule[2] < end]
    low, high = main.baseline + 0.15 * main.size, main.baseline + 0.45 * main.size
    strokes = [(left, right) for left, bottom, right, top in near if low < (bottom + top) / 2 < high]
    borders = [(left + right) / 2 for left, bottom, right, top in near if bottom < low and high < top]

    def style_of(glyph: _Glyph) -> tuple[int, bool]:
        rise = (glyph.baseline - main.baseline) / main.size if glyph.size < 0.9 * main.size else 0
        crossed = any(left < (glyph.left + glyph.right) / 2 < right for left, right in strokes)
        return (rise > 0.2) - (rise < -0.1), crossed

    runs = [glyphs[:1]]
    for glyph in glyphs[1:]:
        edge = runs[-1][-1].right
        wide = 1.3 if runs[-1][-1].text[-1] in ".:!?" else 1.15  # Typists put two spaces after those.
        if not -8 < (glyph.left - edge) / main.size <= wide or any(
            edge < border < glyph.left for border in borders
        ):
            runs.append([])
        runs[-1].append(glyph)
    pieces = []
    for run in runs:
        text = ""
        for (rise, crossed), same in groupby(run, key=style_of):
            part = "".join(glyph.text for glyph in same)
            part = (
                formatting.superscript(part)
                if rise > 0
                else formatting.subscript(part, text)
                if rise
                else part
            )
            text += formatting.strikethrough(part) if crossed else part
        text = _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        pieces.append(
            Piece(text.strip(), min(glyph.left for glyph in run), max(glyph.right for glyph in run))
        )
    return Line(pieces, main.baseline, main.size)
