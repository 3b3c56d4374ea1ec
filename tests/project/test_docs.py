"""The manual's pages lead to one another."""

import re
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links(page):
    inline = [part for token in tokens(page) for part in token.children or ()]
    found = [urlsplit(part.attrs.get("href") or part.attrs.get("src") or "") for part in inline]
    return [
        (page.parent / link.path if link.path else page, link.fragment)
        for link in found
        if link.geturl() and not link.scheme
    ]


def anchors(page):
    parsed = tokens(page)
    headings = [parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_to_one_of_its_headings(page):
    broken = [
        (file, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert {file for file, _ in links(PAGES[0])} >= set(PAGES[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_that_a_page_names_is_there(page):
    named = set(
        re.findall(r"`((?:\w+/)+\w+\.py|(?:api|query|runtime|request|generation)\.py)`", page.read_text())
    )
    missing = {name for name in named if not (ROOT / name).exists() and not (ROOT / "qcfuse" / name).exists()}
    assert missing <= {"kernels/__init__.py"}
