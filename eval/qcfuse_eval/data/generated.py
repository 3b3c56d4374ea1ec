"""Synthetic tasks, which need no download.

`generate` hides a few facts among unrelated passages, in the style of RULER. The other tasks have passages
that are hard to tell apart or have been edited. Each wording in forms.toml is crossed with `_LAYOUTS` and
with its two questions. The passages of roles.toml fill one role, but need not share a wording.
"""

import calendar
import random
import string
import tomllib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from qcfuse.example import Example
from qcfuse.types import Source
from qcfuse_eval.data.sample import sentence_runs

DEFAULT_CONTEXT_TOKENS = 1024

_SENTENCES_PER_PASSAGE = 5
_MIN_PASSAGES = 4
_COLOURS = ("amber", "black", "blue", "brown", "golden", "green", "grey", "purple", "red", "silver")
_THINGS = ("badger", "basket", "candle", "falcon", "garden", "hammer", "ladder", "mirror", "saddle", "violin")
_LAYOUTS = ("alike", "among prose", "within prose")
"""All passages have one wording; or half do; or each is other prose, with one sentence of that wording."""
_PASSAGES = 8
_SENTENCES = 2


class _Puzzle(NamedTuple):
    facts: list[str]
    """They must appear in this order."""
    question: str
    needles: list[str]


def _keys(draw: random.Random, count: int) -> list[str]:
    pairs = zip(draw.sample(_COLOURS, count), draw.sample(_THINGS, count), strict=True)
    return [f"the {colour} {thing}" for colour, thing in pairs]


def _numbers(draw: random.Random, count: int) -> list[str]:
    return [str(number) for number in draw.sample(range(10_000, 100_000), count)]


def _multi_key(draw: random.Random) -> _Puzzle:
    codes = dict(zip(_keys(draw, 4), _numbers(draw, 4), strict=True))
    wanted = draw.choice(list(codes))
    facts = [f"The secret code of {key} is {code}." for key, code in codes.items()]
    return _Puzzle(facts, f"What is the secret code of {wanted}?", [codes[wanted]])


def _multi_value(draw: random.Random) -> _Puzzle:
    (key,), codes = _keys(draw, 1), _numbers(draw, 3)
    facts = [f"One secret code of {key} is {code}." for code in codes]
    return _Puzzle(facts, f"What are the three secret codes of {key}?", codes)


def _variable_tracking(draw: random.Random) -> _Puzzle:
    letters = "".join(draw.sample(string.ascii_uppercase, 16))
    *chain, other = (letters[start : start + 4] for start in range(0, 16, 4))
    value, decoy = _numbers(draw, 2)
    facts = [f"Variable {chain[0]} = {value}.", *(f"Variable {b} = {a}." for a, b in pairwise(chain))]
    facts.insert(draw.randrange(len(facts) + 1), f"Variable {other} = {decoy}.")
    return _Puzzle(facts, f"Which three variables are equal to {value}?", chain)


TASKS: dict[str, Callable[[random.Random], _Puzzle]] = {
    "multi-key": _multi_key,
    "multi-value": _multi_value,
    "variable-tracking": _variable_tracking,
}


def generate(
    task: str, count: int, tokens: int, count_tokens: Callable[[str], int], seed: int
) -> list[Example]:
    """Generate `count` examples with about `tokens` of context. Each fact goes in a different passage."""
    filler, examples = sentence_runs(_SENTENCES_PER_PASSAGE), []
    for number in range(count):
        draw = random.Random(f"{task} {seed} {number}")
        facts, question, needles = TASKS[task](draw)
        order = draw.sample(filler, len(filler))
        passages: list[list[str]] = []
        size = count_tokens(" ".join(facts))
        while size < tokens or len(passages) < _MIN_PASSAGES:
            passages.append(list(order[len(passages) % len(order)]))
            size += count_tokens(" ".join(passages[-1]))
        for fact, index in zip(facts, sorted(draw.sample(range(len(passages)), len(facts))), strict=True):
            passages[index].insert(draw.randrange(len(passages[index]) + 1), fact)
        sources = [Source(" ".join(passage)) for passage in passages]
        examples.append(Example(question, sources, (", ".join(needles),), tuple(needles)))
    return examples


class _Form(NamedTuple):
    value: str
    """The kind of value that is asked for."""
    keys: str
    """The kind of value that tells the form's passages apart."""
    before: str
    fact: str
    after: str
    questions: list[str]
    """The first quotes the fact, and the second does not."""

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
    """Generate a question about one of several passages that are worded alike."""
    forms = _forms()[group]
    rounds, which = divmod(number, len(forms))
    form, layout = _Form(**forms[which]), _LAYOUTS[(rounds + which) % len(_LAYOUTS)]
    count = _PASSAGES // 2 if layout == "among prose" else _PASSAGES
    keys, values = _values(form.keys, count, draw), _values(form.value, count, draw)
    filler, passages = draw.sample(sentence_runs(_SENTENCES), _PASSAGES), []
    for key, value, sentences in zip(keys, values, filler, strict=False):
        text = form.text(key, value, draw, whole=layout != "within prose")
        passages.append(f" {text} ".join(sentences) if layout == "within prose" else text)
    passages += map(" ".join, filler[count:])
    draw.shuffle(passages)
    return _example(form, keys[0], values[0], rounds % 2 == 0, passages)


def _filled(wording: str, key: str, value: str, draw: random.Random) -> str:
    """Fill in a wording. Each blank other than the key and the value gets a random value."""
    given = {"key": key, "Key": key.capitalize(), "value": value}
    return "".join(
        text + (format(given.get(blank) or _value(blank, draw), spec or "") if blank else "")
        for text, blank, spec, _ in string.Formatter().parse(wording)
    )


def roles(group: str, number: int, draw: random.Random) -> Example:
    """Generate a question on passages of one role. The reply is begun, or small models would mostly fail."""
    forms = _forms("roles.toml")[group]
    form = forms[number % len(forms)]
    keys, values = (_values(form[kind], _PASSAGES, draw) for kind in ("keys", "value"))
    wordings = cycle(draw.sample(form["wordings"], len(form["wordings"])))
    passages = [_filled(next(wordings), key, value, draw) for key, value in zip(keys, values, strict=True)]
    draw.shuffle(passages)
    question, opening = (_filled(form[part], keys[0], "", draw) for part in ("question", "opening"))
    return Example(question, list(map(Source, passages)), (values[0],), (values[0],), opening=opening)


def _changed(kind: str, old: str, draw: random.Random) -> str:
    """Pick a new value. A number may merely lose or gain a digit, which keeps most of its tokens."""
    near = [f"{old}0", f"1{old}", old[1:].lstrip("0")] if old.isdigit() else []
    others = [value for value in _values(kind, 3, draw) if value != old]
    return draw.choice([value for value in near + others if value])


def edits(group: str, number: int, draw: random.Random) -> Example:
    """Generate a question about an edited passage: the store has the old value, and the prompt the new."""
    forms = _forms()[group]
    rounds, which = divmod(number, len(forms))
    form = _Form(**forms[which])
    key, old = _value(form.keys, draw), _value(form.value, draw)
    new, seed = _changed(form.value, old, draw), draw.random()
    closing, *others = map(" ".join, draw.sample(sentence_runs(_SENTENCES), 3))
    known, shown = (f"{form.text(key, value, random.Random(seed))} {closing}" for value in (old, new))
    place = draw.randint(0, len(others))
    example = _example(form, key, new, rounds % 2 == 0, [*others[:place], shown, *others[place:]])
    return replace(example, known=tuple(map(Source, [known, *others])), stale=old)


def tables(number: int, draw: random.Random) -> Example:
    """Generate a question about one cell of a table that stands among prose."""
    items, columns = _values("goods", 6, draw), _values("city", 3, draw)
    cells = _values("number", len(items) * len(columns), draw)
    rows = [["crates sold", *columns], *([item, *cells[i :: len(items)]] for i, item in enumerate(items))]
    passages = list(map(" ".join, draw.sample(sentence_runs(2 * _SENTENCES), 3)))
    passages.insert(number % 4, "\n".join(f"| {' | '.join(row)} |" for row in rows))
    row, column = draw.choice(rows[1:]), draw.randint(1, len(columns))
    question = f"How many crates of {row[0]} were sold in {rows[0][column]}?"
    return Example(question, list(map(Source, passages)), (row[column],), (row[column],))
