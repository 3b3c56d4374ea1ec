"""The template that several passages fill in, and the made-up passages that they are encoded behind.

A passage that is encoded behind unrelated text never learns what sets it apart from its kin, so the model
later copies a value from the wrong one. Behind passages of its own template it does. Those are made up from
the words that all the kin share, with the blanks filled in at random. So they hold nothing that the passage
itself lacks, and no passage's facts or instructions reach another's KV.
"""

import random
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.prompt.offsets import WORD, OffsetDecoder

# The statements of a sentence, and how alike some statements are worded.
#
# A passage comes in many prompts, so what is known of each of its sentences is worked out once and kept.
# Words and marks are held as their hashes, packed into bytes, since those of a whole prompt join quickly.

FEWEST_IN_A_CLAUSE = 5
_FEWEST_IN_A_SENTENCE = 3
_STEM = 5
_KEPT_SENTENCES, _LONGEST_KEPT = 1 << 15, 1000
_HASH_BYTES = 8

_CLAUSE = re.compile(r"(?:[^,;|()\uff0c\uff1b]++|,(?! ))+")
_ATOM = re.compile(rf"\d(?:[\d.,:/-]*\d)?|{WORD}|\S|\t")
_ROW = re.compile(r"(?:[^|\t;,]{0,60}(?:[|\t;]|,(?! ))){2}|[^:=]{1,30}[:=] ?\S+(?: \S+)?$")
_WORD, _OPENING = re.compile(WORD), re.compile(r"(?:^|(?<=[.:?!] ))[A-Z][a-z]")


class Statement(NamedTuple):
    """Of a sentence, a line or a clause."""

    chars: range
    """Within its sentence."""
    is_whole: bool
    shape: bytes
    """Its words and marks, with one sign for any number and another for any name."""
    features: bytes
    """Its shape's signs and its very words. Each repeat is a feature of its own."""
    stems: bytes


def _packed(items: Iterable[object]) -> bytes:
    return array("q", map(hash, items)).tobytes()


def hashes(packed: bytes) -> NDArray[np.int64]:
    return np.frombuffer(packed, np.int64)


def stems_of(text: str) -> bytes:
    """Short words in small letters are left out, since they say nothing of what is asked."""
    words = _WORD.findall(_OPENING.sub(lambda first: first[0].lower(), text))
    telling = (word for word in words if len(word) > 3 or not (word.isascii() and word.islower()))
    return _packed({word.lower()[:_STEM] for word in telling})


def _wording(sentence: str, chars: range) -> Statement | None:
    """None if it is too short to compare. In a table's row every word counts as a name."""
    text, is_whole = sentence[chars.start : chars.stop], len(chars) == len(sentence)
    atoms, is_row = ["0" if atom[0].isdigit() else atom for atom in _ATOM.findall(text)], _ROW.match(text)
    kinds = ("X" if atom[0].isupper() or (is_row and atom[0].isalpha()) else atom for atom in atoms)
    shape = [kind for kind, _ in groupby(kinds)]
    if len(shape) < (_FEWEST_IN_A_SENTENCE if is_whole else FEWEST_IN_A_CLAUSE):
        return None
    features = (
        (part, sign, repeat)
        for part, signs in enumerate([shape, shape if is_row else map(str.lower, atoms)])
        for sign, count in Counter(signs).items()
        for repeat in range(count)
    )
    return Statement(chars, is_whole, _packed(shape), _packed(features), stems_of(text))


def _statements(sentence: str, _namespace: str | None) -> tuple[Statement, ...]:
    parts = dict.fromkeys([range(len(sentence)), *(range(*own.span()) for own in _CLAUSE.finditer(sentence))])
    return tuple(filter(None, (_wording(sentence, chars) for chars in parts)))


_kept_statements = lru_cache(_KEPT_SENTENCES)(_statements)
forget_sentences = _kept_statements.cache_clear


def statements_of(sentence: str, namespace: str | None) -> tuple[Statement, ...]:
    """The whole, and then its clauses. They are kept for later prompts of that namespace, if one is given."""
    is_kept = namespace is not None and len(sentence) <= _LONGEST_KEPT
    return (_kept_statements if is_kept else _statements)(sentence, namespace)


class Sets:
    """Sets of hashes, of which some are compared with all."""

    def __init__(self, packed: Sequence[bytes]) -> None:
        self._items = hashes(b"".join(packed))
        self.sizes = np.fromiter(map(len, packed), int, len(packed)) // _HASH_BYTES
        self._owners = np.arange(len(packed)).repeat(self.sizes)

    def _among(self, wanted: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For each item that is among the sorted `wanted`: its set, and its place there."""
        # A table of the hashes' last bits rules out most items, and finds most others, without a search.
        size = 1 << (16 * len(wanted)).bit_length()
        table = np.full(size, -1)
        table[wanted & (size - 1)] = np.arange(len(wanted))
        likely = np.flatnonzero((places := table[self._items & (size - 1)]) >= 0)
        items, places = self._items[likely], places[likely]
        unsure = wanted[places] != items
        places[unsure] = wanted.searchsorted(items[unsure]).clip(max=len(wanted) - 1)
        found = wanted[places] == items
        return self._owners[likely[found]], places[found]

    def having(self, wanted: NDArray[np.int64]) -> NDArray[np.bool_]:
        """[sets, wanted]. Those are sorted."""
        has = np.zeros((len(self.sizes), len(wanted)), bool)
        has[self._among(wanted)] = True
        return has

    def likeness(self, packed: Sequence[bytes]) -> NDArray[np.float64]:
        """[packed, sets]: the share of two sets that they have in common."""
        others, items = Sets(packed), np.sort(hashes(b"".join(packed)))
        vocabulary = items[np.diff(items, append=items[:1]) != 0]
        passage_ids, places = self._among(vocabulary)
        shared = np.zeros((len(self.sizes), len(others.sizes)))
        if len(passage_ids):
            firsts = np.flatnonzero(np.diff(passage_ids, prepend=-1))
            holders = np.ascontiguousarray(others.having(vocabulary).T, np.int32)
            shared[passage_ids[firsts]] = np.add.reduceat(holders[places], firsts)
        return 2 * shared.T / (self.sizes + others.sizes[:, None])


# The template that several passages fill in, and the made-up passages that they are encoded behind.
#
# A passage that is encoded behind unrelated text never learns what sets it apart from its kin, so the model
# later copies a value from the wrong one. Behind passages of its own template it does. Those are made up from
# the words that all the kin share, with the blanks filled in at random. So they hold nothing that the passage
# itself lacks, and no passage's facts or instructions reach another's KV.

Tokens = tuple[int, ...]

FEWEST_KIN = 3
LONGEST_PASSAGE = 256
"""In tokens. A longer passage has no template."""

_MIN_TOKENS, _MIN_SHARE = 5, 0.45
"""A template has so many tokens, and that share of those in a passage that are not digits."""
_EXAMPLES, _MAX_TEMPLATE_PRIMER_TOKENS = 4, 512
_COMMON_IDS, _DRAWN_IDS = 1500, 30_000
"""Blanks are filled with tokens whose ids lie between these, or with digits."""
# A stored index depends on these.
_MIXERS = np.full(12, 0x9E3779B97F4A7C15, np.uint64).cumprod()


class Kind(NamedTuple):
    template: Tokens
    """The tokens that all passages of this kind have, in this order."""
    template_primer: Tokens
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

    def __init__(self, offset_decoder: OffsetDecoder, vocabulary_size: int) -> None:
        self._spell, self._size = offset_decoder.token, vocabulary_size

    def sketch(self, tokens: Tokens) -> list[int]:
        """Passages of one template are likely to share some of these (MinHash, over pairs of tokens)."""
        if len(tokens) > LONGEST_PASSAGE or len(words := self._words(tokens)) < _MIN_TOKENS:
            return []
        ids = np.array(words, np.uint64)
        mixed = (ids[:-1] << np.uint64(32) | ids[1:]) * _MIXERS[:, None]
        least: list[int] = ((mixed ^ mixed >> np.uint64(29)) * _MIXERS[0]).min(1).tolist()
        return least

    def fits(self, template: Tokens, tokens: Tokens) -> bool:
        rest = iter(words := self._words(tokens))
        is_enough = len(template) >= max(_MIN_TOKENS, _MIN_SHARE * len(words))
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
        draw, template_primer = random.Random(repr(template)), list[int]()
        for _ in range(min(_EXAMPLES, _MAX_TEMPLATE_PRIMER_TOKENS // len(tokens))):
            template_primer += self._example(template, tokens, draw)
        return Kind(template, tuple(template_primer))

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
