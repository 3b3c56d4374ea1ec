"""The caller's own wording of the turn that holds the passages and the question."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Template

from qcfuse.errors import RequestError
from qcfuse.prompt.passages import check_text, render
from qcfuse.prompt.sandbox import compile_template, render_template
from qcfuse.prompt.tokens import Chunk, Span
from qcfuse.types import Passage

NUMBERED = "numbered"
"""Stands for the template that we ship."""

_SHIPPED = {NUMBERED: Path(__file__).with_name("numbered.jinja").read_text("utf-8")}
_VARIABLES = frozenset({"question", "passages"})
_LEAST_RUN = 8
_TAKEN = chr(0x10FFFF)


@dataclass(frozen=True)
class _Shown:
    """A passage as a template sees it."""

    number: int
    text: str
    title: str
    id: Any
    metadata: dict[str, Any]

    def __str__(self) -> str:
        return render(Passage(self.text, self.title)).removesuffix("\n\n")


def _compiled(template: str) -> Template:
    return compile_template(_SHIPPED.get(template, template), _VARIABLES)


def read_template(name: str | None) -> str | None:
    """The checked text of the file that `--template` names."""
    if name is None or name in _SHIPPED:
        return name
    try:
        template = Path(name).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise RequestError(f"Cannot read the template {name}: {error}. Give a UTF-8 file.") from error
    _compiled(template)
    return template


def write_turn(template: str, question: str, passages: Sequence[Passage]) -> str:
    shown = [
        _Shown(
            number,
            passage.text,
            passage.title or "",
            "" if passage.id is None else passage.id,
            passage.metadata,
        )
        for number, passage in enumerate(passages, 1)
    ]
    turn = render_template(_compiled(template), {"question": question, "passages": shown})
    return check_text(turn, "The template's output")


def _longest_run(part: str, whole: str) -> slice:
    """The longest slice of `part` that is in `whole`."""
    best, first = slice(0, 0), 0
    while (end := first + best.stop - best.start + 1) <= len(part):
        if part[first:end] in whole:
            more = bisect(range(end, len(part)), False, key=lambda last: part[first : last + 1] not in whole)
            best = slice(first, end + more)
        first += 1
    return best


def locate(
    chunks: Sequence[Chunk], tokens: Sequence[int], turn: range, unchanged: Callable[[int, Span], bool]
) -> tuple[Span, ...]:
    """Each chunk's longest run of tokens in the turn, of those that follow no change to its text.

    Its edges may have merged with a label, or be cut. `unchanged` is given a chunk's number and a run.
    """
    spans, free = [], "".join(map(chr, tokens[turn.start : turn.stop]))  # As text, which is quick to search.
    for number, chunk in enumerate(chunks):
        own = "".join(map(chr, chunk.tokens))
        # A shorter run is there by chance.
        while len(run := own[found := _longest_run(own, free)]) >= min(_LEAST_RUN, len(chunk.tokens) / 3):
            if unchanged(number, span := Span(chunk, turn.start + free.index(run), found.start, len(run))):
                spans.append(span)
                free = free.replace(run, _TAKEN * len(run), 1)
                break
            own = own[: found.start]
    return tuple(sorted(spans, key=lambda span: span.start))
