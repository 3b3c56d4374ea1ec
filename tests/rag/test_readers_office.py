"""Word, PowerPoint and Excel files."""

import datetime

import docx
import pptx
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.comments import Comment
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Inches

from documents import picture, read, rewritten, saved, sections, text_of, word, word_table, word_xml, workbook
from qcfuse import DocumentError

FARES = [["Route", "Adult", "Child"], ["North", "8", "4"], ["South", "", "3"]]
MERGED = "Route | Adult | Child\nNorth | 8 | 4\nSouth | 8 | 3"


def run(text, look=""):
    return f'<w:r><w:rPr>{look}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def math(name, *parts):
    return (
        f"<m:{name}>{''.join(p if p[0] == '<' else f'<m:r><m:t>{p}</m:t></m:r>' for p in parts)}</m:{name}>"
    )


def tick(state, mark):
    box = f'<w:sdtPr><w14:checkbox><w14:checked w14:val="{state}"/></w14:checkbox></w:sdtPr>'
    return f"<w:sdt>{box}<w:sdtContent>{run(mark)}</w:sdtContent></w:sdt>"


UP = '<w:vertAlign w:val="superscript"/>'
TEXT_BOX = f"<w:txbxContent><w:p>{run('Boxed.')}</w:p></w:txbxContent>"
PARAGRAPHS = {
    "So $w=40n$ kg.": run("So ") + math("oMath", "w=40n") + run(" kg."),
    r"\frac{a+b}{2}": math("oMathPara", math("oMath", math("f", math("num", "a+b"), math("den", "2")))),
    r"$\sqrt{2g}$": math("oMath", math("rad", math("deg"), math("e", "2g"))),
    r"$\int_{0}^{1}{x}$": math("oMath", math("nary", math("sub", "0"), math("sup", "1"), math("e", "x"))),
    "Take 5 μl": run("Take 5 ") + run("m", '<w:rFonts w:ascii="Symbol"/>') + run("l"),
    "≥ 3 Ω": run("\uf0b3 3 W", '<w:rFonts w:ascii="Symbol"/>'),
    "β✓": '<w:r><w:sym w:font="Symbol" w:char="F062"/><w:sym w:font="Wingdings" w:char="F0FC"/></w:r>',
    "It is 40.": run("It is ") + run("65", "<w:vanish/>") + run("40.", '<w:vanish w:val="0"/>'),
    "10^-6 H2O": run("10")
    + run("-", UP)
    + run("6", UP)
    + run(" H")
    + run("2", UP.replace("super", "sub"))
    + run("O"),
    "B-4 漢": f"<w:r><w:t>B</w:t><w:noBreakHyphen/></w:r>{run('4 ')}<w:r><w:ruby><w:rt>{run('kan')}</w:rt>"
    f"<w:rubyBase>{run('漢')}</w:rubyBase></w:ruby></w:r>",
    "☒ Oars": '<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox><w:default w:val="0"/><w:checked/>'
    f'</w:checkBox></w:ffData></w:fldChar></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>{run(" Oars")}',
    "☒ Fire ☐ Flood": tick(1, "☒") + run(" Fire ") + tick(0, "☐") + run(" Flood"),
    "$~~12~~9": run("$") + run("12", "<w:dstrike/>") + run("9"),
    "$9": f"{run('$')}<w:del><w:r><w:delText>12</w:delText></w:r></w:del><w:ins>{run('9')}</w:ins>",
    "10^3": run("10") + run("3", '<w:vertAlign w:val="superscript"/>'),
    "10^4": run("10") + run("4", '<w:position w:val="8"/>'),
    "See 4.2": f'{run("See ")}<w:fldSimple w:instr="REF a">{run("4.2")}</w:fldSimple>',
    "One\nTwo": f'{run("One")}<w:r><w:br w:type="page"/></w:r>{run("Two")}',
    "Blue": '<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:ddList><w:result w:val="1"/>'
    '<w:listEntry w:val="Red"/><w:listEntry w:val="Blue"/></w:ddList></w:ffData></w:fldChar></w:r>',
    "Main.\n\nBoxed.": f"{run('Main.')}<w:r><mc:AlternateContent><mc:Choice><w:drawing>{TEXT_BOX}</w:drawing>"
    f"</mc:Choice><mc:Fallback><w:pict>{TEXT_BOX}</w:pict></mc:Fallback></mc:AlternateContent></w:r>",
}


@pytest.mark.parametrize("expected", PARAGRAPHS)
def test_word_keeps_equations_ticks_marks_and_fields(expected, caplog):
    assert text_of("a.docx", word_xml(f"<w:p>{PARAGRAPHS[expected]}</w:p>")) == expected
    assert caplog.messages == []


def test_word_leaves_out_what_a_style_hides_and_a_row_that_was_deleted():
    document = docx.Document()
    document.styles.add_style("Secret", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    document.styles.add_style("Draft", WD_STYLE_TYPE.CHARACTER).base_style = document.styles["Secret"]
    paragraph = document.add_paragraph("Pay ")
    paragraph.add_run("65", "Draft")
    paragraph.add_run("40.")
    look = word_table(document, FARES).rows[2]._tr.get_or_add_trPr()
    look.append(look.makeelement(look.tag.replace("trPr", "del")))
    assert text_of("a.docx", saved(document)) == "Pay 40.\n\nRoute | Adult | Child\nNorth | 8 | 4"


def test_word_keeps_merged_cells_under_their_columns():
    document = docx.Document()
    table = word_table(document, FARES)
    table.cell(1, 1).merge(table.cell(2, 1))
    assert text_of("a.docx", saved(document)) == MERGED


def test_word_numbers_a_list_across_an_interruption():
    document = docx.Document()
    for text, style in [
        ("Pay the fee.", "List Number"),
        ("Wait.", None),
        ("Collect the key.", "List Number"),
    ]:
        document.add_paragraph(text, style)
    assert text_of("a.docx", saved(document)) == "1. Pay the fee.\n\nWait.\n\n2. Collect the key."


def test_word_numbers_levels_in_their_own_formats_and_restarts():
    formats = [("upperRoman", "Part %1"), ("decimal", "%1.%2"), ("lowerLetter", "(%3)")]
    quant_scales = "".join(
        f'<w:lvl w:ilvl="{at}"><w:start w:val="1"/><w:numFmt w:val="{style}"/>'
        f'<w:lvlText w:val="{text}"/></w:lvl>'
        for at, (style, text) in enumerate(formats)
    )
    numbering = (
        f'<w:abstractNum w:abstractNumId="70">{quant_scales}</w:abstractNum>'
        '<w:num w:numId="71"><w:abstractNumId w:val="70"/></w:num>'
        '<w:num w:numId="72"><w:abstractNumId w:val="70"/>'
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="9"/></w:lvlOverride></w:num>'
    )
    body = "".join(
        f'<w:p><w:pPr><w:numPr><w:ilvl w:val="{at}"/><w:numId w:val="{of}"/></w:numPr></w:pPr>'
        f"{run(';')}</w:p>"
        for at, of in [(0, 71), (1, 71), (2, 71), (2, 71), (1, 71), (2, 71), (0, 71), (0, 72)]
    )
    labels = [label.strip() for label in text_of("a.docx", word_xml(body, numbering)).split(";")]
    assert labels == ["Part I", "I.1", "(a)", "(b)", "I.2", "(a)", "Part II", "Part IX", ""]


def test_word_keeps_page_headers_and_warns_of_pictures_and_comments(caplog):
    document = docx.Document()
    document.add_comment(document.add_paragraph("One.").runs, "Sure?")
    document.add_picture(picture(), Inches(4))
    document.sections[0].header.paragraphs[0].text = "Policy 7"
    document.sections[0].footer.paragraphs[0].text = "Page 1 of 2"
    assert text_of("a.docx", saved(document)) == "One.\n\nPolicy 7"
    assert caplog.messages == ["a.docx: these were not read: pictures, comments."]


def test_a_presentation_keeps_slides_groups_tables_charts_and_notes(caplog):
    deck, place = pptx.Presentation(), [Inches(3)] * 4
    first, second, hidden = (deck.slides.add_slide(deck.slide_layouts[layout]) for layout in (1, 5, 5))
    first.shapes.title.text, second.shapes.title.text, hidden.shapes.title.text = "Steps", "Fares", "Draft"
    body = first.placeholders[1].text_frame
    body.text = "Pay\nFill 10"
    for paragraph in body.paragraphs:
        look = paragraph._p.get_or_add_pPr()
        look.append(look.makeelement(look.tag.replace("pPr", "buAutoNum"), {"type": "arabicPeriod"}))
    power = body.paragraphs[1].add_run()
    power.text = "3"
    power.font._rPr.set("baseline", "30000")
    first.shapes.add_group_shape().shapes.add_textbox(*place).text = "a < b"
    first.notes_slide.notes_text_frame.text = "Speak up."
    table = second.shapes.add_table(3, 3, *place).table
    for cell, text in zip(table.iter_cells(), (text for row in FARES for text in row), strict=True):
        cell.text = text
    table.cell(1, 1).merge(table.cell(2, 1))
    sales = CategoryChartData()
    sales.categories = ["May", "June"]
    sales.add_series("Sales", [5, 7])
    second.shapes.add_chart(XL_CHART_TYPE.COLUMN_CLUSTERED, *place, sales)
    second.shapes.add_picture(picture(), *place)
    hidden.element.set("show", "0")
    assert [(one.title, one.text, one.metadata) for one in sections("a.pptx", saved(deck))] == [
        ("Steps", "1. Pay\n2. Fill 10^3\n\na < b\n\nSpeak up.", {"slide": 1}),
        ("Fares", f"{MERGED}\n\n- | Sales\nMay | 5\nJune | 7", {"slide": 2}),
    ]
    assert caplog.messages == ["a.pptx: these were not read: pictures on slide 2, hidden slides."]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (4006381333931, "General", "4006381333931"),
        (0.075, "0.0%", "7.5%"),
        (417, "00000", "00417"),
        (2.5, "0", "3"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (9, '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)', "$9.00"),
        (9, "#,##0.00\\ [$€-407]", "9.00 €"),
        (12, '0.## "kg"', "12 kg"),
        (1234567, '#,##0,"k"', "1,235k"),
        (0.000012, "0.00E+00", "1.20E-05"),
        (-80, '0.00" in";0.00" out"', "80.00 out"),
        (0, '0;-0;"nil"', "nil"),
        (5, '[>3]0" large";0" small"', "5 large"),
        (0.75, "# ?/?", "3/4"),
        (datetime.timedelta(minutes=-45), "[h]:mm", "-0:45"),
        (datetime.timedelta(hours=-26.5), "[h]:mm", "-26:30"),
        (CellRichText("5 ", TextBlock(InlineFont(rFont="Symbol"), "m"), "m"), "General", "5 μm"),
        (datetime.datetime(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (datetime.time(9, 30), "h:mm", "09:30"),
        (datetime.timedelta(hours=36), "[h]:mm", "36:00"),
        (False, "General", "FALSE"),
        (CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "3")), "General", "10^3"),
    ],
)
def test_a_sheets_value_reads_as_it_is_shown(value, code, shown):
    data = workbook([["Value"], ["x"], [value]], lambda sheet: setattr(sheet["A3"], "number_format", code))
    assert text_of("a.xlsx", data) == f"Value\nx\n{shown}"


def test_a_sheet_keeps_merged_cells_and_names_its_rows(caplog):
    def change(sheet):
        sheet.title = "Winter"
        for cells in ("B1:D1", "B3:B4", "C3:D3", "C5:C6"):
            sheet.merge_cells(cells)

    rows = [
        ["All fares"],
        [],
        ["Route", "Fare"],
        [None, "Adult", "Child"],
        ["North", 8, 4],
        ["South", None, 3],
    ]
    found = sections("a.xlsx", workbook([[None, *row] for row in rows], change))
    assert [(one.title, one.text, one.metadata) for one in found] == [
        (
            "Winter",
            "All fares\nRoute | Fare Adult | Fare Child\nNorth | 8 | 4\nSouth | 8 | 3",
            {"sheet": "Winter"},
        )
    ]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            [["a", "b"], ["x", 1], [], ["y", 2, "note"]],
            [(None, "a | b\nx | 1\ny | 2 | note")],
        ),
        (
            [["a", "b"], ["x", 1], [], ["Crew"], ["name", "age"], ["Zoë", 30]],
            [(None, "a | b\nx | 1"), (None, "Crew\nname | age\nZoë | 30")],
        ),
        ([["Deposit", 11], ["Rent", 21]], [(None, "Deposit | 11\nRent | 21")]),
    ],
)
def test_a_sheet_may_hold_several_tables_or_no_header(rows, expected):
    assert read("a.xlsx", workbook(rows)) == expected


def test_a_merged_name_groups_the_names_below_it():
    rows = [["Where", "Fare"], ["route", "adult", "child"], ["North", 8, 4]]
    data = workbook(rows, lambda sheet: sheet.merge_cells("B1:C1"))
    assert text_of("a.xlsx", data) == "Where | Fare | Fare\nroute | adult | child\nNorth | 8 | 4"


def test_a_workbook_warns_of_what_it_leaves_out(caplog):
    def change(sheet):
        sheet["A1"].comment = Comment("Sure?", "")
        sheet.parent.create_sheet("Secret").sheet_state = "hidden"

    assert text_of("a.xlsx", workbook([["a", "b"], [1, "=A2*2"]], change)) == "a | b\n1"
    assert "formulas with no saved result, hidden sheets, comments" in caplog.text


@pytest.mark.parametrize(
    "wrapper",
    [
        "<w:sdt><w:sdtPr><w:alias w:val='Shift'/></w:sdtPr><w:sdtContent>{}</w:sdtContent></w:sdt>",
        "<w:sdt><w:sdtContent><w:sdt><w:sdtContent>{}</w:sdtContent></w:sdt></w:sdtContent></w:sdt>",
        "<w:customXml w:element='shift'>{}</w:customXml>",
    ],
    ids=["control", "repeating section", "custom XML"],
)
def test_word_keeps_the_rows_and_cells_that_stand_within_a_control(wrapper):
    day, crew, monday, four, friday, two = (
        f"<w:tc><w:p>{run(text)}</w:p></w:tc>" for text in ("Day", "Crew", "Monday", "4", "Friday", "2")
    )
    rows = f"<w:tr>{day}{crew}</w:tr><w:tr>{wrapper.format(monday)}{four}</w:tr>"
    rows += wrapper.format(f"<w:tr>{friday}{two}</w:tr>")
    assert text_of("a.docx", word_xml(f"<w:tbl>{rows}</w:tbl>")) == "Day | Crew\nMonday | 4\nFriday | 2"


def importing(name, data, times=1):
    document = docx.Document()
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/aFChunk"
    link = document.part.relate_to(
        Part(PackURI(f"/word/{name}"), "text/x", data, document.part.package), kind
    )
    before = document.add_paragraph("Before.")._p
    for _ in range(times):
        before.addnext(OxmlElement("w:altChunk", {qn("r:id"): link}))
    document.add_paragraph("After.")
    return saved(document)


WEB_ARCHIVE = (
    b'MIME-Version: 1.0\nContent-Type: multipart/related; boundary="b"\n\n--b\n'
    b"Content-Type: text/html; charset=windows-1252\nContent-Transfer-Encoding: quoted-printable\n\n"
    b"<h1>Cranes</h1><p>The caf=E9 crane lif=\nts 9 t.\n--b--\n"
)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("part.html", "<html><body><h1>Cranes</h1><p>The café crane lifts 9 t.</p></body></html>".encode()),
        ("part.mht", WEB_ARCHIVE),
        ("part.rtf", rb"{\rtf1\ansi Cranes\par The caf\'e9 crane lifts 9 t.\par}"),
        ("part.txt", "Cranes\n\nThe café crane lifts 9 t.".encode()),
        ("part.docx", word("Cranes", "The café crane lifts 9 t.")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_word_reads_an_imported_part_in_its_place(name, data, caplog):
    assert (
        text_of("a.docx", importing(name, data)) == "Before.\n\nCranes\n\nThe café crane lifts 9 t.\n\nAfter."
    )
    assert caplog.messages == []


def test_imported_parts_count_towards_the_limit_as_they_unpack():
    part = rewritten(word("Cranes"), (b"</cp:coreProperties>", b" " * 30_000_000 + b"</cp:coreProperties>"))
    with pytest.raises(DocumentError, match="unpacks to"):
        sections("a.docx", importing("part.docx", part, times=4))


def test_word_warns_of_an_imported_part_that_it_cannot_read(caplog):
    assert text_of("a.docx", importing("part.bin", b"\0\1")) == "Before.\n\nAfter."
    assert caplog.messages == ["a.docx: these were not read: embedded files."]


# Each box's text is its place in the reading. It has its left, top, width and height in inches.
SLIDES = {
    "a column": [(1, 1, 2, 4, 0.6), (3, 1, 4, 4, 0.6), (2, 1, 2.7, 4, 0.6), (4, 1, 4.7, 4, 0.6)],
    "frames that overlap": [(3, 1, 3.6, 4, 1), (1, 1, 2, 4, 1), (2, 1, 2.8, 4, 1)],
    "two columns between a heading and a footer": [
        *[(6, 1, 6, 8, 0.5), (2, 1, 3, 3, 0.5), (4, 6, 3, 3, 0.5)],
        *[(3, 1, 3.6, 3, 2), (5, 6, 3.6, 3, 2), (1, 1, 2, 8, 0.5)],
    ],
    "labels beside values": [(4, 3.1, 4, 2, 0.5), (1, 1, 2, 2, 0.5), (3, 1, 4, 2, 0.5), (2, 3.1, 2, 2, 0.5)],
    "a table of boxes": [(n + 1, 1 + 5 * (n % 2), 2 + 0.6 * (n // 2), 2, 0.5) for n in range(6)],
}


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("layout", SLIDES)
def test_a_slides_boxes_are_read_in_the_order_in_which_they_are_seen(layout, grouped):
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Rules"
    shapes = slide.shapes.add_group_shape().shapes if grouped else slide.shapes
    shapes.add_shape(1, 0, 0, Inches(10), Inches(7.5))
    for number, *place in SLIDES[layout]:
        shapes.add_textbox(*map(Inches, place)).text = str(number)
    assert read("a.pptx", saved(deck)) == [("Rules", "\n\n".join("123456"[: len(SLIDES[layout])]))]


@pytest.mark.parametrize("layout", [1, 3], ids=["master", "layout"])
def test_a_placeholder_stands_where_it_inherits_its_place(layout):
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[layout])
    slide.placeholders[1].text = "Body"
    for text, top in (("Below", 7), ("Above", 1.2)):
        slide.shapes.add_textbox(*map(Inches, (1, top, 3, 0.3))).text = text
    assert text_of("a.pptx", saved(deck)).split() == ["Above", "Body", "Below"]


STRICT = [
    (b"schemas.openxmlformats.org/%s/2006/" % part, b"purl.oclc.org/ooxml/%s/" % part)
    for part in (b"spreadsheetml", b"officeDocument", b"drawingml", b"wordprocessingml", b"presentationml")
]


def test_strict_open_xml_is_read_like_any_other(caplog):
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[1]).placeholders[1].text = "Pay"
    files = {"a.xlsx": workbook(FARES), "a.docx": word("Fares", "Pay", table=FARES), "a.pptx": saved(deck)}
    for name, data in files.items():
        assert sections(name, rewritten(data, *STRICT)) == sections(name, data) != []
    assert caplog.messages == []


@pytest.mark.parametrize(
    "flaw",
    [
        (b"<fill><patternFill/></fill>", b"<fill/>"),
        (b'<family val="2"/>', b'<family val="34"/>'),
        (b"<workbookView ", b'<workbookView madeBy="export" '),
    ],
    ids=["empty fill", "font family", "unknown attribute"],
)
@pytest.mark.parametrize("others", [[], ["Crew & pay"]])
def test_a_workbook_with_a_flaw_that_excel_lets_pass_gives_its_rows(flaw, others, caplog):
    def change(sheet):
        sheet.title, sheet.row_dimensions[2].hidden = "Winter", True
        sheet.merge_cells("B2:B3")
        sheet.parent.create_sheet("Secret").sheet_state = "hidden"
        sheet.parent["Secret"].append(["Do not", "show"])
        for name in others:
            sheet.parent.create_sheet(name).append(["Zoë", 30])

    expected = [("Winter", MERGED), *((name, "Zoë | 30") for name in others)]
    assert read("a.xlsx", rewritten(workbook(FARES, change), flaw)) == expected
    assert ("departs from Excel's format" in caplog.text, "hidden sheets" in caplog.text) == (True, True)


def test_such_a_workbook_keeps_its_caption_and_its_tables_apart():
    data = workbook([["Winter"], [], *FARES, [], ["Crew"], ["name", "age"], ["Zoë", 30]])
    loose, sound = (sections("a.xlsx", own) for own in (rewritten(data, (b"<patternFill/>", b"")), data))
    assert [(one.text, one.headers, ()) for one in sound] == [
        (one.text, one.headers, one.rows) for one in loose
    ]
    assert len(loose) == 2
