"""Tables that need several chunks. Each value must keep what says what it is."""

import pytest

from documents import sections, word, workbook
from qcfuse.rag.chunker import split


def chunks(name, data, limit=200):
    return [chunk.text for section in sections(name, data) for chunk in split(section, len, limit)]


def html_table(rows):
    return "<table>" + "".join("<tr><td>" + "<td>".join(row) for row in rows) + "</table>"


LOCKERS = [("Locker", "Deposit", "Rent"), *((f"L{n}", str(n + 10), str(n + 20)) for n in range(60))]
LINES = [" | ".join(row) for row in LOCKERS]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.html", f"<h2>Lockers</h2>{html_table(LOCKERS)}<p>The end."),
        ("a.docx", word("Guide", "Lockers", table=LOCKERS)),
        ("a.md", "\n".join(["Lockers\n", LINES[0], "--- | --- | ---", *LINES[1:], "\nThe end."])),
    ],
    ids=["html", "docx", "md"],
)
def test_every_chunk_of_a_long_table_has_its_caption_and_column_names(name, data):
    found = [chunk for chunk in chunks(name, data) if chunk != "The end."]
    assert len(found) > 3
    assert all(chunk.startswith(f"Lockers\n{LINES[0]}\n") and len(chunk) <= 200 for chunk in found)
    assert [line for chunk in found for line in chunk.split("\n") if line[1].isdigit()] == LINES[1:]


def test_a_row_too_wide_for_a_chunk_names_each_value():
    rows = [[f"{kind}{column}" for column in range(40)] for kind in ("name", "a", "b")]
    lines = "\n".join(chunks("a.html", html_table(rows))).split()
    assert " ".join(lines) == " ".join(f"name{n}: {kind}{n}" for kind in "ab" for n in range(40))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.log", "\n".join(LINES)),
        ("a.html", "<table>" + "".join(f"<tr><th>{a}<td>{b}" for a, b, _ in LOCKERS)),
    ],
    ids=["log", "row names"],
)
def test_a_first_line_that_is_no_header_is_not_repeated(name, data):
    assert "".join(chunks(name, data)).count("Deposit") == 1


def as_csv(rows):
    return "a.csv", "\n".join(",".join(map(str, [*row, "", "", ""][: len(rows[0]) + 1])) for row in rows)


def as_sheet(rows):
    return "a.xlsx", workbook([[cell or None for cell in row] for row in rows])


SAVED = pytest.mark.parametrize("saved", [as_csv, as_sheet])


@SAVED
@pytest.mark.parametrize("count", [3, 60])
def test_a_table_with_no_header_stays_rows_of_data(saved, count):
    found = chunks(*saved(LOCKERS[1 : count + 1]))
    assert {line for chunk in found for line in chunk.split("\n")} == set(LINES[1 : count + 1])


@SAVED
@pytest.mark.parametrize(
    "head",
    [
        [("Locker", "Deposit", "Rent"), ("", "crowns", "crowns a week")],
        [("Locker", "Fees", ""), ("", "Deposit", "Rent")],
        [("Locker", "Fees", ""), ("", "Winter", ""), ("", "2023", "2024")],
    ],
)
def test_every_chunk_has_all_rows_of_the_head(saved, head):
    found, above = chunks(*saved([*head, *LOCKERS[1:]])), chunks(*saved(head))[0]
    assert len(found) > 3 and all(chunk.startswith(f"{above}\nL") for chunk in found)
    assert [line for chunk in found for line in chunk.split("\n")[len(head) :]] == LINES[1:]


def test_a_header_of_three_merged_rows_names_each_column():
    def merge(sheet):
        for cells in ("A1:A3", "B1:E1", "B2:C2", "D2:E2"):
            sheet.merge_cells(cells)

    rows = [["Quay", "Fish"], [None, "Cod", None, "Ling"], [None, *["In", "Out"] * 2], ["East", 9, 8, 7, 6]]
    header = "Quay | Fish Cod In | Fish Cod Out | Fish Ling In | Fish Ling Out"
    assert chunks("a.xlsx", workbook(rows, merge)) == [f"{header}\nEast | 9 | 8 | 7 | 6"]


@pytest.mark.parametrize("saved", [as_csv, as_sheet, lambda rows: ("a.html", html_table(rows))])
@pytest.mark.parametrize("cut", [3, 9, 10, 11, 30])
def test_a_row_keeps_the_heading_that_it_stands_under(saved, cut):
    rows = [LOCKERS[0], ("East hall",), *LOCKERS[1 : cut + 1], ("West hall",), *LOCKERS[cut + 1 :]]
    halls = {}
    for chunk in chunks(*saved(rows)):
        header, hall, *lines = chunk.split("\n")
        assert header == LINES[0]
        for line in lines:
            hall = line if line.endswith("hall") else halls.setdefault(line, hall)
    assert halls == {line: "East hall" if n < cut else "West hall" for n, line in enumerate(LINES[1:])}


@SAVED
def test_a_chunk_names_the_row_at_which_it_begins(saved):
    (section,) = sections(*saved([LOCKERS[0], (), *LOCKERS[1:]]))
    for chunk in split(section, len, 200):
        assert chunk.metadata["row"] == LINES.index(chunk.text.split("\n")[1]) + 2
