"""Refusing a prompt that a model cannot hold. Nothing is ever truncated."""

from typing import NamedTuple

from qcfuse.errors import TooLongError

_MOST_CHARACTERS_A_TOKEN = 64


class Window(NamedTuple):
    tokens: int
    """The most positions that are served rightly."""
    name: str
    """What sets that limit, such as "context window of MODEL"."""

    def check_characters(self, count: int, what: str) -> None:
        """A quick refusal of what would be slow even to tokenise or embed."""
        if count > self.tokens * _MOST_CHARACTERS_A_TOKEN:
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
