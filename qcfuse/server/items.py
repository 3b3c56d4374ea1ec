"""A request to the Responses API, as the chat that it stands for."""

from typing import Any

from qcfuse.errors import RequestError
from qcfuse.server.schemas import Asking, Chat, Respond

_LOGPROBS = "message.output_text.logprobs"


def _messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One turn of the assistant's comes as several items: its reasoning, its text and each call."""
    messages: list[dict[str, Any]] = []

    def turn(*, has_text: bool = False) -> dict[str, Any]:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (has_text and last["content"] is not None):
            messages.append({"role": "assistant", "content": None, "tool_calls": []})
        return messages[-1]

    for number, item in enumerate(items, 1):
        kind = item.get("type") or "message"
        if kind == "message" and item.get("role") == "assistant":
            turn(has_text=True)["content"] = item.get("content")
        elif kind == "message":
            messages.append(item)
        elif kind == "function_call":
            turn()["tool_calls"].append({"id": item.get("call_id"), "function": item})
        elif kind == "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
            )
        elif kind == "reasoning":
            parts = item["content"] if isinstance(item.get("content"), list) else []
            if thought := "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict)):
                turn(has_text=True)["reasoning_content"] = thought
        else:
            raise RequestError(
                f"Item {number} of `input` has the type {kind!r:.80}, which is not supported. Nothing is "
                "stored, so send whole messages, function calls and their outputs."
            )
    return messages


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") != "function" or "function" in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type" and v is not None}}


def as_chat(body: Respond) -> Chat:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    messages = _messages(items)
    if body.instructions:
        first = messages[0] if messages and messages[0].get("role") in ("system", "developer") else None
        own = first.get("content") if first else []  # Many chat templates take only one system message.
        parts = [body.instructions, *(own if isinstance(own, list) else [own or ""])]
        messages[: bool(first)] = [{"role": "system", "content": parts}]
    fields: dict[str, Any] = {name: getattr(body, name) for name in Asking.model_fields} | {
        "messages": messages,
        "tools": list(map(_tool, body.tools)),
        "response_format": body.text.format,
        "max_tokens": body.max_output_tokens or body.max_tokens,
        "reasoning_effort": body.reasoning.effort or body.reasoning_effort,
        "logprobs": bool(body.top_logprobs) or _LOGPROBS in body.include,
    }
    return Chat.model_construct(**fields)
