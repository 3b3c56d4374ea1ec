"""Turning the tools and JSON schema that a caller asks for into a grammar for llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from qcfuse.prompt.tool_calls import PROBE_ID, Markup, Tool

ThinkingState = Literal["none", "possible", "begun"]
"""Whether a reasoning model cannot think before it answers, may do so, or has already begun."""

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# With no bound on white space, a small model may never write anything else.
_SPACE = r" {1,2}|\n[ \t]{0,40}"
_ID = "/[A-Za-z0-9_-]{1,64}/"


class Schema(NamedTuple):
    """A JSON schema that the answer, or a call's arguments, must follow."""

    value: Mapping[str, Any]
    strict: bool = False  # Whether a keyword that cannot be enforced is an error, or only a warning.

    def lark(self) -> str:
        options = {"whitespace_pattern": _SPACE, "lenient": not self.strict, "coerce_one_of": not self.strict}
        return f"%json {json.dumps({**self.value, 'x-guidance': options})}"


@dataclass(frozen=True)
class OutputFormat:
    """The constraints on an answer."""

    tools: Sequence[Tool] = ()  # The tools that the answer may call.
    must_call: bool = False
    several: bool = True  # Whether it may make more than one call.
    schema: Schema | None = None  # For an answer that is not a tool call.
    forbids_calls: bool = (
        False  # Set if there are no tools, but earlier turns may tempt the model to call one.
    )

    @property
    def is_strict(self) -> bool:
        return any(tool["function"].get("strict") for tool in self.tools)

    def grammar(
        self, markup: Markup | None, added: Mapping[str, int], thought: ThinkingState, marks: tuple[str, str]
    ) -> str | None:
        """The grammar in llguidance's Lark syntax, or None if the answer is unconstrained.

        `added` maps the tokenizer's special tokens to their ids, and `marks` are the tokens around thinking.
        """
        if not (self.schema or self.must_call or self.is_strict or (self.forbids_calls and markup)):
            return None
        writer = _Writer(added)
        rules = {"ANY": "/(?s:.*)/", "SPACE": r"/[ \n]{1,4}/"}
        if markup:
            rules["PROSE"] = f"ANY & ~(ANY {json.dumps(markup.opener)} ANY)"
        if not markup or not self.tools:
            answer = f"SPACE? {self.schema.lark()}" if self.schema else "PROSE?"
        else:
            rules |= self._calls(markup, writer)
            calls = f"{writer(markup.opener)} {writer(markup.head)} calls"
            if self.must_call or self.schema:
                other = f" | {self.schema.lark()}" if self.schema and not self.must_call else ""
                answer = f"SPACE? ({calls}{other})"
            elif markup.opener in added:
                answer = f"PROSE? ({calls})?"
            else:
                rules["opened[lazy]"] = f"ANY {json.dumps(markup.opener)}"
                answer = f"PROSE? | opened {writer(markup.head)} calls"
        thinking = f"ANY? {writer(marks[1])}"
        before = {"none": "", "possible": f"({writer(marks[0])} {thinking})?", "begun": thinking}[thought]
        rules |= {"start": f"{before} answer", "answer": answer}
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def _calls(self, markup: Markup, writer: "_Writer") -> dict[str, str]:
        """The rules for tool calls, starting at the first call's name."""
        functions = [tool["function"] for tool in self.tools]
        if markup.middle is None:
            return {"calls": f"({' | '.join(json.dumps(fn['name']) for fn in functions)}) <[*]>*"}
        choices = (
            f"{json.dumps(fn['name'])} {writer(markup.middle)} {self._arguments(fn).lark()}"
            for fn in functions
        )
        more = f"({writer(markup.between)} call)*" if markup.between and self.several else ""
        return {"calls": f"call {more} {writer(markup.tail)}", "call": "\n  | ".join(choices)}

    def _arguments(self, function: Mapping[str, Any]) -> Schema:
        if not function.get("strict") and not self.must_call:
            return Schema(_ANY_OBJECT)
        return Schema(
            _ANY_OBJECT | (function.get("parameters") or _NO_ARGUMENTS), bool(function.get("strict"))
        )


class _Writer:
    """Writes a piece of markup in Lark, with each special token referred to by its id."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self._added = added
        self._tokens = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"

    def __call__(self, text: str) -> str:
        return f" {_ID} ".join(map(self._literal, PROBE_ID.split(text)))

    def _literal(self, text: str) -> str:
        pieces = filter(None, re.split(f"({self._tokens})", text))
        return " ".join(
            f"<[{self._added[piece]}]>" if piece in self._added else json.dumps(piece) for piece in pieces
        )
