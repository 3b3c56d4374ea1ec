"""Real PDF and Word files, written by the libraries that people write them with."""

import io

import docx
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

SCAN = object()


def pdf(*pages, title=None, **options):
    """A page is its text, or `SCAN` for a picture."""
    file = io.BytesIO()
    canvas = Canvas(file, invariant=True, **options)
    if title:
        canvas.setTitle(title)
    for page in pages:
        if page is SCAN:
            canvas.drawImage(ImageReader(Image.new("L", (20, 20))), 0, 0)
        else:
            canvas.drawString(72, 720, page)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def word(title, *paragraphs, table=()):
    document, file = docx.Document(), io.BytesIO()
    document.add_heading(title, 0)
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    if table:
        grid = document.add_table(len(table), len(table[0]))
        for row, texts in zip(grid.rows, table, strict=True):
            for cell, text in zip(row.cells, texts, strict=True):
                cell.text = text
    picture = io.BytesIO()
    Image.new("L", (20, 20)).save(picture, "PNG")
    document.add_picture(picture)
    document.save(file)
    return file.getvalue()
