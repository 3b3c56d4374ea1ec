"""How a model writes its tool calls, and reading them out of its answer as it comes."""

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

# Tool calls that are JSON with no tag around them. Only the JSON itself says where one ends.

_FENCE = r"(?:```(?:json)?\s*)"
_HEAD = r'(?P<call>\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?:NAMES)",\s*"(?:arguments|parameters)":)'


class BareCalls:
    """Llama 3 writes them so. Other models now and then forget their tags, in a call that stands first."""

    def __init__(self, names: Iterable[str], *, after_prose: bool) -> None:
        head = _HEAD.replace("NAMES", "|".join(map(regex.escape, names)))
        self._first = regex.compile(rf"[\s;,]*{_FENCE}{{0,2}}{head}")
        self._later = regex.compile(rf"(?<!\s)\s*{_FENCE}?{head}") if after_prose else None
        self._held, self._has_prose, self._left_over = "", False, ""

    def read(self, new: str, *, last: bool) -> list[str | dict[str, Any]]:
        """Pieces of text and calls, in their order. Raises `ValueError` if the `last` leaves a call open."""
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


# How a model writes its tool calls, and reading them out of its answer as it comes.

Tool = Mapping[str, Any]
"""As OpenAI's chats have it: `{"type": "function", "function": {"name": ...}}`."""
Turn = dict[str, Any]

_FIELDS = tomllib.loads(Path(__file__).with_name("tool_calls.toml").read_text("utf-8"))
_NAMES, _ARGUMENTS = ("first_probe", "second_probe"), {"probed_key": "probed value"}
_DESCRIPTION = "Shows whether tools are shown."
_AS_JSON = re.compile(r'\{\s*"probed_key"\s*:\s*"probed value"\s*\}')
_PARAMETERS = {"type": "object", "properties": {"probed_key": {"type": "string", "description": "A key."}}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": _DESCRIPTION, "parameters": _PARAMETERS}}
    for name in _NAMES
]
_MALFORMED = (
    "The model wrote a tool call that is not well formed. Mark the tools as `strict`, or ask again with a "
    "higher `temperature`."
)
_EXAMPLE = re.compile(r"<([\w|]+)>(\s*)\{(?=[^\n]*name)(?=[^\n]*arguments)[^\n]*\}(\s*)</\1>")
"""How a system prompt shows the model a call: JSON within a tag."""
PROBE_ID = re.compile(r"call0000[01]")
"""Where it stands in a `Markup`, the model writes an id of its own."""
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
    field: Mapping[str, Any] | None
    """None for bare JSON."""
    markup: Markup
    hidden: frozenset[int] = frozenset()
    """The special tokens that are no part of a call."""
    several: bool = True
    """Whether the chat template takes more than one call in a turn."""
    tags: tuple[str, str] | None = None
    """Set if the chat template asks for calls within these, but leaves it to the caller to write them."""

    def shown(self, messages: Sequence[Turn]) -> list[Turn]:
        """A chat in which the template shows every earlier call."""
        turns = list(messages) if self.several else _one_call_each(messages)
        return [_spelled_out(turn, self.tags) for turn in turns] if self.tags else turns


def _spelled_out(turn: Turn, tags: tuple[str, str]) -> Turn:
    if not (calls := turn.get("tool_calls")):
        return turn
    written = (json.dumps(call["function"], ensure_ascii=False).join(tags) for call in calls)
    return {**turn, "content": "\n".join(filter(None, [turn["content"], *written]))}


def _one_call_each(messages: Sequence[Turn]) -> list[Turn]:
    """Another model may have made several at once. Each gets a turn, which its result follows."""
    turns, rest = [], list(messages)
    while rest:
        if len(calls := (turn := rest.pop(0)).get("tool_calls", ())) < 2:
            turns.append(turn)
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", rest))
        del rest[: len(results)]
        places = {call.get("id"): at for at, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(result.get("tool_call_id"), 0))
        for at, call in enumerate(calls):
            turns += [
                {**turn, "content": "" if at else turn["content"], "tool_calls": [call]},
                *results[at : at + 1],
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


class CallReader:
    """Parts one answer's text from its calls. A call is given whole, once it has been closed."""

    def __init__(self, format: CallFormat, tools: Sequence[Tool], *, several: bool = True) -> None:
        self.hidden, self._several, self._after_call = format.hidden, several and format.several, False
        self.calls: list[Call] = []
        self._bare = BareCalls((tool["function"]["name"] for tool in tools), after_prose=not format.field)
        self._opener = format.markup.opener if format.field else ""
        fields = {**({"calls": dict(format.field)} if format.field else {}), "text": {"content": "text"}}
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
            for part in self._parts(new, last):
                if isinstance(part, str):
                    text += (own := part.lstrip() if self._after_call else part)
                    self._after_call &= not own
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
        """Pieces of text, and the values of calls."""
        for part in self._bare.read(new, last=last):
            yield from _told(self._parser.feed(part)) if isinstance(part, str) else [part]
        if last:
            yield from _told(self._parser.finalize()[1])


def _told(events: Iterable[Mapping[str, Any]]) -> Iterator[Any]:
    for event in events:
        if event["type"] == "region_chunk" and event["field"] == "text":
            yield event["text"]
        elif event["type"] == "region_close" and event["field"] != "text":
            yield from map(dict, event["value"] if isinstance(event["value"], list) else [event["value"]])


def _introduction(template: Any) -> str:
    """What a tokenizer's chat template tells the model of its tools."""
    with suppress(TemplateError, TypeError, ValueError):
        return template.apply_chat_template([_ASKED], tools=_TOOLS, tokenize=False)
    return ""


def shows_tools(template: Any) -> bool:
    return _DESCRIPTION in _introduction(template)


def _written(template: Any, ends: frozenset[int], count: int, tags: tuple[str, str] | None = None) -> str:
    """What the model would generate for so many calls. Empty if its chat template takes no such turn."""

    def tokens(**message: Any) -> list[int]:
        turn = {"role": "assistant", **message}
        turns = [_ASKED, _spelled_out(turn, tags) if tags else turn]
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
    own = (getattr(template, "response_template", None) or {}).get("fields", {}).get("tool_calls")
    tags = None
    if _NAMES[0] not in _written(template, ends, 1) and (example := _EXAMPLE.search(_introduction(template))):
        tag, before, after = example.groups()
        tags = f"<{tag}>{before}", f"{after}</{tag}>"
        patterns = {name: text for name, text in _FIELDS["tagged"].items() if name.endswith("_pattern")}
        own = _FIELDS["tagged"] | {
            name: text.replace("tool_call", re.escape(tag)) for name, text in patterns.items()
        }
    one, two = (_written(template, ends, count, tags) for count in (1, 2))
    added = template.added_tokens_decoder.items()
    hidden = frozenset(number for number, token in added if token.special and token.content not in one + two)
    markup = _markup(one, two, (token.content for _, token in added if token.content.strip()))
    expected = ("", (Call(_NAMES[0], json.dumps(_ARGUMENTS)),))
    for field in (None, *filter(None, (own, *_FIELDS.values()))):
        format = CallFormat(field, markup, hidden, _NAMES[1] in two, tags)
        with suppress(CallError):
            if markup.opener and CallReader(format, _TOOLS).read(one, last=True) == expected:
                return format
    return None
