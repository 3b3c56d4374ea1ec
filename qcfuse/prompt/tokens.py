"""A prompt as the engines see it: token ids, with the spans whose KV may come from the store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from qcfuse.errors import TooLongError
from qcfuse.utils.hashing import Roles

# A prompt as the engines see it: token ids, with the spans whose KV may come from the store.


class Chunk(NamedTuple):
    """The tokens of one KV entry."""

    tokens: tuple[int, ...]
    passage_id: str
    """Names the passage and its tenant."""
    template_primer: tuple[int, ...] = ()
    """What stands between the primer and the chunk while it is encoded."""


class Span(NamedTuple):
    """`length` tokens of a chunk, from its token `first` on, which stand at position `start` of a prompt."""

    chunk: Chunk
    start: int
    first: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Prompt:
    tokens: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    """In order. All that stands before, between and after them is computed."""
    question: tuple[int, ...] = ()
    """What the probe runs, as if it followed the last span."""
    roles: Roles = ()
    """For the eviction policy."""
    found: bool = False
    """Whether the spans were found in the caller's own text, which may open a later prompt."""
    history: int = 0
    """With `found`: how many of its tokens are a chat's earlier turns, up to the end of the last reply."""

    def __post_init__(self) -> None:
        end = 0
        for span in self.spans:
            expected = span.chunk.tokens[span.first : span.first + span.length]
            if span.start < end or span.first < 0 or not 0 < span.length == len(expected):
                raise ValueError("A span overlaps another, or lies outside its passage.")
            if self.tokens[span.start : (end := span.end)] != expected:
                raise ValueError("A span's tokens are not its passage's.")
        if end >= len(self.tokens) or (self.spans and not self.question):
            raise ValueError("The prompt lacks a question.")

    @classmethod
    def around(
        cls, prefix: Sequence[int], chunks: Sequence[Chunk], question: Sequence[int], roles: Roles = ()
    ) -> "Prompt":
        """Whole chunks, end to end, between a prefix and a question."""
        starts = accumulate((len(chunk.tokens) for chunk in chunks), initial=len(prefix))
        spans = (Span(chunk, at, 0, len(chunk.tokens)) for chunk, at in zip(chunks, starts, strict=False))
        tokens = (*prefix, *chain.from_iterable(chunk.tokens for chunk in chunks), *question)
        return cls(tokens, tuple(spans), tuple(question), roles)

    def beyond(self, cached: int) -> "Prompt":
        """With only what its spans have after the first `cached` positions."""
        cuts = ((span, max(0, cached - span.start)) for span in self.spans if span.end > cached)
        spans = (Span(s.chunk, s.start + cut, s.first + cut, s.length - cut) for s, cut in cuts)
        return replace(self, spans=tuple(spans))

    @property
    def chunks(self) -> list[Chunk]:
        return [span.chunk for span in self.spans]

    @property
    def extent(self) -> range:
        """From the start of the first span to the end of the last."""
        return range(self.spans[0].start, self.spans[-1].end) if self.spans else range(0)

    @property
    def prefix(self) -> tuple[int, ...]:
        """What stands before the first span, such as the system prompt and earlier turns. Its KV is exact."""
        return self.tokens[: self.extent.start]

    @cached_property
    def context(self) -> tuple[int, ...]:
        """The positions of the spans' tokens."""
        return tuple(chain.from_iterable(range(span.start, span.end) for span in self.spans))


# Refusing a prompt that a model cannot hold. Nothing is ever truncated.

_MAX_CHARACTERS_A_TOKEN = 64


class ContextWindow(NamedTuple):
    tokens: int
    """The most positions that are served rightly."""
    name: str
    """What sets that limit, such as "context window of MODEL"."""

    def check_characters(self, count: int, what: str) -> None:
        """A quick refusal of what would be slow even to tokenise or embed."""
        if count > self.tokens * _MAX_CHARACTERS_A_TOKEN:
            raise self._overflow(
                f"{what} has {count:,} characters, far more than the {self.name} "
                f"({self.tokens:,} tokens) can hold. Send less text."
            )

    def room_after(self, tokens: int, what: str, remedy: str) -> int:
        if tokens >= self.tokens:
            raise self._overflow(
                f"{what} has {tokens:,} tokens, which leaves no room for an answer in the {self.name} "
                f"({self.tokens:,} tokens). {remedy}"
            )
        return self.tokens - tokens

    def _overflow(self, message: str) -> TooLongError:
        error = TooLongError(message)
        error.tokens = self.tokens
        return error
