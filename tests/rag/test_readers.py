"""Files as people save them."""

import io
import os
import random
import time
import unicodedata
import zipfile

import pypdf
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject
from reportlab.lib.pdfencrypt import StandardEncryption

from documents import SCAN, pdf, read, sections, text_of, word, workbook
from helpers import output_of, python
from qcfuse import DocumentError, Passage
from qcfuse.config import DEFAULT_TENANT
from qcfuse.rag.catalogue import Document
from qcfuse.rag.files import MAX_FILE_BYTES, MAX_UNPACKED_BYTES, read_records, walk
from qcfuse.utils.hashing import digest

CAFE = "The café opens at nine — “sharp”."
CSV = f'route,fare,note\nGull Hollow,4,"{CAFE} Dogs, too; cats not."\nOmbry Sands,7,Zoë steers\n'
CLEAN = {
    "a.txt": f"{CAFE}\nZoë steers.\n\nFares are €4.\n",
    "a.md": f"# Café\n\n{CAFE}\n\n- Zoë steers.\n",
    "a.html": f"<title>Café</title>\n<p>{CAFE}\n<pre>Zoë\n  steers</pre>",
    "a.jsonl": f'{{"title": "Café", "text": "{CAFE}"}}\n"Zoë steers."\n',
    "a.csv": CSV,
    "a.rst": f"====\nCafé\n====\n\n{CAFE}\n",
    "a.json": f'[\n{{"title": "Café", "text": "{CAFE}"}}\n]\n',
    "a.log": f"09:00 {CAFE}\n09:01 Zoë steers.\n",
}
SAVED = {
    "UTF-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 big-endian, with no BOM": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "no-break spaces": lambda text: text.replace("at nine", "at\xa0nine").encode(),
    "blank lines and trailing spaces": lambda text: ("\n" + text.replace("\n", "  \n") + "\n\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved(name, saved):
    text = CLEAN[name]
    assert CAFE in read(name, text)[0][1]
    assert read(name.upper(), SAVED[saved](text)) == read(name, text)


@pytest.mark.parametrize(
    "text",
    ["é", "Informação é útil", "„Groß“ für 5 m² «\xa0été\xa0»", "Þýðing á íslensku", "¿Qué? ¡Sí! ————"],
)
def test_windows_1252_is_read_with_a_warning(text, caplog):
    assert read("old.txt", text.encode("cp1252")) == read("new.txt", text)
    assert caplog.messages == ["old.txt: it is not UTF-8, so it was read as Windows-1252."]


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        ("Паром отходит в девять.", "cp1251", "Windows-1251"),
        ("Prom odpływa o dziewiątej, a bilety można kupić na pokładzie.", "cp1250", "Windows-1250"),
        ("Vapur sabah dokuzda kalkar, çocuklar için geçiş ücreti değişmez.", "cp1254", "Windows-1254"),
        ("渡轮每天早上九点从港口出发。", "gbk", "GB18030"),
        ("フェリーは九時に出ます。", "iso2022-jp", "ISO-2022-JP"),
        ("品名,価格\n電池,300\n毛布,1200", "shift-jis", "CP932"),
        ("id,name\n1,Michèle\n2,Françoise\n3,Zoë", "cp1252", "Windows-1252"),
        ("Plain. " * 40_000 + "The fare is £5.", "cp1252", "Windows-1252"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_code_page_is_read_with_a_warning_that_names_it(text, encoding, name, caplog):
    assert read("a.txt", text.encode(encoding)) == [(None, text)]
    assert f"it was read as {name}".lower() in caplog.text.lower()


@pytest.mark.parametrize(("text", "encoding"), [("Le café est fermé.", "mac-roman"), ("เรือ", "tis-620")])
def test_a_page_is_read_in_the_encoding_that_it_names_unless_it_is_utf8(text, encoding):
    for used in (encoding, "utf-8"):
        assert read("a.html", f'<meta charset="{encoding}"><p>{text}'.encode(used)) == [(None, text)]


@pytest.mark.parametrize(
    "data", ["café ".encode() + b"caf\xe9", b"\xef\xbb\xbfcaf\xe9 au lait", b"caf\0e" + b" au lait" * 9]
)
def test_a_file_with_stray_bytes_is_never_read_silently(data, caplog):
    assert "caf" in text_of("a.txt", data)
    assert len(caplog.messages) == 1


ROWS = [("route", "fare", "note"), ("Gull Hollow", "4", f'"{CAFE} Dogs, too; cats not."')]
ROWS += [("Ombry Sands", "7", "Zoë steers")]


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", ", "])
@pytest.mark.parametrize("above", ["", "Fares\n", "Fares{0}{0}\n{0}{0}\nDate:{0}May{0}\n"])
def test_a_table_reads_the_same_with_any_separator_title_and_blank_rows(delimiter, above, caplog):
    header, first, second = (delimiter.join(row) for row in ROWS)
    text = f"{above.format(delimiter)}{header}\n{first}\n\n{delimiter * 2}\n{second}\n"
    titles = "Fares\n" * bool(above) + "Date: | May\n" * ("Date" in above)
    assert (text_of("a.csv", text), caplog.messages) == (titles + text_of("a.csv", CSV), [])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "name;fare\nGull;4,50\nOmbry;7,25", [(None, "name | fare\nGull | 4,50\nOmbry | 7,25")]),
        ("a.csv", "sep=;\na,b;c\n1,2;3", [(None, "a,b | c\n1,2 | 3")]),
        ("a.csv", "note\nOne, two.\nThree.\nFour.", [(None, "note\nOne, two.\nThree.\nFour.")]),
        ("a.csv", 'Title,text\nTern,"One.\nTwo."', [("Tern", "text: One.\nTwo.")]),
        ("a.csv", "Boats\ntitle,text\nTern,One.", [(None, "Boats"), ("Tern", "text: One.")]),
        ("a.csv", ',text\n0,"One.\n\na|b"', [(None, "- | text\n0 | One. a\\|b")]),
        ("a.csv", "a,b\n1,2\n3,4\n5,six, seven", [(None, "a | b\n1 | 2\n3 | 4\n5 | six | seven")]),
        ("a.tsv", "a\tb\tc\n1\t\t3\n4", [(None, "a | b | c\n1 | - | 3\n4")]),
        ("a.csv", "id,text\n1," + "x" * 200_000, [(None, "id | text\n1 | " + "x" * 200_000)]),
        ("a.jsonl", '{"id": 7, "title": "Oar", "body": "Ash.", "price": 9}', [("Oar", "Ash.\nprice: 9")]),
        (
            "a.json",
            '[{"text": "Ash.", "size": {"m": 2}, "metadata": {"v": 1}}]',
            [(None, 'Ash.\nsize: {"m": 2}')],
        ),
        ("a.jsonl", '{"q": "Why?", "a": [1], "b": null}', [(None, "q: Why?\na: [1]")]),
        ("a.jsonl", '{"Content": "One.", "title": NaN}', [(None, "One.")]),
        ("a.md", "---\ntitle: 'Tern'\n---\nOne.", [("Tern", "One.")]),
        ("a.md", "Tern\n====\nOne.", [("Tern", "One.")]),
        ("a.html", "<h1>Tern</h1><nav>Home</nav><script>x</script><!--y-->A<b>b</b> c", [("Tern", "Ab c")]),
        ("a.html", "<ul><li>1 &lt; 2<li>b<br>c</ul>d", [(None, "1 < 2\nb\nc\n\nd")]),
        ("a.html", "<table><tr><td><p>a<td><td>c<tr><td>d</table>", [(None, "a | - | c\nd")]),
        ("a.html", "<div>" * 3000 + "Deep.", [(None, "Deep.")]),
        ("a.html", "<p><font size=2><span>" * 6000 + "Sloppy.", [(None, "Sloppy.")]),
        ("a.rst", ".. _top:\n\nTern\n====\n\nOne.", [("Tern", ".. _top:\n\nOne.")]),
        ("a.log.1", "\x1b[31mE7\x1b(B\x1b[m pump\a", [(None, "E7 pump")]),
        ("a.py", "def f():\n    return 1\n", [("a.py", "def f():\n    return 1")]),
        ("Makefile", "all:\n\tcc a.c", [("Makefile", "all:\n\tcc a.c")]),
        ("a.json", '{\n"title": "Tern",\n"text": "One."\n}', [("Tern", "One.")]),
        (
            "a.json",
            '{"v": 2, "docs": [{"text": "One."}, {"a": 1}]}',
            [(None, "One."), (None, "a: 1"), (None, "v: 2")],
        ),
        (
            "a.json",
            '{"crew": [{"n": "Zoë"}], "guests": [{"n": "Al"}]}',
            [("crew", "n: Zoë"), ("guests", "n: Al")],
        ),
        ("a.json", '{"a": {"b": 1, "c": ["%s"]}}' % ("x" * 200), [(None, "a.b: 1\na.c.1: " + "x" * 200)]),
        ("a.json", "[[1, 2], 3]", [(None, "[1, 2]"), (None, "3")]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_layouts(name, text, expected):
    found = read(name, text)
    assert [... if wanted is ... else got for got, wanted in zip(found, expected, strict=True)] == expected


def test_a_word_file_keeps_its_title_paragraphs_and_tables():
    data = word("Fares", CAFE, "1 < 2", table=[["route", "fare"], ["Gull Hollow", "4"]])
    assert read("a.docx", data) == [("Fares", f"{CAFE}\n\n1 < 2\n\nroute | fare\nGull Hollow | 4")]


def test_a_pdf_keeps_its_page_numbers_and_names_the_pages_that_are_pictures(caplog):
    found = sections("a.pdf", pdf(CAFE, SCAN, "Three."))
    assert [(s.title, s.text, s.metadata) for s in found] == [
        (None, CAFE, {"page": 1}),
        (None, "Three.", {"page": 3}),
    ]
    assert "a.pdf: no text was found on page 2" in caplog.text


def rewritten(change):
    writer, file = pypdf.PdfWriter(clone_from=io.BytesIO(pdf("One."))), io.BytesIO()
    change(writer)
    writer.write(file)
    return file.getvalue()


def test_a_pdf_that_is_locked_only_against_editing_is_read():
    data = rewritten(lambda writer: writer.encrypt("", "owner", algorithm="AES-256"))
    assert read("a.pdf", data) == [(None, "One.")]


REFUSED = {
    "scan.pdf": (pdf(SCAN), "scanned; run OCR"),
    "locked.pdf": (pdf("One.", encrypt=StandardEncryption("secret")), "encrypted"),
    "half.pdf": (pdf("One.")[:600], "damaged, or not a PDF"),
    "locked.docx": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504), "encrypted"),
    "half.docx": (word("One")[:600], "damaged, or not a Word document"),
    "noise.txt": (random.Random(0).randbytes(4000).replace(b"\0", b""), "binary"),
    "sheet.csv": (word("One"), "binary"),
    "half.xlsx": (workbook([[1]])[:600], "damaged, or not an Excel workbook"),
    "word.pptx": (word("One"), "damaged, or not a PowerPoint presentation"),
    "broken.json": (b'{\n"a": 1,\n}', "line [23] is not valid JSON"),
    "fonts.html": ("".join(f"<p><font size={n}>x" for n in range(3000)).encode(), "limit of 200,000 blocks"),
    "nested.html": (b"<div>" * 100_000, "limit of 5,000"),
    "tables.html": (b"<table><tr><td>" * 600, "limit .* 500 tables"),
    "spans.html": (b"<table><tr><td colspan=999 rowspan=0>x<td>" + b"<tr>" * 9000, "2,000,000 cells"),
    "either.csv": (b"a,b;c\n1,2;3\n", "commas or by semicolons.*sep=;"),
    "unclosed.csv": (b'a,b\n1,2\n3,"four\n5,6\n', "row 3 has a stray or unclosed quote"),
    "broken.jsonl": (b'"One."\n{"text":\n', "line 2 is not valid JSON"),
    "number.jsonl": (b"7\n", "line 1 is not an object"),
    "half.jsonl": (b'"\\ud800"\n', "line 1 has invalid Unicode"),
    "deep.jsonl": (b'{"a":' * 100_000, "line 1 nests too deeply"),
    "old.doc": (b"x", "not supported"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(name):
    data, cause = REFUSED[name]
    with pytest.raises(DocumentError, match=cause):
        read(name, data)


def test_refused_files_are_named_and_counted_and_the_others_go_on(cli, tiny, docs, store, caplog):
    for name, (data, _) in REFUSED.items():
        (docs / name).write_bytes(data)
    os.mkfifo(docs / "pipe.txt")
    status, output, _ = cli("index", docs, "--store", store, "--model", tiny())
    assert status == 0
    assert f"3 added, 0 changed, 0 unchanged, 0 removed, {len(REFUSED) + 1} skipped" in output
    assert all(f"Skipped {docs / name}: " in caplog.text for name in [*REFUSED, "pipe.txt"])


def test_a_file_that_turns_unreadable_keeps_its_text_and_says_so(rag, docs):
    rag.add(docs)
    (docs / "pets.md").write_bytes(bytes(9))
    report = rag.add(docs)
    assert (report.chunks, report.removed) == (3, 0)
    assert "earlier text is kept" in report.skipped[str(docs / "pets.md")]


def test_sources_carry_file_title_and_page_or_row(rag, tmp_path):
    folder = tmp_path / "Zoë's documents"
    folder.mkdir()
    files = {
        "Année 2024.PDF": pdf("Fares rose.", "The bakery sells buns.", title="Report"),
        "b.Docx": word("Pets", "Dogs travel free."),
        "c.CSV": b"title;text\n\nStorms;Wind cancels sailings.",
        "d.jsonl": b'\n{"id": "x7", "title": "Crew", "text": "The captain is Ysolde.", "metadata": {"v": 2}}',
        os.fsdecode(b"caf\xe9.htm"): b"<title>Money</title>Refunds take ten days.",
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    assert rag.add(folder).added == 5
    expected = [
        ("bakery buns", "Report", {"page": 2}),
        ("dogs", "Pets", {}),
        ("wind", "Storms", {"row": 3}),
        ("captain", "Crew", {"row": 2, "id": "x7", "v": 2}),
        ("refunds", "Money", {}),
    ]
    for name, (question, title, place) in zip(files, expected, strict=True):
        (source,) = rag.ask(question, top_k=1, max_tokens=1).sources
        path = str(folder / name)
        assert (source.path, source.title, source.metadata) == (path, title, {**place, "document": path})


def test_a_file_past_the_size_limit_is_refused_unread(rag, docs):
    with (docs / "huge.jsonl").open("wb") as file:
        file.truncate(100 * MAX_FILE_BYTES)
    assert "over the limit of 250.0 MB" in rag.add(docs).skipped[str(docs / "huge.jsonl")]
    with pytest.raises(DocumentError, match="over the limit"):
        read_records(docs / "huge.jsonl")


def test_files_that_unpack_past_the_limit_are_refused_quickly():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("word/document.xml", b" " * (MAX_UNPACKED_BYTES + 1))

    def swell(writer):
        stream = DecodedStreamObject()
        stream.set_data(b" " * (MAX_UNPACKED_BYTES + 1))
        writer.pages[0][NameObject("/Contents")] = writer._add_object(stream.flate_encode(1))

    def swell_a_form(writer):
        swell(writer)
        page, key = writer.pages[0], NameObject
        form = page.pop("/Contents")
        form.get_object()[key("/Subtype")] = key("/Form")
        page["/Resources"][key("/XObject")] = DictionaryObject({key("/F"): form})

    files = dict.fromkeys(["a.docx", "a.xlsx", "a.pptx"], archive.getvalue())
    for name, data in {**files, "a.pdf": rewritten(swell), "b.pdf": rewritten(swell_a_form)}.items():
        started = time.process_time()
        with pytest.raises(DocumentError, match="unpacks to more than the limit"):
            read(name, data)
        assert time.process_time() - started < 3


def test_a_walk_skips_hidden_files_and_the_store_and_survives_link_loops(open_rag, docs, tmp_path):
    (docs / ".git").mkdir()
    for path in (docs / ".git" / "notes.txt", docs / "~$open.docx", tmp_path / "beside.txt"):
        path.write_text("Not wanted.")
    (docs / "fleet" / "back").symlink_to(docs)
    (docs / "up").symlink_to(tmp_path)
    (docs / "self.txt").symlink_to(docs / "self.txt")
    rag = open_rag(store=docs / "kb")
    for _ in range(2):
        report = rag.add(docs)
        assert (report.chunks, list(report.skipped)) == (3, [str(docs / "self.txt")])
    assert list(walk(docs / "kb", {})) == []


def test_a_file_that_was_reached_through_a_link_is_removed_by_that_name(rag, docs, tmp_path):
    (tmp_path / "elsewhere.txt").write_text("Linked.")
    (docs / "link.txt").symlink_to(tmp_path / "elsewhere.txt")
    assert (rag.add(docs).added, rag.remove(docs / "link.txt")) == (4, 1)


def test_installed_packages_are_passed_over_unless_named(docs):
    (docs / "node_modules").mkdir()
    (script := docs / "node_modules" / "a.js").write_text("x")
    skipped = {}
    assert script not in list(walk(docs, skipped))
    assert list(skipped) == [str(script.parent)]
    assert list(walk(script.parent, {})) == [script]


@pytest.mark.parametrize("version", [(), ("3",)])
def test_a_file_that_an_older_reader_indexed_is_read_again(rag, docs, version, caplog):
    rag.add(docs)
    corpus, page = rag._runtime.corpus, docs / "fare.html"
    page.write_text("<p>The fare is $<del>12</del><ins>9</ins>.")
    for path in (page, docs / "pets.md"):
        chunks = (
            [Passage("The fare is $129.")]
            if path == page
            else corpus.chunks(sections(path, path.read_bytes()))
        )
        corpus.put(
            DEFAULT_TENANT, [(Document(str(path), str(path), digest(path.read_bytes(), *version)), chunks)]
        )
    rag.search("fare")
    assert "has changed" not in caplog.text
    report = rag.add(docs)
    assert (report.changed, report.unchanged, report.encoded) == (1, 3, 1)
    assert rag.ask("fare", top_k=1, max_tokens=1).sources[0].text == "The fare is $9."
    assert rag.add(docs).unchanged == 4


def test_plain_text_needs_no_parsing_library():
    code = (
        "import sys, pathlib; from qcfuse.rag.readers import reader_for\n"
        "assert reader_for(pathlib.Path('a.md'))(b'One.')\n"
        "print({'anydoc', 'lxml', 'openpyxl', 'pypdf', 'pypdfium2', 'selectolax'} & {*sys.modules})"
    )
    assert output_of(python(code)).strip() == "set()"
