"""The requests in a line of a log, as batch files, LiteLLM and SGLang write them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

Json = dict[str, Any]

_STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)[^\]]*\] ")
_EVENTS = {"Receive OpenAI": "request.received.openai", "Receive": "request.received"}
_EVENTS |= {"Finish": "request.finished"}
_PRINTED = re.compile(rf"({'|'.join(_EVENTS)}): (obj=.*)", re.DOTALL)
_PRINTED_CUT = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\])( \.\.\. )?""")
_CUT_AT = 1024
"""By default SGLang logs only so many of a text's first characters or tokens, and as many of its last."""
_GENERATING = re.compile(r"(completions?|responses|generate)/?(\?.*)?$")
_NO_GENERATION = "it asks for embeddings, or is otherwise no chat, completion or response"
_CUT = "SGLang did not log its whole prompt (use --log-requests-level 3)"


class LeftOut(Exception):
    """A line holds no request that reached a language model whole. The message is the cause."""


def parse(line: str) -> Any:
    """JSON, or one of SGLang's lines, which begin with the time and by default hold Python's own notation."""
    if not (stamp := _STAMP.match(line)):
        return json.loads(line)
    if not (printed := _PRINTED.match(line, stamp.end())):
        return json.loads(line[stamp.end() :])
    source = _PRINTED_CUT.sub(lambda found: found[1] + " * " * bool(found[2]), printed[2])
    try:
        logged = _literal(ast.parse(f"line({source})", mode="eval").body)["obj"]
    except (SyntaxError, MemoryError) as error:
        raise ValueError from error
    return {"timestamp": stamp[1], "event": _EVENTS[printed[1]], "obj": logged}


def _literal(node: ast.expr) -> Any:
    """Nothing is run. An object gives its fields, and a value that was cut gives `...`."""
    if isinstance(node, ast.Call):
        return {field.arg: _literal(field.value) for field in node.keywords}
    if isinstance(node, ast.Dict):
        return {
            _literal(key): _literal(value) for key, value in zip(node.keys, node.values, strict=True) if key
        }
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return ... if isinstance(node, ast.BinOp) else None


class Requests:
    """Gives each request once, however many of a log's lines tell of it."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._converting = 0

    def bodies(self, record: Json) -> list[Any]:
        """A completion may have several prompts, and each is a request to the model."""
        route = record.get("url") or record.get("call_type")
        if isinstance(route, str) and not _GENERATING.search(route):
            raise LeftOut(_NO_GENERATION)
        if str(record.get("event")) in _EVENTS.values() and isinstance(record.get("obj"), dict):
            body = self._from_sglang(record["event"], record["obj"])
        else:
            body = self._from_litellm(record) if "call_type" in record else record.get("body", record)
        if not isinstance(body, dict):
            return [] if body is None and "event" in record else [body]
        if not route and _is_for_embeddings(body):
            raise LeftOut(_NO_GENERATION)
        if isinstance(prompts := body.get("prompt"), list) and prompts and not isinstance(prompts[0], int):
            return [body | {"prompt": prompt} for prompt in prompts]
        return [body]

    def _from_sglang(self, event: str, logged: Json) -> Json | None:
        """It logs a request as the client sent it, then as it was converted, and again at its end."""
        if event == "request.received.openai":
            self._converting += 1
            body = logged
        elif event == "request.finished" and (name := str(logged.get("rid"))) in self._logged:
            self._logged.remove(name)
            return None
        else:
            if event == "request.received":
                self._logged.add(str(logged.get("rid")))
            if self._converting:  # The first of the three lines has no id to go by.
                self._converting -= 1
                return None
            if "is_cross_encoder_request" in logged:
                raise LeftOut(_NO_GENERATION)
            prompt = logged.get("text") or logged.get("input_ids") or ...
            body = {"prompt": prompt, "cache_salt": logged.get("cache_salt")}
        if _is_cut([body.get(name) for name in ("messages", "prompt", "input", "instructions", "tools")]):
            raise LeftOut(_CUT)
        return body

    def _from_litellm(self, record: Json) -> Any:
        """Its standard logging payload, or a row of its spend logs."""
        if str(record.get("cache_hit")).lower() == "true":
            raise LeftOut("the gateway answered it from its own cache")
        if record.get("status") == "failure":
            raise LeftOut("it failed, and a retry has a line of its own")
        if name := record.get("id") or record.get("request_id"):
            if (name := f"{name} {record.get('startTime')}") in self._logged:
                raise LeftOut("it repeats an earlier line")
            self._logged.add(name)
        if sent := record.get("proxy_server_request"):
            return sent
        given, kind, options = (
            record.get("messages"),
            str(record["call_type"]),
            record.get("model_parameters"),
        )
        if not given or given == [{"role": "user", "content": "redacted-by-litellm"}]:
            raise LeftOut("the gateway did not log its prompt")
        field = "input" if kind.endswith("responses") else "prompt" if isinstance(given, str) else "messages"
        return {**(options if isinstance(options, dict) else {}), field: given}


def _is_for_embeddings(body: Json) -> bool:
    """With no route, only this tells it from a request to the Responses API, which has an `input` too."""
    given = body.get("input")
    return given is not None and (
        not body.keys().isdisjoint({"encoding_format", "dimensions"})
        or "embed" in str(body.get("model")).lower()
        or (isinstance(given, list) and not any(isinstance(item, dict) for item in given))
    )


def _is_cut(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) == 2 * _CUT_AT + 3 and value.startswith("...", _CUT_AT)
    if isinstance(value, list):
        return (len(value) == 2 * _CUT_AT + 1 and value[_CUT_AT] == "...") or any(map(_is_cut, value))
    return value is ... or (isinstance(value, dict) and any(map(_is_cut, value.values())))
