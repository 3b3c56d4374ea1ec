"""Reading a log of OpenAI requests, as batch files, LiteLLM or SGLang write it, into queries."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from qcfuse.config import DEFAULT_TENANT
from qcfuse.errors import DocumentError, QCFuseError
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.query import Query
from qcfuse.server.queries import as_chat, chat_query, completion_query
from qcfuse.server.schemas import MAX_BODY_BYTES, Chat, Completion, Respond
from qcfuse.server.service import Defaults
from qcfuse.utils.terminal import notice

_SLACK_S = 3600
"""How far a timestamp may go back. Lines are often written as their answers end, so not quite in order."""
Json = dict[str, Any]

_STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)[^\]]*\] ")
_EVENTS = {"Receive OpenAI": "request.received.openai", "Receive": "request.received"}
_EVENTS |= {"Finish": "request.finished"}
_PRINTED = re.compile(rf"({'|'.join(_EVENTS)}): (obj=.*)", re.DOTALL)
_PRINTED_CUT = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\])( \.\.\. )?""")
_TRUNCATED_AT = 1024
"""By default SGLang logs only this many characters or tokens from each end of a prompt."""
_GENERATION_ROUTE = re.compile(r"(completions?|responses|generate)/?(\?.*)?$")
_NO_GENERATION = "it asks for embeddings, or is otherwise no chat, completion or response"
_TRUNCATED = "SGLang did not log its whole prompt (use --log-requests-level 3)"
_MAX_LISTED_LINES = 20
_MAX_CAUSES = 20
_TIME = TypeAdapter(datetime)
_MAX_TIMESTAMP_S = 2e10
"""A greater timestamp is taken to be in milliseconds, or in a finer unit still."""
_PROMPT_FIELDS = {
    *("messages", "prompt", "input", "instructions", "tools", "tool_choice", "chat_template_kwargs"),
    *("enable_thinking", "thinking", "reasoning", "reasoning_effort", "add_generation_prompt"),
    *("continue_final_message", "context", "documents", "template", "query", "filter", "min_score"),
    *("method", "ratio", "cache_salt"),
    # The service refuses these, and without them the prompt would be another.
    *("previous_response_id", "conversation", "context_management", "functions", "system", "suffix"),
    *("chat_template", "truncate_prompt_tokens", "passages", "images", "files", "data_sources"),
    *("session_params", "lora_path", "tenant"),
}
"""The fields that decide a prompt's tokens, or which KV serves them. All others shape only the answer."""


class Clock:
    """The seconds that have passed in a log, whose timestamps may start again."""

    def __init__(self, log: Path) -> None:
        self.seconds = 0.0
        self._log, self._restarted_at = log, 0.0
        self._origin: float | None = None

    def read(self, line: int, time: float) -> float:
        """Advance to a line's time. Where timestamps restart, as in RAGPulse's second week, carry on."""
        if self._origin is None:
            self._origin = time - self.seconds
        elif time - self._origin < self.seconds - _SLACK_S:
            where = f"The time goes back by over an hour at line {line} of {self._log}."
            if self.seconds - self._restarted_at < _SLACK_S:
                raise DocumentError(f"{where} Sort the log, with its oldest request first.")
            if not self._restarted_at:
                notice(f"{where} Wherever it does, the lines count as coming straight after those before.")
            self._origin, self._restarted_at = time - self.seconds, self.seconds
        self.seconds = max(self.seconds, time - self._origin)
        return self.seconds


class SkippedLine(Exception):
    """Raised for a line that holds no whole request to a language model. The message is the cause."""


def parse(line: str) -> Any:
    """Parse a line of JSON, or one of SGLang's, which begins with the time and by default holds a `repr`."""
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
    """Read a `repr` without running it. An object becomes a dict, and a truncated value becomes `...`."""
    if isinstance(node, ast.Call):
        return {field.arg: _literal(field.value) for field in node.keywords}
    if isinstance(node, ast.Dict):
        return {
            _literal(key): _literal(value) for key, value in zip(node.keys, node.values, strict=True) if key
        }
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return ... if isinstance(node, ast.BinOp) else None


class RequestExtractor:
    """Extracts request bodies from a log's records, once each, however many lines mention a request."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._converting = 0

    def bodies(self, record: Json) -> list[Any]:
        """The requests in a record. A completion with several prompts counts as one for each prompt."""
        route = record.get("url") or record.get("call_type")
        if isinstance(route, str) and not _GENERATION_ROUTE.search(route):
            raise SkippedLine(_NO_GENERATION)
        if str(record.get("event")) in _EVENTS.values() and isinstance(record.get("obj"), dict):
            body = self._from_sglang(record["event"], record["obj"])
        else:
            body = self._from_litellm(record) if "call_type" in record else record.get("body", record)
        if not isinstance(body, dict):
            return [] if body is None and "event" in record else [body]
        if not route and _is_for_embeddings(body):
            raise SkippedLine(_NO_GENERATION)
        if isinstance(prompts := body.get("prompt"), list) and prompts and not isinstance(prompts[0], int):
            return [body | {"prompt": prompt} for prompt in prompts]
        return [body]

    def _from_sglang(self, event: str, logged: Json) -> Json | None:
        """SGLang logs a request as sent, as converted and at its end. Return it only the first time."""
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
                raise SkippedLine(_NO_GENERATION)
            prompt = logged.get("text") or logged.get("input_ids") or ...
            body = {"prompt": prompt, "cache_salt": logged.get("cache_salt")}
        if _is_truncated(
            [body.get(name) for name in ("messages", "prompt", "input", "instructions", "tools")]
        ):
            raise SkippedLine(_TRUNCATED)
        return body

    def _from_litellm(self, record: Json) -> Any:
        """Read LiteLLM's standard logging payload, or a row of its spend logs."""
        if str(record.get("cache_hit")).lower() == "true":
            raise SkippedLine("the gateway answered it from its own cache")
        if record.get("status") == "failure":
            raise SkippedLine("it failed, and a retry has a line of its own")
        if name := record.get("id") or record.get("request_id"):
            if (name := f"{name} {record.get('startTime')}") in self._logged:
                raise SkippedLine("it repeats an earlier line")
            self._logged.add(name)
        if sent := record.get("proxy_server_request"):
            return sent
        given, kind = record.get("messages"), str(record["call_type"])
        options = record.get("model_parameters")
        if not given or given == [{"role": "user", "content": "redacted-by-litellm"}]:
            raise SkippedLine("the gateway did not log its prompt")
        field = "input" if kind.endswith("responses") else "prompt" if isinstance(given, str) else "messages"
        return {**(options if isinstance(options, dict) else {}), field: given}


def _is_for_embeddings(body: Json) -> bool:
    """Tell a request for embeddings from one to the Responses API, which also has an `input`."""
    given = body.get("input")
    return given is not None and (
        not body.keys().isdisjoint({"encoding_format", "dimensions"})
        or "embed" in str(body.get("model")).lower()
        or (isinstance(given, list) and not any(isinstance(item, dict) for item in given))
    )


def _is_truncated(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) == 2 * _TRUNCATED_AT + 3 and value.startswith("...", _TRUNCATED_AT)
    if isinstance(value, list):
        return (len(value) == 2 * _TRUNCATED_AT + 1 and value[_TRUNCATED_AT] == "...") or any(
            map(_is_truncated, value)
        )
    return value is ... or (isinstance(value, dict) and any(map(_is_truncated, value.values())))


class LoggedRequest(NamedTuple):
    """One request of a log."""

    line: int
    time: float | None
    """In seconds."""
    query: Query


@dataclass
class BadLines:
    """The lines that were left out, by cause. No cause quotes the log, whose text must not reach a report."""

    counts: Counter[str] = field(default_factory=Counter)
    lines: dict[str, list[int]] = field(default_factory=dict)

    def add(self, line: int, cause: str) -> None:
        cause = cause if cause in self.counts or len(self.counts) < _MAX_CAUSES else "it has another fault"
        self.counts[cause] += 1
        if self.counts[cause] <= _MAX_LISTED_LINES:
            self.lines.setdefault(cause, []).append(line)

    def refuse(self, path: Path) -> None:
        """Raise if any line was bad. This is for a file that is of no use unless it is whole."""
        for cause, lines in self.lines.items():
            raise DocumentError(f"Cannot read line {lines[0]} of {path}: {cause}.")

    def listed(self) -> list[dict[str, Any]]:
        return [{"cause": cause, "count": n, "lines": self.lines[cause]} for cause, n in self.counts.items()]


def lines_of(path: Path, bad: BadLines) -> Iterator[tuple[int, Any]]:
    """The JSON objects of a file of any size, with their line numbers."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES), ""), 1):
                if len(line) == MAX_BODY_BYTES:
                    while (rest := file.readline(MAX_BODY_BYTES)) and not rest.endswith("\n"):
                        pass
                    bad.add(number, f"it is over the service's limit of {MAX_BODY_BYTES >> 20} MiB")
                elif line.strip() and (record := _object(line, number, bad)) is not None:
                    yield number, record
    except OSError as error:
        raise DocumentError(f"Cannot read {path}: {error.strerror}.") from error


def _object(line: str, number: int, bad: BadLines) -> dict[str, Any] | None:
    try:
        if isinstance(record := parse(line.encode().decode()), dict):
            return record
        bad.add(number, "it is not a JSON object")
    except UnicodeError:
        bad.add(number, "it is not UTF-8")
    except (ValueError, TypeError, RecursionError):
        bad.add(number, "it is not JSON (each request needs one line, in UTF-8)")
    return None


def _seconds(given: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        number = float(given)
        given = next(
            (scaled for unit in (1, 1e3, 1e6, 1e9) if (scaled := number / unit) < _MAX_TIMESTAMP_S), given
        )
    when = _TIME.validate_python(given)
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()


def _query(body: Any, defaults: Defaults, prompts: PromptBuilder) -> Query:
    if isinstance(body, dict):
        body = {name: value for name, value in body.items() if name in _PROMPT_FIELDS}
    if isinstance(body, dict) and "prompt" in body and "input" not in body:
        return completion_query(Completion.model_validate(body), defaults, DEFAULT_TENANT)
    is_response = isinstance(body, dict) and "input" in body
    chat = as_chat(Respond.model_validate(body)) if is_response else Chat.model_validate(body)
    return chat_query(chat, defaults, DEFAULT_TENANT, prompts)[0]


def read_log(
    path: Path, defaults: Defaults, prompts: PromptBuilder, bad: BadLines
) -> Iterator[LoggedRequest]:
    """Yield a log's requests as the service would read them, and note unusable lines in `bad`."""
    requests = RequestExtractor()
    for number, record in lines_of(path, bad):
        try:
            bodies, when = requests.bodies(record), record.get("timestamp", record.get("startTime"))
            time = None if when is None else _seconds(when)
            yield from [LoggedRequest(number, time, _query(body, defaults, prompts)) for body in bodies]
        except SkippedLine as cause:
            bad.add(number, str(cause))
        except RecursionError:
            bad.add(number, "it is nested too deeply")
        except ValidationError as error:
            first = error.errors()[0]
            name = "timestamp" if error.title == "datetime" else str((*first["loc"], "body")[0])[:40]
            bad.add(number, f"`{name}` is {'missing' if first['type'] == 'missing' else 'refused'}")
        except QCFuseError as error:
            bad.add(number, cause_of(error))


def cause_of(error: QCFuseError) -> str:
    """Reduce an error to its first words, with no quoted text and no numbers, so that like causes group."""
    words = re.split(r"""[.:] | ['"\[{]""", str(error))[0].rstrip(".")
    return f"it is refused ({re.sub(r'[0-9][0-9,]*', 'N', words)[:120]})"
