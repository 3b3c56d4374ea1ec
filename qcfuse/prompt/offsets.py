"""Decoding token ids to text with each token's character offset, and splitting text into sentences."""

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
"""A word. In scripts that have no spaces, such as Chinese and Thai, each character counts as one."""
QUESTION_MARKS = frozenset("?\uff1f\u061f")

# A full stop ends no sentence after an initial ("J. Smith") or before a small letter ("e.g. this").
# The pattern starts with a character class, which makes the search several times faster.
_SENTENCE_END = re.compile(
    r"[\n\\.?!\u061f\u0964\u3002\uff01\uff1f](?:(?<=\\)n|(?<=[\n\u3002\uff01\uff1f])"
    r"|(?:(?<=[?!\u061f\u0964])|(?<=[^A-Z\s]\.)(?!\s[a-z])|(?<=[A-Z]{2}\.))(?=\s))"
)
_PART_OF_A_CHARACTER = "\ufffd"


class DecodedText(NamedTuple):
    """Decoded text, which converts between token positions and character offsets."""

    text: str
    starts: list[int]  # The offset at which each token begins, and then the length of the text.

    def chars(self, tokens: range) -> range:
        return range(self.starts[tokens.start], self.starts[tokens.stop])

    def tokens(self, chars: range) -> range:
        """The positions of the tokens that hold any of these characters."""
        first = self.starts[bisect_right(self.starts, chars.start) - 1]
        return range(bisect_left(self.starts, first), bisect_left(self.starts, chars.stop))

    def of(self, tokens: range) -> str:
        return self.text[self.starts[tokens.start] : self.starts[tokens.stop]]


class OffsetDecoder:
    """Decodes token ids to a `DecodedText`. It is thread-safe."""

    def __init__(self, tokenizer: Tokenizer, markup: frozenset[int]) -> None:
        self._tokenizer, self._markup = tokenizer, list(markup)
        # A tokenizer may drop the space that opens a text, so each token is decoded behind another.
        lead = tokenizer.encode("a", add_special_tokens=False).ids
        size = len(tokenizer.decode(lead))
        self.token = lru_cache(1 << 17)(
            lambda token: tokenizer.decode([*lead, token], skip_special_tokens=False)[size:]
        )
        # Tables by token id, filled on first use. The last row stands for any id beyond the vocabulary.
        rows = max([tokenizer.get_vocab_size(), *tokenizer.get_added_tokens_decoder()]) + 2
        self._pieces, self._lengths = np.empty(rows, object), np.full(rows, -1)
        self._is_partial = np.zeros(rows, bool)

    def __call__(self, tokens: ArrayLike) -> DecodedText:
        """Decode tokens. A character that spans several tokens goes to the last of them."""
        return self._decode(np.asarray(tokens, int), hidden=())

    def without_markup(self, tokens: ArrayLike) -> DecodedText:
        """Decode tokens, with newlines in place of the chat template's special tokens."""
        ids = np.asarray(tokens, int)
        return self._decode(ids, hidden=np.flatnonzero(np.isin(ids, self._markup)).tolist())

    def _decode(self, tokens: NDArray[np.int_], hidden: Sequence[int]) -> DecodedText:
        rows = np.minimum(tokens, len(self._pieces) - 1)
        for row in set(rows[self._lengths[rows] < 0].tolist()):
            piece = self._pieces[row] = self.token(row)
            self._is_partial[row], self._lengths[row] = _PART_OF_A_CHARACTER in piece, len(piece)
        pieces, lengths, last = self._pieces[rows].tolist(), self._lengths[rows], -2
        for index in np.flatnonzero(self._is_partial[rows]).tolist():
            if index > last + 1:
                stream = DecodeStream(skip_special_tokens=False)
            pieces[index], last = stream.step(self._tokenizer, int(tokens[index])) or "", index
            lengths[index] = len(pieces[index])
        for index in hidden:
            pieces[index] = "\n" * len(pieces[index])
        return DecodedText("".join(pieces), [0, *lengths.cumsum().tolist()])


def sentences(text: str, within: range) -> Iterator[range]:
    """Yield the character range of each sentence, without surrounding space. A newline also ends one."""
    start = within.start
    marks = _SENTENCE_END.finditer(text, within.start, within.stop)
    ends = [(mark.start() if mark[0] == r"\n" else mark.end(), mark.end()) for mark in marks]
    for end, after in (*ends, (within.stop, within.stop)):
        if stripped := (part := text[start:end]).strip():
            yield range(first := start + len(part) - len(part.lstrip()), first + len(stripped))
        start = after
