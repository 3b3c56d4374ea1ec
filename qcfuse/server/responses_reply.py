"""Formatting an answer for OpenAI's Responses API, whole or streamed."""

import json
import time
from itertools import count
from typing import Any

from qcfuse.generation import Generation
from qcfuse.prompt.tool_calls import Call
from qcfuse.server.chat_reply import Event, Json, RequestInfo, call_id, new_id
from qcfuse.server.schemas import Respond

_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}


class ResponsesFormatter:
    """Builds the response object item by item, and emits the event for each change to it."""

    def __init__(self, asked: RequestInfo, body: Respond) -> None:
        self._info, self._logprobs, self._sequence = asked, asked.logprobs(), count()
        self._unsent: list[str] = []
        self._output: list[Json] = []
        self._reasoning_tokens = 0
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": asked.model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(["error", "incomplete_details", "previous_response_id", "usage"]),
            **{"store": False, "truncation": "disabled", "tool_choice": body.tool_choice or "auto"},
            **body.model_dump(
                include={"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
            ),
            **body.model_dump(include={"temperature", "top_p", "tools", "text", "reasoning"}),
        }
        for kind in ("created", "in_progress"):
            self._emit(kind, response=self._response)

    def take(self, stream: Generation, event: Event) -> str:
        piece, step = event
        listed = (self._logprobs and self._logprobs.for_chat([event])) or {"content": []}
        if piece.reasoning:
            self._reasoning_tokens = len(stream.generated)
            self._write("reasoning", piece.reasoning)
        if piece.text or listed["content"] or (step is None and not self._output and not piece.calls):
            self._write("message", piece.text, logprobs=listed["content"])
        for call in piece.calls:
            self._write_call(call)
        if step is None:
            self._finish(stream)
        return self._flush()

    def ending(self, failure: Json | None = None) -> str:
        if failure:
            error = failure["error"]
            self._response |= {
                "status": "failed",
                "error": {"code": "server_error", "message": error["message"]},
            }
            # OpenAI's client raises on an event that has `error`.
            self._send({**error, **failure, "type": "error"})
        self._emit(self._response["status"], response=self._response)
        return self._flush()

    def whole(self) -> Json:
        return self._response

    def _finish(self, stream: Generation) -> None:
        assert stream.answer
        is_cut = stream.answer.finish_reason == "length"
        self._close_item(status := "incomplete" if is_cut else "completed")
        prompt, written = len(stream.request.prompt.tokens), len(stream.generated)
        self._response |= self._info.extra(stream) | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": stream.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": prompt + written,
            },
        }

    def _write(self, kind: str, text: str, **lists: list[Json]) -> None:
        last = self._output[-1] if self._output else None
        if last is None or (last["type"], last["status"]) != (kind, "in_progress"):
            is_message = kind == "message"
            extra: Json = {"role": "assistant"} if is_message else {"summary": []}
            self._open_item(
                {"id": new_id("msg_" if is_message else "rs_"), "type": kind, "content": [], **extra}
            )
            part = {
                "type": _PART_TYPES[kind],
                "text": "",
                **({"annotations": [], "logprobs": []} if is_message else {}),
            }
            self._output[-1]["content"].append(part)
            self._emit("content_part.added", **self._item_ref(content_index=0), part=part)
        part = self._output[-1]["content"][0]
        part["text"] += text
        for name, more in lists.items():
            part[name] += more
        self._emit(f"{part['type']}.delta", **self._item_ref(content_index=0), delta=text, **lists)

    def _write_call(self, call: Call) -> None:
        self._open_item(
            {
                "id": new_id("fc_"),
                "type": "function_call",
                "call_id": call_id(),
                "name": call.name,
                "arguments": "",
            }
        )
        self._output[-1]["arguments"] = call.arguments
        self._emit("function_call_arguments.delta", **self._item_ref(), delta=call.arguments)
        self._emit("function_call_arguments.done", **self._item_ref(), **call._asdict())
        self._close_item()

    def _open_item(self, item: Json) -> None:
        self._close_item()
        self._output.append(item | {"status": "in_progress"})
        self._emit("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close_item(self, status: str = "completed") -> None:
        if not self._output or (item := self._output[-1])["status"] != "in_progress":
            return
        item["status"] = status
        for part in item.get("content", ()):
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._emit(f"{part['type']}.done", **self._item_ref(content_index=0), **whole)
            self._emit("content_part.done", **self._item_ref(content_index=0), part=part)
        self._emit("output_item.done", output_index=len(self._output) - 1, item=item)

    def _item_ref(self, **more: int) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1, **more}

    def _emit(self, kind: str, **fields: Any) -> None:
        self._send({"type": f"response.{kind}", **fields})

    def _send(self, event: Json) -> None:
        """Queue an event. It is serialised at once, since the items in it go on changing."""
        data = json.dumps(event | {"sequence_number": next(self._sequence)})
        self._unsent.append(f"event: {event['type']}\ndata: {data}\n\n")

    def _flush(self) -> str:
        text, self._unsent = "".join(self._unsent), []
        return text
