"""An answer in the shape of OpenAI's Responses API, whole or as its events."""

import json
import time
from itertools import count
from typing import Any

from qcfuse.generation import Generation
from qcfuse.prompt.tool_calls import Call
from qcfuse.server.chat_reply import Asked, Event, Json, call_id, new_id
from qcfuse.server.schemas import Respond

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}


class ResponseReply:
    def __init__(self, asked: Asked, body: Respond) -> None:
        self._asked, self._logprobs, self._numbers = asked, asked.logprobs(), count()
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
            self._tell(kind, response=self._response)

    def take(self, stream: Generation, event: Event) -> str:
        piece, step = event
        listed = (self._logprobs and self._logprobs.for_chat([event])) or {"content": []}
        if piece.reasoning:
            self._reasoning_tokens = len(stream.taken)
            self._write("reasoning", piece.reasoning)
        if piece.text or listed["content"] or (step is None and not self._output and not piece.calls):
            self._write("message", piece.text, logprobs=listed["content"])
        for call in piece.calls:
            self._call(call)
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
        self._tell(self._response["status"], response=self._response)
        return self._flush()

    def whole(self) -> Json:
        return self._response

    def _finish(self, stream: Generation) -> None:
        assert stream.answer
        is_cut = stream.answer.finish_reason == "length"
        self._close(status := "incomplete" if is_cut else "completed")
        prompt, written = len(stream.request.prompt.tokens), len(stream.taken)
        self._response |= self._asked.extra(stream) | {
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
        if not self._output or (self._output[-1]["type"], self._output[-1]["status"]) != (
            kind,
            "in_progress",
        ):
            is_message = kind == "message"
            own: Json = {"role": "assistant"} if is_message else {"summary": []}
            self._open({"id": new_id("msg_" if is_message else "rs_"), "type": kind, "content": [], **own})
            part = {
                "type": _PARTS[kind],
                "text": "",
                **({"annotations": [], "logprobs": []} if is_message else {}),
            }
            self._output[-1]["content"].append(part)
            self._tell("content_part.added", **self._place(content_index=0), part=part)
        part = self._output[-1]["content"][0]
        part["text"] += text
        for name, more in lists.items():
            part[name] += more
        self._tell(f"{part['type']}.delta", **self._place(content_index=0), delta=text, **lists)

    def _call(self, call: Call) -> None:
        self._open(
            {
                "id": new_id("fc_"),
                "type": "function_call",
                "call_id": call_id(),
                "name": call.name,
                "arguments": "",
            }
        )
        self._output[-1]["arguments"] = call.arguments
        self._tell("function_call_arguments.delta", **self._place(), delta=call.arguments)
        self._tell("function_call_arguments.done", **self._place(), **call._asdict())
        self._close()

    def _open(self, item: Json) -> None:
        self._close()
        self._output.append(item | {"status": "in_progress"})
        self._tell("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self, status: str = "completed") -> None:
        if not self._output or (item := self._output[-1])["status"] != "in_progress":
            return
        item["status"] = status
        for part in item.get("content", ()):
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._tell(f"{part['type']}.done", **self._place(content_index=0), **whole)
            self._tell("content_part.done", **self._place(content_index=0), part=part)
        self._tell("output_item.done", output_index=len(self._output) - 1, item=item)

    def _place(self, **more: int) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1, **more}

    def _tell(self, kind: str, **fields: Any) -> None:
        self._send({"type": f"response.{kind}", **fields})

    def _send(self, event: Json) -> None:
        """It is written out at once, since the items in it go on changing."""
        data = json.dumps(event | {"sequence_number": next(self._numbers)})
        self._unsent.append(f"event: {event['type']}\ndata: {data}\n\n")

    def _flush(self) -> str:
        text, self._unsent = "".join(self._unsent), []
        return text
