"""The template that several passages fill in, and the made-up passages that they are encoded behind.

A passage that is encoded behind unrelated text never learns what sets it apart from its kin, so the model
later copies a value from the wrong one. Behind passages of its own template it does. Those are made up from
the words that all the kin share, with the blanks filled in at random. So they hold nothing that the passage
itself lacks, and no passage's facts or instructions reach another's KV.
"""

import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qcfuse.prompt.spelling import Speller

Tokens = tuple[int, ...]

FEWEST_KIN = 3
LONGEST_PASSAGE = 256
"""In tokens. A longer passage has no template."""

_LEAST_TOKENS, _LEAST_SHARE = 5, 0.45
"""A template has so many tokens, and that share of those in a passage that are not digits."""
_EXAMPLES, _MOST_COMPANY_TOKENS = 4, 512
_COMMON_IDS, _DRAWN_IDS = 1500, 30_000
"""Blanks are filled with tokens whose ids lie between these, or with digits."""
# A stored index depends on these.
_MIXERS = np.full(12, 0x9E3779B97F4A7C15, np.uint64).cumprod()


class Kind(NamedTuple):
    template: Tokens
    """The tokens that all passages of this kind have, in this order."""
    company: Tokens
    """The made-up passages."""


def _shared(first: Sequence[int], second: Sequence[int]) -> Tokens:
    blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return tuple(token for start, _, length in blocks for token in first[start : start + length])


def _shape(piece: str) -> tuple[str, str, int]:
    """Tokens of one shape can stand for one another: a name for a name, or two digits for two digits."""
    word = piece[1:] if piece and not piece[0].isalnum() else piece
    category = unicodedata.category(word[0]) if word.isalnum() else ""
    return piece.removesuffix(word), category, len(word) * word.isdigit()


class Templates:
    """For one tokenizer."""

    def __init__(self, speller: Speller, vocabulary_size: int) -> None:
        self._spell, self._size = speller.token, vocabulary_size

    def sketch(self, tokens: Tokens) -> list[int]:
        """Passages of one template are likely to share some of these (MinHash, over pairs of tokens)."""
        if len(tokens) > LONGEST_PASSAGE or len(words := self._words(tokens)) < _LEAST_TOKENS:
            return []
        ids = np.array(words, np.uint64)
        mixed = (ids[:-1] << np.uint64(32) | ids[1:]) * _MIXERS[:, None]
        least: list[int] = ((mixed ^ mixed >> np.uint64(29)) * _MIXERS[0]).min(1).tolist()
        return least

    def fits(self, template: Tokens, tokens: Tokens) -> bool:
        rest = iter(words := self._words(tokens))
        is_enough = len(template) >= max(_LEAST_TOKENS, _LEAST_SHARE * len(words))
        return is_enough and all(token in rest for token in template)

    def kind_of(self, tokens: Tokens, others: Iterable[Tokens]) -> Kind | None:
        """The kind that a passage makes with as many of the `others` as it can, if they are enough."""
        template, kin = self._words(tokens), [tokens]
        for other in others:
            narrower = _shared(template, self._words(other))
            if all(self.fits(narrower, own) for own in (*kin, other)):
                template, kin = narrower, [*kin, other]
        if len(kin) < FEWEST_KIN:
            return None
        draw, company = random.Random(repr(template)), list[int]()
        for _ in range(min(_EXAMPLES, _MOST_COMPANY_TOKENS // len(tokens))):
            company += self._example(template, tokens, draw)
        return Kind(template, tuple(company))

    def _words(self, tokens: Tokens) -> Tokens:
        """A number is always a blank, even where all the kin agree on it."""
        return tuple(token for token in tokens if not any(map(str.isdigit, self._spell(token))))

    def _example(self, template: Tokens, tokens: Tokens, draw: random.Random) -> list[int]:
        """The passage, with each token that the template lacks drawn anew. A name that recurs still does."""
        blocks = SequenceMatcher(None, tokens, template, autojunk=False).get_matching_blocks()
        kept = {start + at for start, _, length in blocks for at in range(length)}
        example, drawn = [], dict[int, int]()
        for at, token in enumerate(tokens):
            if at in kept or (piece := self._spell(token)).isspace():
                example.append(token)
            elif choices := self._by_shape.get(_shape(piece)):
                other = draw.choice(choices)
                example.append(other if piece.strip().isdigit() else drawn.setdefault(token, other))
        return example

    @cached_property
    def _by_shape(self) -> dict[tuple[str, str, int], list[int]]:
        tokens, common = defaultdict(list), min(_COMMON_IDS, self._size // 2)
        for token in range(min(self._size, _DRAWN_IDS)):
            _, category, digits = shape = _shape(self._spell(token))
            if digits or (category and token >= common):
                tokens[shape].append(token)
        return dict(tokens)
