"""The form that a caller asks an answer to have, as a grammar for llguidance."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from qcfuse.prompt.tool_calls import PROBE_ID, Markup, Tool

Thought = Literal["none", "possible", "begun"]
"""Whether a reasoning model's thinking comes before its answer."""

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# With no bound on white space, a small model may never write anything else.
_SPACE = r" {1,2}|\n[ \t]{0,40}"
_ID = "/[A-Za-z0-9_-]{1,64}/"


class Schema(NamedTuple):
    value: Mapping[str, Any]
    strict: bool = False
    """If so, a keyword that cannot be enforced is an error. Otherwise it is a warning."""

    def lark(self) -> str:
        options = {"whitespace_pattern": _SPACE, "lenient": not self.strict, "coerce_one_of": not self.strict}
        return f"%json {json.dumps({**self.value, 'x-guidance': options})}"


@dataclass(frozen=True)
class OutputFormat:
    tools: Sequence[Tool] = ()
    """Those that the answer may call."""
    must_call: bool = False
    several: bool = True
    schema: Schema | None = None
    """Of an answer that is no call."""
    bars_calls: bool = False
    """Set if there are no tools, but earlier turns may tempt the model to call one."""

    @property
    def is_strict(self) -> bool:
        return any(tool["function"].get("strict") for tool in self.tools)

    def grammar(
        self, markup: Markup | None, added: Mapping[str, int], thought: Thought, marks: tuple[str, str]
    ) -> str | None:
        """In llguidance's Lark, or None if the model is left free.

        `added` has the tokenizer's own tokens, and `marks` are those around a thought.
        """
        if not (self.schema or self.must_call or self.is_strict or (self.bars_calls and markup)):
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
        """From the first call's name on."""
        functions = [tool["function"] for tool in self.tools]
        if markup.middle is None:
            return {"calls": f"({' | '.join(json.dumps(own['name']) for own in functions)}) <[*]>*"}
        choices = (
            f"{json.dumps(own['name'])} {writer(markup.middle)} {self._arguments(own).lark()}"
            for own in functions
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
    """Writes a piece of markup in Lark, where a token of the tokenizer's own goes by its id."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self._added = added
        self._tokens = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"

    def __call__(self, text: str) -> str:
        return f" {_ID} ".join(map(self._literal, PROBE_ID.split(text)))

    def _literal(self, text: str) -> str:
        pieces = filter(None, re.split(f"({self._tokens})", text))
        return " ".join(
            f"<[{self._added[own]}]>" if own in self._added else json.dumps(own) for own in pieces
        )
