"""How a model writes its tool calls, and reading them out of its answer as it comes."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers.utils.chat_parsing import ResponseParser

from qcfuse.errors import CallError

Tool = Mapping[str, Any]
"""As OpenAI's chats have it: `{"type": "function", "function": {"name": ...}}`."""

_FIELDS = tomllib.loads(Path(__file__).with_name("calls.toml").read_text("utf-8"))
_NAMES, _ARGUMENTS = ("first_probe", "second_probe"), {"probed_key": "probed value"}
_DESCRIPTION = "Shows whether tools are shown."
_AS_JSON = re.compile(r'\{\s*"probed_key"\s*:\s*"probed value"\s*\}')
_PARAMETERS = {"type": "object", "properties": {"probed_key": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
    for name in _NAMES
]
_MALFORMED = "The model wrote a tool call that is not well formed. Ask again, or mark the tools as `strict`."
_ASKED = {"role": "user", "content": "?"}


class Call(NamedTuple):
    name: str
    arguments: str
    """JSON text."""


class Markup(NamedTuple):
    """What a chat template writes around a call's name and its arguments."""

    opener: str
    """The tag or the token that opens a call, or else all that stands before its name."""
    head: str
    """From there to the name."""
    middle: str | None = None
    """None if the arguments are not JSON. Then nothing is known of what follows the name."""
    tail: str = ""
    between: str | None = None
    """From one call's arguments to the next one's name, if there can be a next."""


@dataclass(frozen=True)
class CallFormat:
    field: Mapping[str, Any]
    markup: Markup
    hidden: frozenset[int] = frozenset()
    """The special tokens that are no part of a call."""


def _as_call(value: Any) -> Call:
    function = value.get("function", value)
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(function["name"], str) or not isinstance(arguments, dict):
        raise TypeError
    return Call(function["name"], json.dumps(arguments))


class CallReader:
    """Parts one answer's text from its calls. A call is given whole, once it has been closed."""

    def __init__(self, format: CallFormat, tools: Sequence[Tool], *, several: bool = True) -> None:
        self.hidden, self._several, self._after_call = format.hidden, several, False
        self.calls: list[Call] = []
        names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
        bare = {**_FIELDS["bare"], "open_pattern": _FIELDS["bare"]["open_pattern"].replace("NAMES", names)}
        own = {} if format.field == _FIELDS["bare"] else {"calls": dict(format.field)}
        self._opener = format.markup.opener if own else ""
        fields = {**own, "bare": bare, "text": {"content": "text"}}
        # The parser gives values the types that a tool asks for, and JSON has its own.
        typed = list(tools) if format.markup.middle is None else None
        self._parser = ResponseParser({"start_anchor": "\0", "fields": fields}, prefix="", tools=typed)

    @property
    def done(self) -> bool:
        return bool(self.calls) and not self._several

    def read(self, new: str, *, last: bool = False) -> tuple[str, tuple[Call, ...]]:
        """It holds back what may be a call, or is one that has not been closed, until the `last` piece."""
        text, known = "", len(self.calls)
        try:
            for event in self._parser.feed(new) + (self._parser.finalize()[1] if last else []):
                if event["type"] == "region_close" and event["field"] != "text":
                    values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    self.calls += map(_as_call, values if self._several else values[:1])
                    self._after_call = True
                elif event["type"] == "region_chunk" and event["field"] == "text":
                    text += (own := event["text"].lstrip() if self._after_call else event["text"])
                    self._after_call &= not own
                if self.done:
                    break
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CallError(_MALFORMED) from None
        if self._opener and self._opener in text:
            raise CallError(_MALFORMED)
        return text, tuple(self.calls[known:])


def shows_tools(template: Any) -> bool:
    """Whether a tokenizer's chat template tells the model of them."""
    with suppress(TemplateError, TypeError, ValueError):
        return _DESCRIPTION in template.apply_chat_template([_ASKED], tools=_TOOLS, tokenize=False)
    return False


def _written(template: Any, ends: frozenset[int], count: int) -> str:
    """What the model would generate for so many calls. Empty if its chat template takes no such turn."""

    def tokens(**message: Any) -> list[int]:
        turns = [_ASKED, {"role": "assistant", **message}]
        return template.apply_chat_template(turns, tools=_TOOLS, return_dict=False)

    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for number, name in enumerate(_NAMES[:count])
    ]
    try:
        pairs = zip_longest(tokens(content="", tool_calls=calls), tokens(content="1"))
    except (TemplateError, TypeError, ValueError):
        return ""
    own = (token for token, _ in dropwhile(lambda pair: pair[0] == pair[1], pairs) if token is not None)
    return template.backend_tokenizer.decode(list(takewhile(lambda t: t not in ends, own)), False).strip()


def _markup(one: str, two: str, added: Iterable[str]) -> Markup:
    head, _, rest = one.partition(_NAMES[0])
    tags = "|".join([*map(re.escape, sorted(added, key=len, reverse=True)), "<[^<>]*>"])
    opener = next(filter(None, re.split(f"({tags})", head)), "")
    head = head.removeprefix(opener)
    if len(around := _AS_JSON.split(rest)) != 2:
        return Markup(opener, head)
    between = _AS_JSON.split(two)[1].partition(_NAMES[1])[0] if len(_AS_JSON.findall(two)) == 2 else None
    return Markup(opener, head, around[0], around[1], between)


def find_format(template: Any, ends: frozenset[int]) -> CallFormat | None:
    """The first that reads back a call as the chat template writes it. The tokenizer may bring its own."""
    if not shows_tools(template):
        return None
    one, two = (_written(template, ends, count) for count in (1, 2))
    own = (getattr(template, "response_template", None) or {}).get("fields", {}).get("tool_calls")
    added = template.added_tokens_decoder.items()
    hidden = frozenset(number for number, token in added if token.special and token.content not in one + two)
    markup = _markup(one, two, (token.content for _, token in added if token.content.strip()))
    expected = ("", (Call(_NAMES[0], json.dumps(_ARGUMENTS)),))
    for field in filter(None, (_FIELDS["bare"], own, *_FIELDS.values())):
        format = CallFormat(field, markup, hidden)
        with suppress(CallError):
            if markup.opener and CallReader(format, _TOOLS).read(one, last=True) == expected:
                return format
    return None
