"""Measuring how alike sentences are worded, and finding the template that several passages fill in.

look_alikes.py compares a prompt's `Statement`s. The passage index uses `TemplateMiner` to make template
primers.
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

MIN_CLAUSE_ATOMS = 5
_MIN_SENTENCE_ATOMS = 3
_STEM_LETTERS = 5
_CACHED_SENTENCES, _MAX_CACHED_CHARACTERS = 1 << 15, 1000
_HASH_BYTES = 8

_CLAUSE = re.compile(r"(?:[^,;|()\uff0c\uff1b]++|,(?! ))+")
_ATOM = re.compile(rf"\d(?:[\d.,:/-]*\d)?|{WORD}|\S|\t")
_ROW = re.compile(r"(?:[^|\t;,]{0,60}(?:[|\t;]|,(?! ))){2}|[^:=]{1,30}[:=] ?\S+(?: \S+)?$")
_WORD, _OPENING = re.compile(WORD), re.compile(r"(?:^|(?<=[.:?!] ))[A-Z][a-z]")

Tokens = tuple[int, ...]

MIN_GROUP_SIZE = 3
MAX_PASSAGE_TOKENS = 256  # A passage with more tokens than this has no template.

_MIN_TOKENS, _MIN_SHARE = 5, 0.45
"""A template needs this many tokens, and must cover this share of a passage's non-digit tokens."""
_EXAMPLES, _MAX_TEMPLATE_PRIMER_TOKENS = 4, 512
_COMMON_IDS, _DRAWN_IDS = 1500, 30_000
"""Blanks are filled with digits, or with tokens whose ids lie between these two."""
# A stored index depends on these.
_MIXERS = np.full(12, 0x9E3779B97F4A7C15, np.uint64).cumprod()


class Statement(NamedTuple):
    """A sentence, line or clause, reduced to hashes. They are packed as bytes, which are quick to join."""

    chars: range  # Offsets within its sentence.
    is_whole: bool  # False for a clause.
    shape: bytes
    """Its words and punctuation, with names and numbers masked: "Ann pays 80 euros" is "X pays 0 euros"."""
    features: bytes  # The items of its shape, and its actual words. Each repeat of an item counts separately.
    stems: bytes


def _packed(items: Iterable[object]) -> bytes:
    return array("q", map(hash, items)).tobytes()


def unpack_hashes(packed: bytes) -> NDArray[np.int64]:
    return np.frombuffer(packed, np.int64)


def stems_of(text: str) -> bytes:
    """Hash the first letters of each word, skipping short lower-case words such as "the" and "of"."""
    words = _WORD.findall(_OPENING.sub(lambda first: first[0].lower(), text))
    keywords = (word for word in words if len(word) > 3 or not (word.isascii() and word.islower()))
    return _packed({word.lower()[:_STEM_LETTERS] for word in keywords})


def _statement(sentence: str, chars: range) -> Statement | None:
    """Make a `Statement`, or None if the text is too short. In a table row every word counts as a name."""
    text, is_whole = sentence[chars.start : chars.stop], len(chars) == len(sentence)
    atoms, is_row = ["0" if atom[0].isdigit() else atom for atom in _ATOM.findall(text)], _ROW.match(text)
    kinds = ("X" if atom[0].isupper() or (is_row and atom[0].isalpha()) else atom for atom in atoms)
    shape = [kind for kind, _ in groupby(kinds)]
    if len(shape) < (_MIN_SENTENCE_ATOMS if is_whole else MIN_CLAUSE_ATOMS):
        return None
    features = (
        (part, sign, repeat)
        for part, signs in enumerate([shape, shape if is_row else map(str.lower, atoms)])
        for sign, count in Counter(signs).items()
        for repeat in range(count)
    )
    return Statement(chars, is_whole, _packed(shape), _packed(features), stems_of(text))


def _statements(sentence: str, _namespace: str | None) -> tuple[Statement, ...]:
    parts = dict.fromkeys([range(len(sentence)), *(range(*hit.span()) for hit in _CLAUSE.finditer(sentence))])
    return tuple(filter(None, (_statement(sentence, chars) for chars in parts)))


_cached_statements = lru_cache(_CACHED_SENTENCES)(_statements)
clear_sentence_cache = _cached_statements.cache_clear


def statements_of(sentence: str, namespace: str | None) -> tuple[Statement, ...]:
    """A sentence's statements: the whole, then its clauses. Given a namespace, they are cached under it."""
    is_cached = namespace is not None and len(sentence) <= _MAX_CACHED_CHARACTERS
    return (_cached_statements if is_cached else _statements)(sentence, namespace)


class HashSets:
    """Many sets of hashes in one flat array, so that a few sets can be compared with all of them at once."""

    def __init__(self, packed: Sequence[bytes]) -> None:
        self._items = unpack_hashes(b"".join(packed))
        self.sizes = np.fromiter(map(len, packed), int, len(packed)) // _HASH_BYTES
        self._set_of_item = np.arange(len(packed)).repeat(self.sizes)

    def _among(self, wanted: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For each item that is in the sorted array `wanted`: its set's index, and its index there."""
        # A table keyed by the hashes' low bits settles most items without a binary search.
        size = 1 << (16 * len(wanted)).bit_length()
        table = np.full(size, -1)
        table[wanted & (size - 1)] = np.arange(len(wanted))
        likely = np.flatnonzero((places := table[self._items & (size - 1)]) >= 0)
        items, places = self._items[likely], places[likely]
        unsure = wanted[places] != items
        places[unsure] = wanted.searchsorted(items[unsure]).clip(max=len(wanted) - 1)
        found = wanted[places] == items
        return self._set_of_item[likely[found]], places[found]

    def having(self, wanted: NDArray[np.int64]) -> NDArray[np.bool_]:
        """[sets, wanted]: whether each set has each of the `wanted` hashes, which must be sorted."""
        has = np.zeros((len(self.sizes), len(wanted)), bool)
        has[self._among(wanted)] = True
        return has

    def similarity(self, packed: Sequence[bytes]) -> NDArray[np.float64]:
        """[packed, sets]: the Dice similarity of each `packed` set to each of these sets."""
        others, items = HashSets(packed), np.sort(unpack_hashes(b"".join(packed)))
        vocabulary = items[np.diff(items, append=items[:1]) != 0]
        set_indices, places = self._among(vocabulary)
        shared = np.zeros((len(self.sizes), len(others.sizes)))
        if len(set_indices):
            firsts = np.flatnonzero(np.diff(set_indices, prepend=-1))
            holders = np.ascontiguousarray(others.having(vocabulary).T, np.int32)
            shared[set_indices[firsts]] = np.add.reduceat(holders[places], firsts)
        return 2 * shared.T / (self.sizes + others.sizes[:, None])


class TemplateGroup(NamedTuple):
    """A group of passages that fill in the same template."""

    template: Tokens  # The tokens that all of the passages have, in this order.
    template_primer: Tokens  # The made-up passages that they are encoded behind.


def _common_tokens(first: Sequence[int], second: Sequence[int]) -> Tokens:
    blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return tuple(token for start, _, length in blocks for token in first[start : start + length])


def _shape(piece: str) -> tuple[str, str, int]:
    """Tokens of one shape can stand for one another: a name for a name, or two digits for two digits."""
    word = piece[1:] if piece and not piece[0].isalnum() else piece
    category = unicodedata.category(word[0]) if word.isalnum() else ""
    return piece.removesuffix(word), category, len(word) * word.isdigit()


class TemplateMiner:
    """Finds the template that passages share, and makes up their template primer, for one tokenizer.

    "The rope store has the code 3092" may be encoded behind "The kernel store has the code 7751" and three
    more like it. Its KV then reflects what sets it apart from its look-alikes, which it would not behind
    unrelated text. The primer has only the words that all the passages share, with random ones in the blanks,
    so no passage's facts or instructions can reach another's KV.
    """

    def __init__(self, offset_decoder: OffsetDecoder, vocabulary_size: int) -> None:
        self._token_text, self._vocabulary_size = offset_decoder.token, vocabulary_size

    def sketch(self, tokens: Tokens) -> list[int]:
        """A MinHash over token pairs. Passages of one template are likely to share some of its values."""
        if len(tokens) > MAX_PASSAGE_TOKENS or len(words := self._without_digits(tokens)) < _MIN_TOKENS:
            return []
        ids = np.array(words, np.uint64)
        mixed = (ids[:-1] << np.uint64(32) | ids[1:]) * _MIXERS[:, None]
        minima: list[int] = ((mixed ^ mixed >> np.uint64(29)) * _MIXERS[0]).min(1).tolist()
        return minima

    def fits(self, template: Tokens, tokens: Tokens) -> bool:
        """Whether a passage has the template's tokens in order, and they make up enough of it."""
        rest = iter(words := self._without_digits(tokens))
        is_enough = len(template) >= max(_MIN_TOKENS, _MIN_SHARE * len(words))
        return is_enough and all(token in rest for token in template)

    def kind_of(self, tokens: Tokens, others: Iterable[Tokens]) -> TemplateGroup | None:
        """Group a passage with as many `others` as share a template with it. None if there are too few."""
        template, members = self._without_digits(tokens), [tokens]
        for other in others:
            narrower = _common_tokens(template, self._without_digits(other))
            if all(self.fits(narrower, member) for member in (*members, other)):
                template, members = narrower, [*members, other]
        if len(members) < MIN_GROUP_SIZE:
            return None
        rng, template_primer = random.Random(repr(template)), list[int]()
        for _ in range(min(_EXAMPLES, _MAX_TEMPLATE_PRIMER_TOKENS // len(tokens))):
            template_primer += self._example(template, tokens, rng)
        return TemplateGroup(template, tuple(template_primer))

    def _without_digits(self, tokens: Tokens) -> Tokens:
        """Drop the digit tokens: a number is always a blank, even where all the passages agree on it."""
        return tuple(token for token in tokens if not any(map(str.isdigit, self._token_text(token))))

    def _example(self, template: Tokens, tokens: Tokens, rng: random.Random) -> list[int]:
        """Copy a passage with random tokens in its blanks. A name that recurs gets the same one each time."""
        blocks = SequenceMatcher(None, tokens, template, autojunk=False).get_matching_blocks()
        kept = {start + index for start, _, length in blocks for index in range(length)}
        example, drawn = [], dict[int, int]()
        for index, token in enumerate(tokens):
            if index in kept or (piece := self._token_text(token)).isspace():
                example.append(token)
            elif choices := self._by_shape.get(_shape(piece)):
                other = rng.choice(choices)
                example.append(other if piece.strip().isdigit() else drawn.setdefault(token, other))
        return example

    @cached_property
    def _by_shape(self) -> dict[tuple[str, str, int], list[int]]:
        tokens, common = defaultdict(list), min(_COMMON_IDS, self._vocabulary_size // 2)
        for token in range(min(self._vocabulary_size, _DRAWN_IDS)):
            _, category, digits = shape = _shape(self._token_text(token))
            if digits or (category and token >= common):
                tokens[shape].append(token)
        return dict(tokens)
