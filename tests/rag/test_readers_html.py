"""What a web page says by its looks."""

import pytest

from documents import read, text_of


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("The fare is $<del>12</del><ins>9</ins>.", "The fare is $9."),
        ("<s>$12 </s>$9 <span style='text-decoration: line-through'>8</span>", "~~$12~~ $9 ~~8~~"),
        ("<style>a{b:c} .was{text-decoration:line-through}</style>$<b class=was>12</b>9", "$~~12~~9"),
        ("10<sup>3</sup> l, 2<sup>n+1</sup>, 10<sup>-6</sup>", "10^3 l, 2^(n+1), 10^-6"),
        ("1<sup>st</sup> Acme<sup>®</sup> 1990<sup><a href=#n>4</a></sup>", "1st Acme® 1990[4]"),
        ("H<sub>2</sub>O, V<sub>max</sub>, 101<sub>2</sub>", "H2O, V_max, 101_2"),
        (
            "<ol start=3><li><p>Pay<ol type=I><li>Card<li value=9>Cash</ol><li>Go",
            "3. Pay\n\nI. Card\nIX. Cash\n\n4. Go",
        ),
        ("<ol reversed><li>a<li><li>c</ol>d", "3. a\n1. c\n\nd"),
        (
            "<input type=checkbox checked>Fire<input type=radio>Flood<input value=B-417>",
            "☒ Fire ☐ Flood B-417",
        ),
        ("<select><option>One<option selected>Two</select>", "One\n☒ Two"),
        ("<img alt='A tern'><span style='display:none'>009</span>9", "A tern 9"),
        (
            "<math><mfrac><mrow><mi>a</mi><mo>+</mo><mn>1</mn></mrow><msqrt><mi>b</mi></msqrt></mfrac></math>",
            "(a+1)/(√b)",
        ),
        ("<b hidden>65</b><i style='visibility: hidden'>7</i>40", "40"),
        (
            "<style>.a{display:none} @media print{.b{display:none}}</style><b class=a>6</b><b class=b>4",
            "4",
        ),
        (
            "<style>b{display:none}</style><b style='display:inline'>4</b><div hidden>A tab.</div>",
            "4\nA tab.",
        ),
        ("<div style='display:flex'><span>Berth 3</span><span>20 m</span></div>", "Berth 3\n20 m"),
        ("<style>.row{display:grid}</style><p class=row><b>Berth 3</b><b>20 m</b>", "Berth 3\n20 m"),
        ("<p class='d-flex gap'><b>Berth 3</b><b>20 m</b>", "Berth 3\n20 m"),
        ("<b style='display:block'>3</b>20<i style='margin-left:1em'>5</i><b>1</b><b>2</b>", "3\n20 5 12"),
        ("5 <font face=Symbol>m</font>g, 2 <span style=\"font-family:'Symbol'\">W</span>", "5 μg, 2 Ω"),
        ("re&shy;fund<pre>if a:\n\tb  = 1<br>c</pre>", "refund\n\nif a:\n\tb  = 1\nc"),
    ],
)
def test_what_the_looks_say_is_kept(markup, expected):
    assert text_of("a.html", markup) == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            "<tr><th>Route<th>Adult<th>Child<tr><td>North<td rowspan=2>8<td>4<tr><td>South<td>3",
            "Route | Adult | Child\nNorth | 8 | 4\nSouth | 8 | 3",
        ),
        (
            "<caption>Fares</caption><tr><th rowspan=2>Route<th colspan=2>Fare<tr><th>Adult<th>Child"
            "<tr><td colspan=3>Winter<tr><td>East<td colspan=2>5",
            "Fares\nRoute | Fare Adult | Fare Child\nWinter\nEast | 5 | 5",
        ),
        (
            "<tr><td>a<td> <td>c|d<tr style='text-decoration:line-through'><td>1<td>2",
            "a | - | c\\|d\n~~1~~ | ~~2~~",
        ),
        ("<tr><td colspan=2>a<td>b<tr><td colspan=2>1<td>2", "a | b\n1 | 2"),
        ("<tfoot><tr><td>Sum<td>3<tbody><tr><td rowspan=9>a<td>1<tr><td>2", "a | 1\na | 2\nSum | 3"),
        ("<tr><td><p>One.<p>Two.<tr><td><table><tr><td>a<td>b</table>", "One.\n\nTwo.\n\na | b"),
    ],
)
def test_every_value_stays_under_its_column(rows, expected):
    assert text_of("a.html", f"<table>{rows}</table>") == expected


def test_a_table_that_lays_out_a_page_keeps_its_title_and_paragraphs():
    page = "<table><tr><td><h1>Tern</h1><td><p>One.<p>Two.</table>"
    assert read("a.html", page) == [("Tern", "One.\n\nTwo.")]


BLOCKS = """address article aside blockquote center dd details dialog dir div dl dt fieldset figcaption figure
footer form h2 header hgroup legend li listing main menu ol p pre search section summary ul xmp"""


@pytest.mark.parametrize("tag", BLOCKS.split())
def test_every_block_stands_on_lines_of_its_own(tag):
    text = text_of("a.html", f"Pier 3<{tag}>Dock 4</{tag}><{tag}>12 cranes</{tag}>5 tugs")
    assert list(filter(None, text.split("\n"))) == ["Pier 3", "Dock 4", "12 cranes", "5 tugs"]


@pytest.mark.parametrize("tag", ["button", "marquee", "meter", "progress", "textarea"])
def test_boxes_within_a_line_stay_apart(tag):
    assert text_of("a.html", f"<{tag}>Dock 4</{tag}><{tag}>12 cranes</{tag}>") == "Dock 4 12 cranes"
