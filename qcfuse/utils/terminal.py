"""Progress, results and logs for a terminal. Rich is imported late, so that `--help` does not wait for it."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from textwrap import indent
from typing import Any, TypeVar

from qcfuse.errors import RequestError

T = TypeVar("T")

# Control characters but for tab and newline, line separators, direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN = re.compile(r"[\w./:{}-]+")


def track(items: Sequence[T], label: str, *, enabled: bool) -> Iterable[T]:
    if not enabled or not items:
        return items
    import rich.progress
    from rich.console import Console

    # Redrawn between items, not by a thread that would compete with the model.
    return rich.progress.track(items, label, console=Console(stderr=True), auto_refresh=False)


def notice(text: str) -> None:
    from rich.console import Console

    Console(stderr=True).print(text, markup=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escape whatever could control a terminal, in text from a document or a model."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: object) -> str:
    """Escape a file's name or an id, newlines too, so that it cannot forge a line of output."""
    return printable(str(text)).replace("\n", "\\n")


def show(result: Any, description: str, as_json: bool) -> None:
    """Print a command's result as JSON for a program, or its description for a person."""
    print(json.dumps(result, default=vars) if as_json else printable(description))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


class _Formatter(logging.Formatter):
    """Formats a record as one line of text, followed by its `fields` as name=value pairs."""

    def format(self, record: logging.LogRecord) -> str:
        pairs = (f"{name}={_field_value(value)}" for name, value in getattr(record, "fields", {}).items())
        line = one_line(" ".join([f"{record.levelname.capitalize()}: {record.getMessage()}", *pairs]))
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        return f"{line}\n{indent(printable(trace), '  ')}".removesuffix("\n")


def _field_value(value: Any) -> str:
    return (
        value if isinstance(value, str) and _PLAIN.fullmatch(value) else json.dumps(value, ensure_ascii=False)
    )


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        head = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(head | getattr(record, "fields", {}) | trace)


LOG_FORMATS = {"text": _Formatter(), "json": _JsonFormatter()}


def show_warnings() -> None:
    if not logging.getLogger("qcfuse").handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(LOG_FORMATS["text"])
        for name in ("qcfuse", "uvicorn"):
            logging.getLogger(name).addHandler(handler)


def configure_log(level: str, form: str) -> None:
    logger = logging.getLogger("qcfuse")
    logger.setLevel(level.upper())
    for handler in logger.handlers:
        handler.setFormatter(LOG_FORMATS[form])
