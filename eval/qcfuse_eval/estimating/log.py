"""A log of OpenAI requests, read one line at a time and as the service would read each."""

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
from qcfuse.server.items import as_chat
from qcfuse.server.queries import chat_query, completion_query
from qcfuse.server.schemas import MAX_BODY_BYTES, Chat, Completion, Respond
from qcfuse.server.service import Defaults
from qcfuse_eval.estimating.formats import LeftOut, Requests, parse

_NAMED_LINES = 20
_MOST_CAUSES = 20
_TIME = TypeAdapter(datetime)
_LATEST_S = 2e10
"""A greater number counts thousandths of a second, or finer parts still."""
_OF_THE_PROMPT = {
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


class Logged(NamedTuple):
    line: int
    time: float | None
    """In seconds."""
    query: Query


@dataclass
class BadLines:
    """By cause. No cause quotes the log, whose text must not reach a report."""

    counts: Counter[str] = field(default_factory=Counter)
    lines: dict[str, list[int]] = field(default_factory=dict)

    def add(self, line: int, cause: str) -> None:
        cause = cause if cause in self.counts or len(self.counts) < _MOST_CAUSES else "it has another fault"
        self.counts[cause] += 1
        if self.counts[cause] <= _NAMED_LINES:
            self.lines.setdefault(cause, []).append(line)

    def refuse(self, path: Path) -> None:
        """For a file that is of no use unless it is whole."""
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
        given = next((own for unit in (1, 1e3, 1e6, 1e9) if (own := number / unit) < _LATEST_S), given)
    when = _TIME.validate_python(given)
    return when.replace(tzinfo=when.tzinfo or UTC).timestamp()


def _query(body: Any, defaults: Defaults, prompts: PromptBuilder) -> Query:
    if isinstance(body, dict):
        body = {name: value for name, value in body.items() if name in _OF_THE_PROMPT}
    if isinstance(body, dict) and "prompt" in body and "input" not in body:
        return completion_query(Completion.model_validate(body), defaults, DEFAULT_TENANT)
    is_response = isinstance(body, dict) and "input" in body
    chat = as_chat(Respond.model_validate(body)) if is_response else Chat.model_validate(body)
    return chat_query(chat, defaults, DEFAULT_TENANT, prompts)[0]


def read_log(path: Path, defaults: Defaults, prompts: PromptBuilder, bad: BadLines) -> Iterator[Logged]:
    requests = Requests()
    for number, record in lines_of(path, bad):
        try:
            bodies, when = requests.bodies(record), record.get("timestamp", record.get("startTime"))
            time = None if when is None else _seconds(when)
            yield from [Logged(number, time, _query(body, defaults, prompts)) for body in bodies]
        except LeftOut as cause:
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
    """A message's first words, before it could quote anything, and without its counts."""
    words = re.split(r"""[.:] | ['"\[{]""", str(error))[0].rstrip(".")
    return f"it is refused ({re.sub(r'[0-9][0-9,]*', 'N', words)[:120]})"
