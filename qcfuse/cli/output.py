"""Writing to a terminal."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qcfuse.errors import RequestError

# Control characters but for tab and newline, direction overrides, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a document or a model, with whatever would steer a terminal spelled out."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(result: Any, description: str, as_json: bool) -> None:
    """A command's ending: its result for a program, or its description for a person."""
    print(json.dumps(result) if as_json else printable(description))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{record.levelname.capitalize()}: {printable(super().format(record))}"


def show_warnings() -> None:
    logger = logging.getLogger("qcfuse")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
