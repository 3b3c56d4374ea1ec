"""Real PDF and Office files, written by the libraries that people write them with."""

import io
import zipfile
from pathlib import Path

import docx
import openpyxl
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from qcfuse.rag.readers import reader_for

SCAN = object()


def sections(name, data):
    return reader_for(Path(name))(data.encode() if isinstance(data, str) else data)


def read(name, data):
    return [(section.title, section.text) for section in sections(name, data)]


def text_of(name, data):
    (section,) = sections(name, data)
    return section.text


def saved(document):
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def picture():
    file = io.BytesIO()
    Image.new("L", (20, 20)).save(file, "PNG")
    return file


def pdf(*pages, title=None, **options):
    """A page is its lines of text, `SCAN` for a picture, or a function that draws it."""
    file = io.BytesIO()
    canvas = Canvas(file, invariant=True, **options)
    if title:
        canvas.setTitle(title)
    for page in pages:
        if page is SCAN:
            canvas.drawImage(ImageReader(Image.new("L", (20, 20))), 0, 0)
        elif callable(page):
            page(canvas)
        else:
            for number, line in enumerate(page.split("\n")):
                canvas.drawString(72, 720 - 14 * number, line)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def word(title, *paragraphs, table=()):
    document = docx.Document()
    document.add_heading(title, 0)
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    if table:
        word_table(document, table)
    document.add_picture(picture())
    return saved(document)


def word_table(document, rows):
    table = document.add_table(len(rows), len(rows[0]))
    for row, texts in zip(table.rows, rows, strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text
    return table


def word_xml(body, numbering=""):
    """A Word file from the XML of its body and of its lists."""
    document = docx.Document()
    names = (
        nsdecls("w", "m", "w14") + ' xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
    )
    document.element.body[:0] = list(parse_xml(f"<w:body {names}>{body}</w:body>"))
    document.part.numbering_part.element.extend(parse_xml(f"<w:numbering {names}>{numbering}</w:numbering>"))
    return saved(document)


def workbook(rows, change=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    return saved(book)


def rewritten(data, *changes):
    """An Office file with each (old, new) pair of bytes replaced in all of its parts."""
    file, source = io.BytesIO(), zipfile.ZipFile(io.BytesIO(data))
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            part = source.read(name)
            for old, new in changes:
                part = part.replace(old, new)
            archive.writestr(name, part)
    return file.getvalue()
