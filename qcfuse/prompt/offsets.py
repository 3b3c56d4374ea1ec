"""Token ids as text again, with the place of each token in it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

WORD = r"[^\W\u0e00-\u0eff\u2e80-\ud7ff]+|\w"
"""In a script without spaces, each character counts as one."""
QUESTION_MARKS = frozenset("?\uff1f\u061f")

# A full stop after a capital is an initial's, and one before a small letter an abbreviation's.
# It opens with a class of characters, for which the search is several times quicker.
_SENTENCE_END = re.compile(
    r"[\n\\.?!\u061f\u0964\u3002\uff01\uff1f](?:(?<=\\)n|(?<=[\n\u3002\uff01\uff1f])"
    r"|(?:(?<=[?!\u061f\u0964])|(?<=[^A-Z\s]\.)(?!\s[a-z])|(?<=[A-Z]{2}\.))(?=\s))"
)
_PART_OF_A_CHARACTER = "\ufffd"


class DecodedText(NamedTuple):
    text: str
    starts: list[int]
    """Where in the text each token begins, and then where the last ends."""

    def chars(self, tokens: range) -> range:
        return range(self.starts[tokens.start], self.starts[tokens.stop])

    def tokens(self, chars: range) -> range:
        """Those that have any of these characters."""
        first = self.starts[bisect_right(self.starts, chars.start) - 1]
        return range(bisect_left(self.starts, first), bisect_left(self.starts, chars.stop))

    def of(self, tokens: range) -> str:
        return self.text[self.starts[tokens.start] : self.starts[tokens.stop]]


class OffsetDecoder:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, markup: frozenset[int]) -> None:
        self._tokenizer, self._markup = tokenizer, list(markup)
        # A tokenizer may drop the space that opens a text, so each token is decoded behind another.
        lead = tokenizer.encode("a", add_special_tokens=False).ids
        size = len(tokenizer.decode(lead))
        self.token = lru_cache(1 << 17)(
            lambda token: tokenizer.decode([*lead, token], skip_special_tokens=False)[size:]
        )
        # Tables by token, which are filled as tokens come. Their last row is for any id that has no text.
        rows = max([tokenizer.get_vocab_size(), *tokenizer.get_added_tokens_decoder()]) + 2
        self._pieces, self._lengths = np.empty(rows, object), np.full(rows, -1)
        self._is_partial = np.zeros(rows, bool)

    def __call__(self, tokens: ArrayLike) -> DecodedText:
        """Where several tokens share a character, the last has it."""
        return self._spell(np.asarray(tokens, int), hidden=())

    def without_markup(self, tokens: ArrayLike) -> DecodedText:
        """With line ends in place of the chat template's special tokens."""
        ids = np.asarray(tokens, int)
        return self._spell(ids, hidden=np.flatnonzero(np.isin(ids, self._markup)).tolist())

    def _spell(self, tokens: NDArray[np.int_], hidden: Sequence[int]) -> DecodedText:
        rows = np.minimum(tokens, len(self._pieces) - 1)
        for row in set(rows[self._lengths[rows] < 0].tolist()):
            piece = self._pieces[row] = self.token(row)
            self._is_partial[row], self._lengths[row] = _PART_OF_A_CHARACTER in piece, len(piece)
        pieces, lengths, last = self._pieces[rows].tolist(), self._lengths[rows], -2
        for at in np.flatnonzero(self._is_partial[rows]).tolist():
            if at > last + 1:
                stream = DecodeStream(skip_special_tokens=False)
            pieces[at], last = stream.step(self._tokenizer, int(tokens[at])) or "", at
            lengths[at] = len(pieces[at])
        for at in hidden:
            pieces[at] = "\n" * len(pieces[at])
        return DecodedText("".join(pieces), [0, *lengths.cumsum().tolist()])


def sentences(text: str, within: range) -> Iterator[range]:
    """Their characters, without the space around them. The end of a line ends one too."""
    start = within.start
    marks = _SENTENCE_END.finditer(text, within.start, within.stop)
    ends = [(mark.start() if mark[0] == r"\n" else mark.end(), mark.end()) for mark in marks]
    for end, after in (*ends, (within.stop, within.stop)):
        if own := (part := text[start:end]).strip():
            yield range(first := start + len(part) - len(part.lstrip()), first + len(own))
        start = after
