"""How alike some short texts are worded. A long prompt has thousands, so they are taken apart together."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count

import numpy as np
from numpy.typing import NDArray

from qcfuse.prompt.spelling import WORD

_ATOM = re.compile(rf"\d(?:[\d.,:/-]*\d)?|{WORD}|\S|\t")
_ROW = re.compile(r"(?:[^|\t;,]{0,60}(?:[|\t;]|,(?! ))){2}|[^:=]{1,30}[:=] ?\S+(?: \S+)?$")


def _signs(atom: str) -> tuple[str, str, str]:
    """What stands for a word or a mark: among a text's words, in its shape, and in the shape of a row."""
    word = "0" if atom[0].isdigit() else atom
    kind = "X" if word[0].isupper() else word
    return word.lower(), kind, "X" if word[0].isalpha() else kind


class Wordings:
    """A text's shape is its words and marks, with one sign for any number and another for any name.

    Its wording is its shape and its very words. In a table's row every word counts as a name.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        parted = list(map(_ATOM.findall, texts))
        atoms: dict[str, int] = defaultdict(count().__next__)
        signs: dict[str, int] = defaultdict(count().__next__)
        each = np.fromiter(map(atoms.__getitem__, chain.from_iterable(parted)), int)
        table = np.fromiter(map(signs.__getitem__, chain.from_iterable(map(_signs, atoms))), int)
        words, kinds, row_kinds = table.reshape(-1, 3)[each].T
        owners = np.repeat(np.arange(len(texts)), np.fromiter(map(len, parted), int))
        in_row = np.array([bool(_ROW.match(text)) for text in texts], bool)[owners]
        kinds = np.where(in_row, row_kinds, kinds)
        in_shape = (np.diff(kinds, prepend=-1) != 0) | (np.diff(owners, prepend=-1) != 0)
        self._shapes = kinds[in_shape]
        self._shape_starts = np.searchsorted(owners[in_shape], np.arange(len(texts) + 1)).tolist()

        in_words = in_shape | ~in_row
        features = np.concatenate([np.where(in_row, kinds, words)[in_words], self._shapes + len(signs)])
        holders = np.concatenate([owners[in_words], owners[in_shape]])
        self._sizes = np.bincount(holders, minlength=len(texts))
        # How often each text has each feature, with a feature's texts together.
        pairs, self._counts = np.unique(features * len(texts) + holders, return_counts=True)
        held, self._holders = np.divmod(pairs, max(len(texts), 1))
        self._runs = np.stack([np.searchsorted(held, held), np.searchsorted(held, held, "right")])

    def shape(self, number: int) -> NDArray[np.int_]:
        return self._shapes[self._shape_starts[number] : self._shape_starts[number + 1]]

    def likeness(self, numbers: Sequence[int]) -> NDArray[np.float64]:
        """[numbers, texts]: the share of two texts' wording that they have in common. No number repeats."""
        rows = np.full(len(self._sizes), -1)
        rows[numbers] = np.arange(len(numbers))
        own = np.flatnonzero((row := rows[self._holders]) >= 0)
        starts, ends = self._runs[:, own]
        lengths = ends - starts
        alike = np.arange(lengths.sum()) + np.repeat(ends - lengths.cumsum(), lengths)
        common = np.minimum(self._counts[alike], np.repeat(self._counts[own], lengths))
        cells = np.repeat(row[own] * len(rows), lengths) + self._holders[alike]
        shared = np.bincount(cells, common, len(numbers) * len(rows)).reshape(len(numbers), len(rows))
        return 2 * shared / (self._sizes + self._sizes[numbers, None])
