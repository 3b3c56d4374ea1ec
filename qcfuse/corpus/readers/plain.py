"""Text and Markdown. Markdown keeps its markup, which language models read well."""

import re

from qcfuse.corpus.text import Warn, decode
from qcfuse.types import Passage

_HEADING = re.compile(r"#[ \t]+(.+)\n|(.+)\n=+[ \t]*\n")
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?\n)---[ \t]*\n", re.DOTALL)
_TITLE_FIELD = re.compile(r"^title:[ \t]*(.+)\n", re.MULTILINE)


def read_text(data: bytes, warn: Warn) -> list[Passage]:
    return [Passage(decode(data, warn))]


def read_markdown(data: bytes, warn: Warn) -> list[Passage]:
    text, fields, title = decode(data, warn).strip(), "", None
    if front := _FRONT_MATTER.match(text):
        text, fields = text[front.end() :].lstrip(), front[1]
    if heading := _HEADING.match(text):
        text, title = text[heading.end() :], heading[1] or heading[2]
    elif field := _TITLE_FIELD.search(fields):
        fields, title = fields.replace(field[0], "", 1), field[1].strip().strip("\"'")
    return [Passage(f"{fields}\n{text}", title)]
