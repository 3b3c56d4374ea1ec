"""Tasks in the style of RULER: a few facts hidden among unrelated passages."""

import random
import string
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from qcfuse.example import Example
from qcfuse.types import Source
from qcfuse_eval.data.sample import prose

DEFAULT_CONTEXT_TOKENS = 1024

_SENTENCES_A_PASSAGE = 5
_FEWEST_PASSAGES = 4
_COLOURS = ("amber", "black", "blue", "brown", "golden", "green", "grey", "purple", "red", "silver")
_THINGS = ("badger", "basket", "candle", "falcon", "garden", "hammer", "ladder", "mirror", "saddle", "violin")


class _Puzzle(NamedTuple):
    facts: list[str]
    """In the order in which they must appear."""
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
    """Each example has about `tokens` of context, with each fact in a passage of its own."""
    filler, examples = prose(_SENTENCES_A_PASSAGE), []
    for number in range(count):
        draw = random.Random(f"{task} {seed} {number}")
        facts, question, needles = TASKS[task](draw)
        order = draw.sample(filler, len(filler))
        passages: list[list[str]] = []
        size = count_tokens(" ".join(facts))
        while size < tokens or len(passages) < _FEWEST_PASSAGES:
            passages.append(list(order[len(passages) % len(order)]))
            size += count_tokens(" ".join(passages[-1]))
        for fact, index in zip(facts, sorted(draw.sample(range(len(passages)), len(facts))), strict=True):
            passages[index].insert(draw.randrange(len(passages[index]) + 1), fact)
        sources = [Source(" ".join(passage)) for passage in passages]
        examples.append(Example(question, sources, (", ".join(needles),), tuple(needles)))
    return examples
