"""Detecting how a model writes tool calls, and parsing them out of its streamed answer.

`detect_call_format` renders made-up calls through the chat template, and tries each parser in
tool_calls.toml.
"""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, takewhile, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import regex
from jinja2 import TemplateError
from transformers.utils.chat_parsing import ResponseParser

from qcfuse.errors import CallError

_FENCE = r"(?:```(?:json)?\s*)"
_HEAD = r'(?P<call>\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?:NAMES)",\s*"(?:arguments|parameters)":)'

Tool = Mapping[str, Any]  # A tool in OpenAI's chat format: `{"type": "function", "function": {"name": ...}}`.
Turn = dict[str, Any]

_FIELDS = tomllib.loads(Path(__file__).with_name("tool_calls.toml").read_text("utf-8"))
_PROBE_NAMES, _ARGUMENTS = ("first_probe", "second_probe"), {"probed_key": "probed value"}
_DESCRIPTION = "Shows whether tools are shown."
_AS_JSON = re.compile(r'\{\s*"probed_key"\s*:\s*"probed value"\s*\}')
_PARAMETERS = {"type": "object", "properties": {"probed_key": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
    for name in _PROBE_NAMES
]
_MALFORMED = (
    "The model wrote a tool call that is not well formed. Mark the tools as `strict`, or ask again with a "
    "higher `temperature`."
)
_EXAMPLE = re.compile(r"<([\w|]+)>(\s*)\{(?=[^\n]*name)(?=[^\n]*arguments)[^\n]*\}(\s*)</\1>")
"""Matches a system prompt's example of a call: JSON within a tag."""
PROBE_ID = re.compile(r"call0000[01]")
"""Matches a made-up call's id. Where it occurs in a `Markup`, the model writes an id of its choice."""
_USER_MESSAGE = {"role": "user", "content": "?"}


class BareCallParser:
    """Parses tool calls that are JSON with no tag around them, so that only the JSON shows where they end.

    Llama 3 writes calls that way. Other models sometimes omit their tags in a call that opens the answer.
    """

    def __init__(self, names: Iterable[str], *, after_prose: bool) -> None:
        head = _HEAD.replace("NAMES", "|".join(map(regex.escape, names)))
        self._first = regex.compile(rf"[\s;,]*{_FENCE}{{0,2}}{head}")
        self._later = regex.compile(rf"(?<!\s)\s*{_FENCE}?{head}") if after_prose else None
        self._held, self._has_prose, self._left_over = "", False, ""

    def read(self, new: str, *, last: bool) -> list[str | dict[str, Any]]:
        """Return the text and calls so far, in order. Raises `ValueError` if `last` leaves a call open."""
        self._held += new
        parts: list[str | dict[str, Any]] = []
        while self._held:
            found = None if self._has_prose else self._first.match(self._held, partial=not last)
            if not found and not self._has_prose:
                self._held, self._has_prose = regex.sub(self._left_over, "", self._held, count=1), True
            found = found or (self._later and self._later.search(self._held, partial=not last))
            start = found.start() if found else len(self._held)
            parts.append(self._held[:start])
            held, self._held = self._held, self._held[start:]
            if not found or found.partial:
                break
            try:
                call, end = json.JSONDecoder().raw_decode(held, found.start("call"))
            except ValueError:
                if last:
                    raise
                break
            parts.append(call)
            self._held, self._has_prose = held[end:], False
            self._left_over = r"^[\s;,]*" + "(```)?" * ("```" in held[start : found.start("call")])
        return parts


class Call(NamedTuple):
    name: str
    arguments: str  # JSON text.


class Markup(NamedTuple):
    """What a chat template writes around a call's name and its arguments."""

    opener: str  # The tag or token that opens a call, or else all that precedes its name.
    head: str  # The text from the opener to the name.
    middle: str | None = None
    """The text from the name to the arguments. None if they are not JSON: then the rest is unknown too."""
    tail: str = ""
    between: str | None = None
    """The text from one call's arguments to the next call's name, if a turn can have several."""


@dataclass(frozen=True)
class ToolCallFormat:
    """How one model writes its tool calls."""

    field: Mapping[str, Any] | None  # The `ResponseParser` field that reads a call. None for bare JSON.
    markup: Markup
    hidden: frozenset[int] = frozenset()  # The special tokens that are no part of a call.
    several: bool = True  # Whether the chat template takes more than one call in a turn.
    tags: tuple[str, str] | None = None
    """Set if the chat template asks for calls within these tags, but does not render calls itself."""

    def shown(self, messages: Sequence[Turn]) -> list[Turn]:
        """Rewrite a chat so that the template renders every earlier call."""
        turns = list(messages) if self.several else _one_call_each(messages)
        return [_calls_as_content(turn, self.tags) for turn in turns] if self.tags else turns


def _calls_as_content(turn: Turn, tags: tuple[str, str]) -> Turn:
    if not (calls := turn.get("tool_calls")):
        return turn
    written = (json.dumps(call["function"], ensure_ascii=False).join(tags) for call in calls)
    return {**turn, "content": "\n".join(filter(None, [turn["content"], *written]))}


def _one_call_each(messages: Sequence[Turn]) -> list[Turn]:
    """Split parallel calls, which another model may have made, into one turn each, followed by its result."""
    turns, rest = [], list(messages)
    while rest:
        if len(calls := (turn := rest.pop(0)).get("tool_calls", ())) < 2:
            turns.append(turn)
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", rest))
        del rest[: len(results)]
        order = {call.get("id"): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), 0))
        for index, call in enumerate(calls):
            turns += [
                {**turn, "content": "" if index else turn["content"], "tool_calls": [call]},
                *results[index : index + 1],
            ]
        turns += results[len(calls) :]
    return turns


def _as_call(value: Any) -> Call:
    function = value.get("function", value)
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(function["name"], str) or not isinstance(arguments, dict):
        raise TypeError
    return Call(function["name"], json.dumps(arguments))


class ToolCallParser:
    """Separates one answer's text from its tool calls. A call is returned whole, once it is closed."""

    def __init__(self, format: ToolCallFormat, tools: Sequence[Tool], *, several: bool = True) -> None:
        self.hidden, self._several, self._after_call = format.hidden, several and format.several, False
        self.calls: list[Call] = []
        self._bare = BareCallParser(
            (tool["function"]["name"] for tool in tools), after_prose=not format.field
        )
        self._opener = format.markup.opener if format.field else ""
        fields = {**({"calls": dict(format.field)} if format.field else {}), "text": {"content": "text"}}
        # The parser converts values to the types that a tool declares. JSON values need no conversion.
        typed = list(tools) if format.markup.middle is None else None
        self._parser = ResponseParser({"start_anchor": "\0", "fields": fields}, prefix="", tools=typed)

    @property
    def done(self) -> bool:
        return bool(self.calls) and not self._several

    def read(self, new: str, *, last: bool = False) -> tuple[str, tuple[Call, ...]]:
        """Return new text and calls. A possible or unfinished call is held back, until the `last` piece."""
        text, known = "", len(self.calls)
        try:
            for part in self._parts(new, last):
                if isinstance(part, str):
                    text += (piece := part.lstrip() if self._after_call else part)
                    self._after_call &= not piece
                else:
                    self.calls.append(_as_call(part))
                    self._after_call = True
                if self.done:
                    break
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CallError(_MALFORMED) from None
        if self._opener and self._opener in text:
            raise CallError(_MALFORMED)
        return text, tuple(self.calls[known:])

    def _parts(self, new: str, last: bool) -> Iterator[Any]:
        """Yield pieces of text and parsed calls."""
        for part in self._bare.read(new, last=last):
            yield from _parsed_parts(self._parser.feed(part)) if isinstance(part, str) else [part]
        if last:
            yield from _parsed_parts(self._parser.finalize()[1])


def _parsed_parts(events: Iterable[Mapping[str, Any]]) -> Iterator[Any]:
    for event in events:
        if event["type"] == "region_chunk" and event["field"] == "text":
            yield event["text"]
        elif event["type"] == "region_close" and event["field"] != "text":
            yield from map(dict, event["value"] if isinstance(event["value"], list) else [event["value"]])


def _tools_prompt(template: Any) -> str:
    """The prompt that a tokenizer's chat template renders when it is given the made-up tools."""
    with suppress(TemplateError, TypeError, ValueError):
        return template.apply_chat_template([_USER_MESSAGE], tools=_TOOLS, tokenize=False)
    return ""


def shows_tools(template: Any) -> bool:
    return _DESCRIPTION in _tools_prompt(template)


def _render_calls(
    template: Any, ends: frozenset[int], count: int, tags: tuple[str, str] | None = None
) -> str:
    """What the model would generate for `count` calls. Empty if its chat template rejects such a turn."""

    def tokens(**message: Any) -> list[int]:
        turn = {"role": "assistant", **message}
        turns = [_USER_MESSAGE, _calls_as_content(turn, tags) if tags else turn]
        return template.apply_chat_template(turns, tools=_TOOLS, return_dict=False)

    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
        for number, name in enumerate(_PROBE_NAMES[:count])
    ]
    try:
        pairs = zip_longest(tokens(content="", tool_calls=calls), tokens(content="1"))
    except (TemplateError, TypeError, ValueError):
        return ""
    rest = (token for token, _ in dropwhile(lambda pair: pair[0] == pair[1], pairs) if token is not None)
    return template.backend_tokenizer.decode(list(takewhile(lambda t: t not in ends, rest)), False).strip()


def _markup(one_call: str, two_calls: str, added: Iterable[str]) -> Markup:
    head, _, rest = one_call.partition(_PROBE_NAMES[0])
    tags = "|".join([*map(re.escape, sorted(added, key=len, reverse=True)), "<[^<>]*>"])
    opener = next(filter(None, re.split(f"({tags})", head)), "")
    head = head.removeprefix(opener)
    if len(around := _AS_JSON.split(rest)) != 2:
        return Markup(opener, head)
    between = (
        _AS_JSON.split(two_calls)[1].partition(_PROBE_NAMES[1])[0]
        if len(_AS_JSON.findall(two_calls)) == 2
        else None
    )
    return Markup(opener, head, around[0], around[1], between)


def detect_call_format(template: Any, ends: frozenset[int]) -> ToolCallFormat | None:
    """The first format that parses a call as the chat template writes it. The tokenizer may supply one."""
    if not shows_tools(template):
        return None
    preferred = (getattr(template, "response_template", None) or {}).get("fields", {}).get("tool_calls")
    tags = None
    if _PROBE_NAMES[0] not in _render_calls(template, ends, 1) and (
        example := _EXAMPLE.search(_tools_prompt(template))
    ):
        tag, before, after = example.groups()
        tags = f"<{tag}>{before}", f"{after}</{tag}>"
        patterns = {name: text for name, text in _FIELDS["tagged"].items() if name.endswith("_pattern")}
        preferred = _FIELDS["tagged"] | {
            name: text.replace("tool_call", re.escape(tag)) for name, text in patterns.items()
        }
    one, two = (_render_calls(template, ends, count, tags) for count in (1, 2))
    added = template.added_tokens_decoder.items()
    hidden = frozenset(number for number, token in added if token.special and token.content not in one + two)
    markup = _markup(one, two, (token.content for _, token in added if token.content.strip()))
    expected = ("", (Call(_PROBE_NAMES[0], json.dumps(_ARGUMENTS)),))
    for field in (None, *filter(None, (preferred, *_FIELDS.values()))):
        format = ToolCallFormat(field, markup, hidden, _PROBE_NAMES[1] in two, tags)
        with suppress(CallError):
            if markup.opener and ToolCallParser(format, _TOOLS).read(one, last=True) == expected:
                return format
    return None
