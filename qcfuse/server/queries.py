"""Turning the body of a chat, a response or a completion, with the service's defaults, into a `Query`."""

import json
from collections.abc import Sequence
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.fusion.registry import resolve_method
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.grammar import OutputFormat, Schema
from qcfuse.prompt.messages import Message, as_messages, count_characters
from qcfuse.prompt.tool_calls import Tool
from qcfuse.query import Query
from qcfuse.server.schemas import MAX_SCHEMA_BYTES, MAX_TOKENS, Chat, ChatFields, Completion, Respond
from qcfuse.server.service import Defaults

_MUST_CALL = {"auto": False, "required": True, "any": True}  # By the mode of `tool_choice`.
_MAX_TOOL_NAME = 256
_INCLUDE_LOGPROBS = "message.output_text.logprobs"
_SAMPLING_FIELDS = {"top_p", "top_k", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed"}
_PASSAGE_FIELDS = {"documents", "query", "template", "filter", "min_score"}


def _check_size(value: Any, field: str) -> None:
    count_characters(value)  # It refuses what is nested too deeply.
    try:
        size = len(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except ValueError:
        raise RequestError(f"`{field}` holds a number or a character that JSON cannot have.") from None
    if size > MAX_SCHEMA_BYTES:
        raise RequestError(f"`{field}` has {size:,} bytes, and may have {MAX_SCHEMA_BYTES:,}. Send less.")


def _tool_name(tool: Any, field: str) -> str:
    kind = tool.get("type", "function") if isinstance(tool, dict) else None
    if kind != "function":
        raise RequestError(f"`{field}` has a tool of type {kind!r:.80}. Only functions are supported.")
    function = tool.get("function", tool)
    name = function.get("name") if isinstance(function, dict) else None
    if (
        not isinstance(name, str)
        or not 0 < len(name) <= _MAX_TOOL_NAME
        or json.dumps(name, ensure_ascii=False)[1:-1] != name
    ):
        raise RequestError(
            f"Each function in `{field}` needs a `name` of up to {_MAX_TOOL_NAME} characters, with no "
            "quotation mark, backslash or line break."
        )
    return name


def _tools_by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    _check_size(tools, "tools")
    found: dict[str, Tool] = {}
    for tool in tools:
        name = _tool_name(tool, "tools")
        if "function" not in tool or not isinstance(tool["function"].get("parameters") or {}, dict):
            raise RequestError(f"Tool {name!r} needs a `function`, whose `parameters` are a JSON schema.")
        if found.setdefault(name, tool) != tool:
            raise RequestError(f"`tools` has two functions named {name!r}. Rename one.")
    return found


def _allowed_tools(choice: Any, tools: dict[str, Tool]) -> tuple[list[Tool], bool]:
    """The tools that `tool_choice` allows, and whether one must be called."""
    _check_size(choice, "tool_choice")
    mode, named = choice, None
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        mode, named = (
            (allowed.get("mode"), allowed.get("tools")) if isinstance(allowed, dict) else (None, None)
        )
    elif isinstance(choice, dict):
        mode, named = "required", [choice]
    if not isinstance(mode, str) or mode not in _MUST_CALL or not isinstance(named, list | None):
        raise RequestError('`tool_choice` must be "none", "auto", "required", a function or `allowed_tools`.')
    names = (
        list(tools) if named is None else [*dict.fromkeys(_tool_name(tool, "tool_choice") for tool in named)]
    )
    if unknown := [name for name in names if name not in tools]:
        raise RequestError(f"`tool_choice` names {unknown[0]!r}, which is not in `tools`.")
    if _MUST_CALL[mode] and not names:
        raise RequestError("`tool_choice` requires a call, but there are no `tools`.")
    return [tools[name] for name in names], _MUST_CALL[mode]


def _response_schema(given: dict[str, Any]) -> Schema | None:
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


def parse_output_format(
    chat: Chat, messages: Sequence[Message], prompts: PromptBuilder
) -> tuple[OutputFormat, list[Tool], list[str]]:
    """Check a chat's `tools`, `tool_choice` and `response_format`.

    Returns the `OutputFormat`, the tools to show to the model, and the fields that this model cannot honour.
    """
    offered, choice = _tools_by_name(chat.tools), chat.tool_choice or "auto"
    tools, must_call = ([], False) if choice == "none" else _allowed_tools(choice, offered)
    ignored = []
    if tools and not prompts.shows_tools and not must_call and messages[-1]["role"] == "tool":
        tools, ignored = [], ["tools"]  # The model can answer from the tool's result alone.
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
    form = OutputFormat(
        tools,
        must_call,
        several=chat.parallel_tool_calls and not one_named,
        schema=_response_schema(chat.response_format),
        forbids_calls=not tools
        and "tools" not in chat.chat_template_kwargs
        and any("tool_calls" in message for message in messages),
    )
    if messages[-1]["role"] == "assistant" and messages[-1]["content"] and (form.schema or must_call):
        raise RequestError(
            "A final assistant message cannot be continued as JSON or as a call. Leave it out."
        )
    if form.is_strict and prompts.call_format and prompts.call_format.markup.middle is None:
        ignored.append("strict")
    # A model that sees no tool calls none. For a forced call it sees all, to keep the prefix cache hit.
    return form, list(offered.values()) if must_call else tools, ignored


def _items_to_messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turn Responses API items into chat messages, merging an assistant turn's reasoning, text and calls."""
    messages: list[dict[str, Any]] = []

    def assistant_turn(*, has_text: bool = False) -> dict[str, Any]:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (has_text and last["content"] is not None):
            messages.append({"role": "assistant", "content": None, "tool_calls": []})
        return messages[-1]

    for number, item in enumerate(items, 1):
        kind = item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            assistant_turn(has_text=True)["content"] = item.get("content")
        elif kind == "message":
            messages.append(item)
        elif kind == "function_call":
            assistant_turn()["tool_calls"].append({"id": item.get("call_id"), "function": item})
        elif kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
            )
        elif kind == "reasoning":
            parts = item["content"] if isinstance(item.get("content"), list) else []
            if thought := "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict)):
                assistant_turn(has_text=True)["reasoning_content"] = thought
        else:
            raise RequestError(
                f"Item {number} of `input` has the type {kind!r:.80}, which is not supported. Nothing is "
                "stored, so send whole messages, function calls and their outputs."
            )
    return messages


def _chat_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") != "function" or "function" in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type" and v is not None}}


def as_chat(body: Respond) -> Chat:
    """Convert a request to the Responses API into the equivalent chat."""
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    messages = _items_to_messages(items)
    if body.instructions:
        first = messages[0] if messages and messages[0].get("role") in ("system", "developer") else None
        content = first.get("content") if first else []  # Many templates allow only one system message.
        parts = [body.instructions, *(content if isinstance(content, list) else [content or ""])]
        messages[: bool(first)] = [{"role": "system", "content": parts}]
    fields: dict[str, Any] = {name: getattr(body, name) for name in ChatFields.model_fields} | {
        "messages": messages,
        "tools": list(map(_chat_tool, body.tools)),
        "response_format": body.text.format,
        "max_tokens": body.max_output_tokens or body.max_tokens,
        "reasoning_effort": body.reasoning.effort or body.reasoning_effort,
        "logprobs": bool(body.top_logprobs) or _INCLUDE_LOGPROBS in body.include,
    }
    return Chat.model_construct(**fields)


def _common_fields(body: Chat | Completion, defaults: Defaults, tenant: str) -> dict[str, Any]:
    resolve_method(method := body.method or defaults.method)
    sampling = body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    if body.top_k == -1:
        sampling["top_k"] = 0
    if body.top_p == 0:
        sampling |= {"top_p": 1.0, "top_k": 1}
    limit = body.max_completion_tokens or body.max_tokens or MAX_TOKENS
    return {
        "method": method,
        "ratio": body.ratio,
        "max_tokens": MAX_TOKENS if limit == -1 else min(limit, MAX_TOKENS),
        # With n > 1 the default is to sample, since greedy answers would all be the same.
        "temperature": float(body.n > 1) if body.temperature is None else body.temperature,
        "on_miss": body.on_miss,
        "tenant": tenant,
        "salt": body.cache_salt or "",
        "stop": [stop for stop in body.stop if stop],
        "sampling": sampling,
    }


def _template_variables(chat: Chat, tools: list[Tool]) -> dict[str, Any]:
    """The chat template's variables. Of the many ways to switch thinking, `chat_template_kwargs` wins."""
    thinks = chat.enable_thinking
    if thinks is None and chat.thinking:
        thinks = chat.thinking.type != "disabled"
    if thinks is None and chat.reasoning_effort:
        thinks = chat.reasoning_effort != "none"
    given = {"enable_thinking": thinks, "reasoning_effort": chat.reasoning_effort, "tools": tools or None}
    return {name: value for name, value in given.items() if value is not None} | chat.chat_template_kwargs


def chat_query(
    chat: Chat, defaults: Defaults, tenant: str, prompts: PromptBuilder
) -> tuple[Query, list[str]]:
    """Build a chat's `Query`. Also returns the fields that this model cannot honour."""
    if chat.top_logprobs and not chat.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs` to be true.")
    messages = as_messages(chat.messages, None)
    continued = messages[-1]["role"] == "assistant"
    if chat.continue_final_message is (not continued) or chat.add_generation_prompt is continued:
        raise RequestError(
            "A final assistant message is always continued, and any other is answered. Leave out "
            "`continue_final_message` and `add_generation_prompt`."
        )
    wants_passages = any(getattr(chat, field) for field in _PASSAGE_FIELDS)
    context = chat.context or ("retrieve" if wants_passages else defaults.context)
    form, shown, ignored = parse_output_format(chat, messages, prompts)
    query = Query.of(
        messages,
        **_common_fields(chat, defaults, tenant),
        context=context,
        template=chat.template or (defaults.template if context == "retrieve" else None),
        passages=chat.documents,
        query=chat.query,
        top_k=chat.top_k_documents,
        filter=chat.filter,
        min_score=chat.min_score,
        top_logprobs=max(chat.top_logprobs, int(chat.logprobs)),
        chat_template_kwargs=_template_variables(chat, shown),
        form=form,
    )
    return query, ignored


def completion_query(completion: Completion, defaults: Defaults, tenant: str) -> Query:
    if completion.context == "retrieve":
        raise RequestError("A completion's prompt has no place for passages. Use /v1/chat/completions.")
    return Query(
        messages=[],
        raw=completion.prompt,
        **_common_fields(completion, defaults, tenant),
        context="find" if (completion.context or defaults.context) == "find" else "none",
        top_logprobs=0 if completion.logprobs is None else max(completion.logprobs, 1),
    )
