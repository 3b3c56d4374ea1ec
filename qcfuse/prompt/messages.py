"""Validating the passages and OpenAI-style messages that callers give, and putting them in one form."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.types import Passage, Source
from qcfuse.utils.hashing import digest

Message = dict[str, Any]
Question = str | Sequence[Mapping[str, Any]]

_MAX_DEPTH = 64
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}
_TEXT_FIELDS = ("name", "tool_call_id", "reasoning_content")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_EMPTY = "The question is empty. Ask something."


def render_passage(passage: Passage) -> str:
    """A passage as the model sees it. It ends in its newlines, so passages join with no separator."""
    return f"{passage.title}\n{passage.text}\n\n" if passage.title else f"{passage.text}\n\n"


def passage_id_of(passage: Passage, tenant: str) -> str:
    """The passage id. The names of all its KV entries start with it, so removing them needs no model."""
    return digest(tenant, render_passage(passage))


def check_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} is not valid Unicode at character {error.start}. Decode it again."
        ) from None
    return text


def as_source(given: Any, name: str) -> Source:
    """Make a `Source` of a string, or of a mapping or object with `text` (and `title`, `id`, `metadata`)."""
    if isinstance(given, str):
        return Source(check_text(given, name))
    text, title, id_, metadata = (
        given.get(field) if isinstance(given, Mapping) else getattr(given, field, None)
        for field in ("text", "title", "id", "metadata")
    )
    if text is None:
        raise RequestError(f"{name} has no text. Give a string, or an object with a `text` field.")
    if not isinstance(metadata, Mapping | None):
        raise RequestError(
            f"The metadata of {name.lower()} must be a mapping, not {type(metadata).__name__}."
        )
    title = None if title is None else check_text(title, f"The title of {name.lower()}")
    return Source(check_text(text, f"The text of {name.lower()}"), title, id_, dict(metadata or {}))


def as_sources(passages: Any) -> list[Source]:
    if isinstance(passages, str | bytes | Mapping) or not isinstance(passages, Iterable):
        raise RequestError(f"passages must be a list, not {type(passages).__name__}. Put one in brackets.")
    return [as_source(given, f"Passage {number}") for number, given in enumerate(passages, 1)]


def map_texts(value: Any, change: Callable[[str], Any], depth: int = 0) -> Any:
    """A copy of nested lists and mappings, with `change` applied to every string and key."""
    if depth > _MAX_DEPTH:
        raise RequestError(f"A tool, a call, a schema or a variable is nested over {_MAX_DEPTH} deep.")
    if isinstance(value, Mapping):
        return {map_texts(key, change): map_texts(item, change, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(item, change, depth + 1) for item in value]
    return change(value) if isinstance(value, str) else value


def count_characters(value: Any) -> int:
    lengths: list[int] = []
    map_texts(value, lambda text: lengths.append(len(text)))
    return sum(lengths)


def question_index(messages: Sequence[Mapping[str, Any]]) -> int:
    """The index of the message that holds the question: the last user message, or else 0."""
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)


def _content(message: Mapping[str, Any], name: str) -> str:
    content = message.get("content")
    if content is None:
        content = message.get("refusal") or ""
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, Mapping) and isinstance(content, list):
            if part.get("type") not in _TEXT_PARTS:
                raise RequestError(f"Cannot read a part of {name}: only text parts are supported.")
            part = part.get("text", part.get("refusal"))
        parts.append(check_text(part, f"The content of {name}"))
    if message.get("audio") or message.get("images"):
        raise RequestError(f"Cannot read the audio or images of {name}: only text is supported.")
    return "\n".join(parts)


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"Each tool call of {name} needs a `function` with a `name`.")
    arguments = function.get("arguments") or {}
    # Clients send JSON text, and templates expect its value. A model may have written something else.
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    id_field = {"id": call["id"]} if call.get("id") else {}
    return {**id_field, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(given: Any, number: int) -> Message:
    """Validate one message, leaving out the fields that no template reads, such as `annotations`."""
    if hasattr(given, "model_dump"):  # A reply of the openai client, sent back as it came.
        given = given.model_dump()
    name = f"message {number}"
    role = _ROLES.get(str(given.get("role"))) if isinstance(given, Mapping) else None
    if role is None or ("content" not in given and role != "assistant"):
        raise RequestError(f"Message {number} needs `content` and a `role`: one of {', '.join(_ROLES)}.")
    message: Message = {"role": role, "content": _content(given, name)}
    for field in filter(given.get, _TEXT_FIELDS):
        message[field] = check_text(given[field], f"The `{field}` of {name}")
    legacy_call = given.get("function_call")
    if calls := given.get("tool_calls") or (legacy_call and [{"function": legacy_call}]):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"The `tool_calls` of {name} must be a list.")
        message["tool_calls"] = [_tool_call(call, name) for call in calls]
    return message


def as_messages(question: Question, system: str | None) -> list[Message]:
    """Validate a question or a chat, and return it in the form that chat templates expect."""
    if isinstance(question, str):
        question = [{"role": "user", "content": question}]
    if not isinstance(question, Sequence) or not question:
        raise RequestError("Give the question as a string, or as a list of chat messages.")
    messages = [_message(message, number) for number, message in enumerate(question, 1)]
    if not any(message["content"].strip() for message in messages):
        raise RequestError(_EMPTY)
    if system is not None:
        if messages[0]["role"] == "system":
            raise RequestError("There is both `system` and a system message. Give one of them.")
        messages.insert(0, {"role": "system", "content": check_text(system, "system")})
    if "tool_calls" in messages[-1]:
        raise RequestError("The last message calls a tool. Add a message with the tool's result.")
    if messages[question_index(messages)]["role"] == "assistant":
        raise RequestError("The last message has no question before it. Add a user or a system message.")
    return messages


def question_of(messages: Sequence[Message]) -> str:
    """The text of the question, which passages are retrieved for and are placed before."""
    if not (question := messages[question_index(messages)]["content"]).strip():
        raise RequestError(_EMPTY)
    return question
