"""A chat's `tools`, `tool_choice` and `response_format`, checked and made into a `Form`."""

import json
from collections.abc import Sequence
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.messages import Message, count_characters
from qcfuse.server.schemas import MAX_SCHEMA_BYTES, Chat
from qcfuse.structure.calls import Tool
from qcfuse.structure.form import Form, Schema

_MODES = {"auto": False, "required": True, "any": True}
_LONGEST_NAME = 256


def _check_size(value: Any, field: str) -> None:
    count_characters(value)  # It refuses what is nested too deeply.
    try:
        size = len(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except ValueError:
        raise RequestError(f"`{field}` holds a number or a character that JSON cannot have.") from None
    if size > MAX_SCHEMA_BYTES:
        raise RequestError(f"`{field}` has {size:,} bytes, and may have {MAX_SCHEMA_BYTES:,}. Send less.")


def _name(tool: Any, field: str) -> str:
    kind = tool.get("type", "function") if isinstance(tool, dict) else None
    if kind != "function":
        raise RequestError(f"`{field}` has a tool of type {kind!r:.80}. Only functions are supported.")
    function = tool.get("function", tool)
    name = function.get("name") if isinstance(function, dict) else None
    if (
        not isinstance(name, str)
        or not 0 < len(name) <= _LONGEST_NAME
        or json.dumps(name, ensure_ascii=False)[1:-1] != name
    ):
        raise RequestError(
            f"Each function in `{field}` needs a `name` of up to {_LONGEST_NAME} characters, with no "
            "quotation mark, backslash or line break."
        )
    return name


def _by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    _check_size(tools, "tools")
    found: dict[str, Tool] = {}
    for tool in tools:
        name = _name(tool, "tools")
        if "function" not in tool or not isinstance(tool["function"].get("parameters") or {}, dict):
            raise RequestError(f"Tool {name!r} needs a `function`, whose `parameters` are a JSON schema.")
        if found.setdefault(name, tool) != tool:
            raise RequestError(f"`tools` has two functions named {name!r}. Rename one.")
    return found


def _chosen(choice: Any, tools: dict[str, Tool]) -> tuple[list[Tool], bool]:
    """The tools that may be called, and whether one must be."""
    _check_size(choice, "tool_choice")
    mode, named = choice, None
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        mode, named = (
            (allowed.get("mode"), allowed.get("tools")) if isinstance(allowed, dict) else (None, None)
        )
    elif isinstance(choice, dict):
        mode, named = "required", [choice]
    if not isinstance(mode, str) or mode not in _MODES or not isinstance(named, list | None):
        raise RequestError('`tool_choice` must be "none", "auto", "required", a function or `allowed_tools`.')
    names = list(tools) if named is None else [*dict.fromkeys(_name(own, "tool_choice") for own in named)]
    if unknown := [name for name in names if name not in tools]:
        raise RequestError(f"`tool_choice` names {unknown[0]!r}, which is not in `tools`.")
    if _MODES[mode] and not names:
        raise RequestError("`tool_choice` requires a call, but there are no `tools`.")
    return [tools[name] for name in names], _MODES[mode]


def _schema(given: dict[str, Any]) -> Schema | None:
    _check_size(given, "response_format")
    if (kind := given.get("type")) == "text":
        return None
    if kind == "json_object":
        described = {"schema": given.get("schema") or {"type": "object"}}  # Some servers take one here.
    elif kind != "json_schema":
        raise RequestError('The `type` of `response_format` must be "text", "json_object" or "json_schema".')
    else:
        described = given.get("json_schema", given)
    if not isinstance(described, dict) or not isinstance(described.get("schema"), dict):
        raise RequestError("A `response_format` of type json_schema needs a `schema`, which is an object.")
    return Schema(described["schema"], described.get("strict") is True)


def read_form(
    chat: Chat, messages: Sequence[Message], prompts: PromptBuilder
) -> tuple[Form, list[Tool], list[str]]:
    """With the tools that the model is to see, and the fields that it cannot honour."""
    offered, choice = _by_name(chat.tools), chat.tool_choice or "auto"
    tools, must_call = ([], False) if choice == "none" else _chosen(choice, offered)
    ignored = []
    if tools and not prompts.shows_tools and not must_call and messages[-1]["role"] == "tool":
        tools, ignored = [], ["tools"]  # It can answer from the result, and knows of nothing to call.
    if tools and not prompts.call_format:
        cause = (
            "writes calls in a way that QCFuse cannot read"
            if prompts.shows_tools
            else "has no place for tools"
        )
        raise RequestError(
            f'The chat template of this model {cause}. Leave out `tools`, send `tool_choice` "none", or '
            "serve a model that calls tools, such as ibm-granite/granite-4.0-350m."
        )
    one_named = isinstance(choice, dict) and choice.get("type") != "allowed_tools"
    form = Form(
        tools,
        must_call,
        several=chat.parallel_tool_calls and not one_named,
        schema=_schema(chat.response_format),
        bars_calls=not tools
        and "tools" not in chat.chat_template_kwargs
        and any("tool_calls" in own for own in messages),
    )
    if messages[-1]["role"] == "assistant" and messages[-1]["content"] and (form.schema or must_call):
        raise RequestError(
            "A final assistant message cannot be continued as JSON or as a call. Leave it out."
        )
    if form.is_strict and prompts.call_format and prompts.call_format.markup.middle is None:
        ignored.append("strict")
    # A model that sees no tool calls none. If one is forced it sees all, so that the prefix cache serves.
    return form, list(offered.values()) if must_call else tools, ignored
