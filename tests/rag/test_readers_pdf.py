"""From a PDF's printed lines back to its words, sentences, tables and fields."""

import io
import re
import textwrap
from itertools import zip_longest

import pypdf
import pytest
from matplotlib.font_manager import findfont
from pypdf.generic import DecodedStreamObject, NameObject, TextStringObject
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFont

from documents import pdf, picture, sections, text_of
from qcfuse import DocumentError
from qcfuse.rag.chunker import split


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("Claim reim-\nbursement for over-\nnight stays.", "Claim reimbursement for overnight stays."),
        (
            "A well-\nknown berth, B-\n417, in Stoke-on-\nTrent.",
            "A well-known berth, B-417, in Stoke-on-Trent.",
        ),
        ("A co-op is a co-\nop.", "A co-op is a co-op."),
        ("Bring these with you, please:\n- a ticket for each of the children\n- a photo card", ...),
        ("Gate 1 opens at nine every day.\nGate 2 opens at ten every day.\nGate 3 is shut.", ...),
        ("Harbour Office of Gull Hollow\nQuay Street, Ombry Sands", ...),
    ],
)
def test_a_line_end_is_kept_only_where_the_writer_made_one(printed, expected):
    assert text_of("a.pdf", pdf(printed)) == (printed if expected is ... else expected)


@pytest.mark.parametrize("turned", [False, True])
def test_chunks_of_wrapped_prose_end_with_a_sentence(turned):
    prose = " ".join(f"Gate {n} opens for the morning boat and is locked by Porter Orr." for n in range(20))

    def draw(canvas):
        if turned:
            canvas.transform(0, 1, -1, 0, 590, 0)
        for number, line in enumerate(textwrap.wrap(prose, 53)):
            canvas.drawString(72, 500 - 14 * number, line)

    (section,) = sections("a.pdf", pdf(draw))
    assert section.text == prose
    assert {chunk.text[-4:] for chunk in split(section, len, 200)} == {"Orr."}


def test_raised_and_struck_text_is_marked():
    def draw(canvas):
        text = canvas.beginText(72, 720)
        for words, size, rise in [("$129 for 10", 12, 0), ("3", 8, 4), (" litres", 12, 0)]:
            text.setFont("Courier", size)
            text.setRise(rise)
            text.textOut(words)
        canvas.drawText(text)
        canvas.line(79.2, 723.5, 93.6, 723.5)
        canvas.line(72, 718, 200, 718)

    assert text_of("a.pdf", pdf(draw)) == "$~~12~~9 for 10^3 litres"


@pytest.mark.parametrize(("width", "ruled"), [(90, False), (38, True)])
def test_an_empty_cell_moves_no_value(width, ruled):
    def draw(canvas):
        for x in range(70, 200, width) if ruled else ():
            canvas.line(x, 732, x, 684)
        for row, cells in enumerate([("Route", "Adult", "Child"), ("North", "8", "4"), ("South", "", "3")]):
            for column, cell in enumerate(cells):
                canvas.drawString(72 + width * column, 720 - 16 * row, cell)

    assert text_of("a.pdf", pdf(draw)) == "Route | Adult | Child\nNorth | 8 | 4\nSouth | - | 3"


def test_a_filled_field_stands_by_its_label():
    def draw(canvas):
        for x, y, label in [(72, 760, "Berth:"), (92, 730, "Fire"), (192, 730, "Flood")]:
            canvas.drawString(x, y, label)
        canvas.acroForm.textfield(name="berth", value="B-417", x=160, y=754, height=18)
        canvas.acroForm.checkbox(name="fire", checked=True, x=72, y=726, size=14)
        canvas.acroForm.checkbox(name="flood", x=172, y=726, size=14)
        canvas.acroForm.choice(name="Deck", value="Aft", options=["Fore", "Aft"], x=72, y=600, height=18)
        canvas.acroForm.textfield(name="empty", x=72, y=500)

    lines = text_of("a.pdf", pdf(draw)).split("\n")
    assert list(filter(None, lines)) == ["Berth: B-417", "☒ Fire ☐ Flood", "Deck: Aft"]


def with_no_unicode_map(ordering, *other_pages):
    """Its first page draws glyphs by their numbers, which only a known ordering gives a meaning."""
    pdfmetrics.registerFont(UnicodeCIDFont("STSong-Light"))
    data = pdf(lambda canvas: canvas.setFont("STSong-Light", 11), *other_pages)
    writer, content, file = pypdf.PdfWriter(clone_from=io.BytesIO(data)), DecodedStreamObject(), io.BytesIO()
    font = writer.pages[0]["/Resources"]["/Font"]["/F2"]
    font[NameObject("/Encoding")] = NameObject("/Identity-H")
    font["/DescendantFonts"][0]["/CIDSystemInfo"][NameObject("/Ordering")] = TextStringObject(ordering)
    content.set_data(b"BT /F2 11 Tf 72 760 Td <10420753> Tj ET")
    writer.pages[0].replace_contents(content)
    writer.write(file)
    return file.getvalue()


def test_a_font_with_no_unicode_map_gives_the_text_or_says_so(caplog):
    assert text_of("a.pdf", with_no_unicode_map("GB1")) == "一国"
    assert text_of("a.pdf", with_no_unicode_map("Identity", "Two.")) == "Two."
    assert "a font on page 1 does not say which characters" in caplog.text
    with pytest.raises(DocumentError, match="fonts do not say"):
        sections("a.pdf", with_no_unicode_map("Identity"))


def test_a_scan_with_a_stamp_on_it_is_named(caplog):
    def draw(canvas):
        canvas.drawImage(ImageReader(picture()), 0, 0, 590, 840)
        canvas.drawString(72, 20, "Received")

    assert text_of("a.pdf", pdf(draw)) == "Received"
    assert "page 1 is mostly a picture" in caplog.text


STORIES = [
    f"The {who} came down to the quay before dawn, and waited there in the rain until the first boat had "
    f"been tied up and its crew had gone to breakfast.{more}"
    for who, more in (("porter", " Then he went home again by the long road."), ("baker", ""), ("pilot", ""))
]


@pytest.mark.parametrize(("count", "width", "drop"), [(2, 40, 0), (3, 27, 0), (2, 40, 11)])
def test_columns_that_were_printed_a_line_of_each_at_a_time_are_read_in_turn(count, width, drop):
    def draw(canvas):
        canvas.setFont("Helvetica", 10)
        canvas.drawString(
            50, 780, "News from the harbour, from the islands and from all the villages along the coast"
        )
        for row, lines in enumerate(zip_longest(*(textwrap.wrap(s, width) for s in STORIES[:count]))):
            for column, line in enumerate(lines):
                canvas.drawString(50 + column * 510 / count, 720 - 14 * row - drop * column, line or "")

    assert text_of("a.pdf", pdf(draw)).split("\n\n")[1:] == STORIES[:count]


def test_a_table_of_sentences_is_not_taken_for_columns():
    rows = [(f"Gate {n} is opened by the porter.", f"It is shut at {n} by the pilot.") for n in range(5)]

    def draw(canvas):
        for at, row in enumerate(rows):
            for column, text in enumerate(row):
                canvas.drawString(50 + 260 * column, 720 - 14 * at, text)

    assert text_of("a.pdf", pdf(draw)) == "\n".join(map(" | ".join, rows))


@pytest.mark.parametrize("text", ["العبارة تغادر", "המעבורת יוצאת"])
def test_pages_with_a_script_that_runs_from_right_to_left_are_named(text, caplog):
    pdfmetrics.registerFont(TTFont("DejaVu", findfont("DejaVu Sans")))

    def draw(canvas):
        canvas.setFont("DejaVu", 12)
        canvas.drawString(72, 720, text[::-1])

    assert set(sections("a.pdf", pdf("One.", draw))[1].text) == set(text)
    assert "a.pdf: page 2 has Arabic or Hebrew" in caplog.text


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("Die Geb[¨u]hr f[¨u]r [¨O]l", "Die Gebühr für Öl"),
        ("Le d[´e]p[ˆo]t [`a] N[ˆı]mes", "Le dépôt à Nîmes"),
        ("Fran[c¸]ois Dvo[ˇr][´a]k, S[˜a]o [˚A]s, Erd[˝o]s", "François Dvořák, São Ås, Erdős"),
        ("Run `if` on x^i, ~a and l´eau", "Run `if` on x^i, ~a and l´eau"),
    ],
)
def test_an_accent_that_is_drawn_over_a_letter_belongs_to_it(printed, expected):
    """The glyphs within brackets are centred on each other, as TeX sets them."""
    pdfmetrics.registerFont(TTFont("Serif", findfont("DejaVu Serif")))

    def draw(canvas):
        canvas.setFont("Serif", 11)
        x = 72
        for glyphs in (found[1] or found[0] for found in re.finditer(r"\[(..)\]|.", printed)):
            width = canvas.stringWidth(
                next((own for own in glyphs if own.isascii() and own != "`"), glyphs[-1])
            )
            for glyph in glyphs:
                raised = glyphs[-1].isupper() and glyph != glyphs[-1]
                canvas.drawCentredString(x + width / 2, 720 + 2.5 * raised, glyph)
            x += width

    assert text_of("a.pdf", pdf(draw)) == expected
