"""Generated questions on passages that are worded alike, and on passages that have been edited.

Each wording of forms.toml is crossed with the layouts, and with its two ways to ask. In roles.toml, the
passages fill one role, but need not have one wording.
"""

import calendar
import random
import string
import tomllib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from qcfuse.example import Example
from qcfuse.types import Source
from qcfuse_eval.data.sample import prose

_LAYOUTS = ("alike", "among prose", "within prose")
"""All passages have one wording; or half do; or each is other prose, with one sentence of that wording."""
_PASSAGES = 8
_SENTENCES = 2


class _Form(NamedTuple):
    value: str
    """The kind of value that is asked for."""
    keys: str
    """The list of words that tell its passages apart."""
    before: str
    fact: str
    after: str
    questions: list[str]
    """One that quotes the fact, and one that does not."""

    def text(self, key: str, value: str, draw: random.Random, *, whole: bool = True) -> str:
        wording = f"{self.before}{self.fact}{self.after}" if whole else self.fact
        others = {kind: _value(kind, draw) for kind in ("number", "date", "name")}
        return wording.format(key=key, Key=key.capitalize(), value=value, **others)


@cache
def _forms(file: str = "forms.toml") -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(file).read_text("utf-8"))


def _value(kind: str, draw: random.Random) -> str:
    words = _forms()["words"]
    if kind in words:
        return draw.choice(words[kind])
    number = partial(draw.randrange, 10, 1000)
    makers: dict[str, Callable[[], object]] = {
        "number": number,
        "long number": lambda: draw.randrange(1000, 10 ** draw.randint(4, 9)),
        "price": lambda: f"{number()}.{draw.randrange(11, 100)}",
        "date": lambda: f"{draw.randint(10, 28)} {calendar.month_name[draw.randint(1, 12)]}",
        "name": lambda: f"{draw.choice(words['first name'])} {draw.choice(words['surname'])}",
        "time": lambda: f"{draw.randint(10, 23)}:{draw.randint(10, 59)}",
        "code": lambda: f"{''.join(draw.sample(string.ascii_uppercase, 2))}-{number()}",
    }
    return str(makers[kind]())


def _values(kind: str, count: int, draw: random.Random) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < count:
        found[_value(kind, draw)] = None
    return list(found)


def _example(form: _Form, key: str, value: str, quoting: bool, passages: list[str]) -> Example:
    question = form.questions[not quoting].format(key=key, Key=key.capitalize())
    return Example(question, list(map(Source, passages)), (value,), (value,))


def look_alikes(group: str, number: int, draw: random.Random) -> Example:
    forms = _forms()[group]
    rounds, which = divmod(number, len(forms))
    form, layout = _Form(**forms[which]), _LAYOUTS[(rounds + which) % len(_LAYOUTS)]
    count = _PASSAGES // 2 if layout == "among prose" else _PASSAGES
    keys, values = _values(form.keys, count, draw), _values(form.value, count, draw)
    filler, passages = draw.sample(prose(_SENTENCES), _PASSAGES), []
    for key, value, sentences in zip(keys, values, filler, strict=False):
        text = form.text(key, value, draw, whole=layout != "within prose")
        passages.append(f" {text} ".join(sentences) if layout == "within prose" else text)
    passages += map(" ".join, filler[count:])
    draw.shuffle(passages)
    return _example(form, keys[0], values[0], rounds % 2 == 0, passages)


def _filled(wording: str, key: str, value: str, draw: random.Random) -> str:
    """Each other blank gets a value of its own."""
    given = {"key": key, "Key": key.capitalize(), "value": value}
    return "".join(
        text + (format(given.get(blank) or _value(blank, draw), spec or "") if blank else "")
        for text, blank, spec, _ in string.Formatter().parse(wording)
    )


def roles(group: str, number: int, draw: random.Random) -> Example:
    """The reply is opened with the key's name, since small models otherwise fail most of these anyway."""
    forms = _forms("roles.toml")[group]
    form = forms[number % len(forms)]
    keys, values = (_values(form[kind], _PASSAGES, draw) for kind in ("keys", "value"))
    wordings = cycle(draw.sample(form["wordings"], len(form["wordings"])))
    passages = [_filled(next(wordings), key, value, draw) for key, value in zip(keys, values, strict=True)]
    draw.shuffle(passages)
    question, opening = (_filled(form[part], keys[0], "", draw) for part in ("question", "opening"))
    return Example(question, list(map(Source, passages)), (values[0],), (values[0],), opening=opening)


def _changed(kind: str, old: str, draw: random.Random) -> str:
    """A number may merely lose or gain a digit, which leaves most of its tokens as they were."""
    near = [f"{old}0", f"1{old}", old[1:].lstrip("0")] if old.isdigit() else []
    others = [value for value in _values(kind, 3, draw) if value != old]
    return draw.choice([value for value in near + others if value])


def edits(group: str, number: int, draw: random.Random) -> Example:
    """The store knows a passage, and the prompt has it with another value."""
    forms = _forms()[group]
    rounds, which = divmod(number, len(forms))
    form = _Form(**forms[which])
    key, old = _value(form.keys, draw), _value(form.value, draw)
    new, seed = _changed(form.value, old, draw), draw.random()
    closing, *others = map(" ".join, draw.sample(prose(_SENTENCES), 3))
    known, shown = (f"{form.text(key, value, random.Random(seed))} {closing}" for value in (old, new))
    place = draw.randint(0, len(others))
    example = _example(form, key, new, rounds % 2 == 0, [*others[:place], shown, *others[place:]])
    return replace(example, known=tuple(map(Source, [known, *others])), stale=old)


def tables(number: int, draw: random.Random) -> Example:
    """One cell of a table, which stands among prose."""
    items, columns = _values("goods", 6, draw), _values("city", 3, draw)
    cells = _values("number", len(items) * len(columns), draw)
    rows = [["crates sold", *columns], *([item, *cells[at :: len(items)]] for at, item in enumerate(items))]
    passages = list(map(" ".join, draw.sample(prose(2 * _SENTENCES), 3)))
    passages.insert(number % 4, "\n".join(f"| {' | '.join(row)} |" for row in rows))
    row, column = draw.choice(rows[1:]), draw.randint(1, len(columns))
    question = f"How many crates of {row[0]} were sold in {rows[0][column]}?"
    return Example(question, list(map(Source, passages)), (row[column],), (row[column],))
