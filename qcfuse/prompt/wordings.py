"""The statements of a sentence, and how alike some statements are worded.

A passage comes in many prompts, so what is known of each of its sentences is worked out once and kept.
Words and marks are held as their hashes, packed into bytes, since those of a whole prompt join quickly.
"""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcfuse.prompt.spelling import WORD

FEWEST_IN_A_CLAUSE = 5
_FEWEST_IN_A_SENTENCE = 3
_STEM = 5
_KEPT_SENTENCES, _LONGEST_KEPT = 1 << 15, 1000
_HASH_BYTES = 8

_CLAUSE = re.compile(r"(?:[^,;|()\uff0c\uff1b]++|,(?! ))+")
_ATOM = re.compile(rf"\d(?:[\d.,:/-]*\d)?|{WORD}|\S|\t")
_ROW = re.compile(r"(?:[^|\t;,]{0,60}(?:[|\t;]|,(?! ))){2}|[^:=]{1,30}[:=] ?\S+(?: \S+)?$")
_WORD, _OPENING = re.compile(WORD), re.compile(r"(?:^|(?<=[.:?!] ))[A-Z][a-z]")


class Wording(NamedTuple):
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


def _wording(sentence: str, chars: range) -> Wording | None:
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
    return Wording(chars, is_whole, _packed(shape), _packed(features), stems_of(text))


def _statements(sentence: str, _namespace: str | None) -> tuple[Wording, ...]:
    parts = dict.fromkeys([range(len(sentence)), *(range(*own.span()) for own in _CLAUSE.finditer(sentence))])
    return tuple(filter(None, (_wording(sentence, chars) for chars in parts)))


_kept_statements = lru_cache(_KEPT_SENTENCES)(_statements)
forget_sentences = _kept_statements.cache_clear


def statements_of(sentence: str, namespace: str | None) -> tuple[Wording, ...]:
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
        owners, places = self._among(vocabulary)
        shared = np.zeros((len(self.sizes), len(others.sizes)))
        if len(owners):
            firsts = np.flatnonzero(np.diff(owners, prepend=-1))
            holders = np.ascontiguousarray(others.having(vocabulary).T, np.int32)
            shared[owners[firsts]] = np.add.reduceat(holders[places], firsts)
        return 2 * shared.T / (self.sizes + others.sizes[:, None])
