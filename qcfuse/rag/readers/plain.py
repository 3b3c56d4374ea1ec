"""Text, logs and source code. Markdown and reStructuredText keep their markup, which models read well."""

import re

from qcfuse.rag.files import Warn, decode, normalise_text
from qcfuse.types import Passage

_HEADING = re.compile(r"#[ \t]+(.+)\n|(.+)\n=+[ \t]*\n")
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?\n)---[ \t]*\n", re.DOTALL)
_TITLE_FIELD = re.compile(r"^title:[ \t]*(.+)\n", re.MULTILINE)
_RST_TITLE = re.compile(
    r"((?:\.\. .*\n(?: .*\n)*\n*)*)"  # Labels and comments may come first.
    r"(?:[=~^*#+`-]{3,}[ \t]*\n)?(.+)\n([=~^*#+`-])\3{2,}[ \t]*\n"
)
_TERMINAL_CODE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\(B|\][^\a\x1b\n]*(?:\a|\x1b\\))|[\a\x08]")


def read_text(data: bytes, warn: Warn) -> list[Passage]:
    return [Passage(decode(data, warn))]


def read_log(data: bytes, warn: Warn) -> list[Passage]:
    return [Passage(decode(_TERMINAL_CODE.sub(b"", data), warn))]


def read_rst(data: bytes, warn: Warn) -> list[Passage]:
    text = normalise_text(decode(data, warn))
    found = _RST_TITLE.match(text)
    return [Passage(found[1] + text[found.end() :], found[2]) if found else Passage(text)]


def read_markdown(data: bytes, warn: Warn) -> list[Passage]:
    text, fields, title = decode(data, warn).strip(), "", None
    if front := _FRONT_MATTER.match(text):
        text, fields = text[front.end() :].lstrip(), front[1]
    if heading := _HEADING.match(text):
        text, title = text[heading.end() :], heading[1] or heading[2]
    elif field := _TITLE_FIELD.search(fields):
        fields, title = fields.replace(field[0], "", 1), field[1].strip().strip("\"'")
    return [Passage(f"{fields}\n{text}", title)]
