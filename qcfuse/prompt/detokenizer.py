"""Incremental detokenisation, which separates an answer's text from its reasoning and tool calls."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from transformers.convert_slow_tokenizer import bytes_to_unicode

from qcfuse.prompt.grammar import ThinkingState
from qcfuse.prompt.tool_calls import Call, ToolCallParser

THINKING = (("<think>", "</think>"), ("<|channel>", "<channel|>"))
"""The pairs of tokens that enclose a model's thinking. The second pair is Gemma 4's."""
CHANNEL = ("<|start|>", "<|channel|>", "<|message|>")
"""gpt-oss writes several messages. The header of each names its channel, and ends with the third token."""

_BYTES = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}


def _lead(tokenizer: Tokenizer) -> list[int]:
    """Tokens to decode first, since some decoders drop the space that opens a text."""
    return tokenizer.encode("a", add_special_tokens=False).ids


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """The bytes that a token adds to a text, which may be only part of a character."""
    lead = _lead(tokenizer)
    text = tokenizer.decode([*lead, token]).removeprefix(tokenizer.decode(lead))
    if "\ufffd" not in text:
        return text.encode()
    piece = tokenizer.id_to_token(token)
    if byte := re.fullmatch("<0x(..)>", piece):
        return bytes.fromhex(byte[1])
    return b"".join(_BYTES.get(character) or character.encode() for character in piece)


class Piece(NamedTuple):
    """What one token adds to a streamed answer."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    ends_thought: bool = False


def thinking_tokens(tokenizer: Tokenizer) -> tuple[str, str]:
    return next((pair for pair in THINKING if tokenizer.token_to_id(pair[1]) is not None), THINKING[0])


def has_channels(tokenizer: Tokenizer) -> bool:
    return None not in map(tokenizer.token_to_id, CHANNEL)


def thinking_state(tokenizer: Tokenizer, prompt: Sequence[int]) -> ThinkingState:
    """Whether thinking can follow this prompt. Some templates open it themselves, and some close it too."""
    opening, closing = map(tokenizer.token_to_id, thinking_tokens(tokenizer))
    if opening is None or closing is None or closing in prompt[-3:]:
        return "none"
    return "begun" if opening in prompt[-3:] else "possible"


class Detokenizer:
    """Turns one answer's tokens into `Piece`s of text, reasoning and calls, and applies stop strings."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        continues: bool = False,
        reader: ToolCallParser | None = None,
    ) -> None:
        """An answer that `continues` the caller's text keeps its leading space, and thinking stays in it."""
        self.text = self.reasoning = ""
        self.stopped = False
        self._tokenizer, self._stop, self._reader = tokenizer, stop, reader
        self._open, self._close = (
            None if continues else tokenizer.token_to_id(t) for t in thinking_tokens(tokenizer)
        )
        self._thinking = not continues and thinking_state(tokenizer, prompt) == "begun"
        self._has_thought = self._thinking
        self._channel = (
            list(map(tokenizer.token_to_id, CHANNEL)) if has_channels(tokenizer) and not continues else []
        )
        self._header: list[int] | None = None
        self._held = ""
        self._begin_part()
        for token in _lead(tokenizer) if continues else ():
            self._tokens.append(token)
            self._decoded += len(self._decoder.step(tokenizer, token) or "")

    def push(self, token: int) -> Piece:
        if self._header is not None or token in self._channel:
            return self._read_header(token)
        if token == self._open and not self._has_thought and not self.text.strip():
            self._thinking = self._has_thought = True
            self._begin_part()
            return Piece()
        if token == self._close and self._thinking:
            piece = self.flush()
            self._thinking = False
            self._begin_part()
            return piece._replace(ends_thought=True)
        if self._reader and token in self._reader.hidden:
            return Piece()
        self._tokens.append(token)
        return self._release(self._decoder.step(self._tokenizer, token) or "", last=False)

    def flush(self, *, cut: bool = False) -> Piece:
        """Release held-back text, such as a stop string's start. A `cut` answer drops an unfinished call."""
        if self.stopped:
            return Piece()
        return self._release(
            self._tokenizer.decode(self._tokens, not self._reader)[self._decoded :], last=True, cut=cut
        )

    def _read_header(self, token: int) -> Piece:
        """Read a token of a gpt-oss message header. Every channel but "final" counts as thinking."""
        piece = self.flush() if self._header is None else Piece()
        header, self._header = self._header or [], None
        if token == self._channel[-1]:
            self._thinking, self._has_thought = "final" not in self._tokenizer.decode(header), True
        else:
            self._header = [*header, token]
        self._begin_part()
        return piece._replace(ends_thought=not self.text)

    def _begin_part(self) -> None:
        self._decoder = DecodeStream(skip_special_tokens=not self._reader)
        self._tokens: list[int] = []
        self._decoded = 0

    def _release(self, new: str, *, last: bool, cut: bool = False) -> Piece:
        self._decoded += len(new)
        if self._thinking:
            new = new if self.reasoning else new.lstrip()
            self.reasoning += new
            return Piece(reasoning=new)
        new, calls = self._reader.read(new, last=last and not cut) if self._reader else (new, ())
        text, self.stopped = self._held + new, bool(self._reader and self._reader.done)
        if self._has_thought and not self.text:
            text = text.lstrip()
        end = len(text)
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            end, self.stopped = min(found), True
        elif self._stop and not (last or calls):
            end = next(i for i in range(end + 1) if any(stop.startswith(text[i:]) for stop in self._stop))
        self._held = text[end:]
        self.text += text[:end]
        return Piece(text[:end], calls=calls)
