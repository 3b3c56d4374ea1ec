"""A prompt as the engines see it (`Prompt`), and the limit on its length (`ContextWindow`)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from qcfuse.errors import TooLongError
from qcfuse.utils.hashing import Roles

_MAX_CHARACTERS_PER_TOKEN = 64


class Chunk(NamedTuple):
    """A passage's tokens, which have one KV entry in the store."""

    tokens: tuple[int, ...]
    passage_id: str  # A hash of the tenant and the passage's text.
    template_primer: tuple[int, ...] = ()
    """Made-up passages of the same template, put between the primer and the chunk while it is encoded."""


class Span(NamedTuple):
    """Where a chunk, or a part of one, stands in a prompt."""

    chunk: Chunk
    start: int  # The position in the prompt.
    first: int  # The index of the span's first token within the chunk.
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True)
class Prompt:
    """A prompt's token ids, with the spans whose KV may come from the store."""

    tokens: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    """In order of position. The tokens before, between and after them are always computed."""
    question: tuple[int, ...] = ()  # The tokens that the probe runs, as if they followed the last span.
    roles: Roles = ()  # The position at which each role's text starts, for the eviction policy.
    find_mode: bool = False
    """Whether find mode handled it. The caller wrote such a prompt, so a later one may start with it."""
    history: int = 0
    """In find mode: how many tokens belong to a chat's earlier turns, up to the end of the last reply."""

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
    def from_chunks(
        cls, prefix: Sequence[int], chunks: Sequence[Chunk], question: Sequence[int], roles: Roles = ()
    ) -> "Prompt":
        """Build the prompt that consists of a prefix, whole chunks end to end, and a question."""
        starts = accumulate((len(chunk.tokens) for chunk in chunks), initial=len(prefix))
        spans = (
            Span(chunk, start, 0, len(chunk.tokens)) for chunk, start in zip(chunks, starts, strict=False)
        )
        tokens = (*prefix, *chain.from_iterable(chunk.tokens for chunk in chunks), *question)
        return cls(tokens, tuple(spans), tuple(question), roles)

    def after_prefix(self, cached: int) -> "Prompt":
        """The same prompt, with its spans trimmed to leave out the first `cached` positions."""
        cuts = ((span, max(0, cached - span.start)) for span in self.spans if span.end > cached)
        spans = (Span(s.chunk, s.start + cut, s.first + cut, s.length - cut) for s, cut in cuts)
        return replace(self, spans=tuple(spans))

    @property
    def chunks(self) -> list[Chunk]:
        return [span.chunk for span in self.spans]

    @property
    def extent(self) -> range:
        """The positions from the start of the first span to the end of the last."""
        return range(self.spans[0].start, self.spans[-1].end) if self.spans else range(0)

    @property
    def prefix(self) -> tuple[int, ...]:
        """The tokens before the first span, such as the system prompt and history. Their KV is exact."""
        return self.tokens[: self.extent.start]

    @cached_property
    def context(self) -> tuple[int, ...]:
        """The positions of the spans' tokens."""
        return tuple(chain.from_iterable(range(span.start, span.end) for span in self.spans))


class ContextWindow(NamedTuple):
    """The limit on a prompt's length. A longer prompt is refused, and never truncated."""

    tokens: int  # The most positions that the engine serves correctly.
    name: str  # What sets that limit, such as "context window of MODEL".

    def check_characters(self, count: int, what: str) -> None:
        """Refuse, before any slow tokenising or embedding, a text that is far too long to fit."""
        if count > self.tokens * _MAX_CHARACTERS_PER_TOKEN:
            raise self._overflow(
                f"{what} has {count:,} characters, far more than the {self.name} "
                f"({self.tokens:,} tokens) can hold. Send less text."
            )

    def room_for_answer(self, tokens: int, what: str, remedy: str) -> int:
        """Return how many tokens are left for the answer, or raise `TooLongError` if none are."""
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
