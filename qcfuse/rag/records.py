"""Files of JSON records."""

import json
from pathlib import Path
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse.rag.files import read_bytes, warner
from qcfuse.rag.text import decode


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)  # Pandas writes NaN for a missing value.
    except json.JSONDecodeError as error:
        raise DocumentError(f"line {first_line + error.lineno - 1} is not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise DocumentError(f"line {first_line} nests too deeply, or has too long a number") from None


def parse_records(text: str) -> tuple[str, list[tuple[int, Any]]]:
    """The numbered records of JSON Lines or of one JSON value, after the word for what is numbered."""
    if text.lstrip().startswith("["):
        return "record", list(enumerate(_parse(text, 1), 1))
    if text.lstrip().partition("\n")[0].rstrip().endswith(("{", "[", ",")):  # One object, indented.
        return "record", [(1, _parse(text, 1))]
    lines = enumerate(text.split("\n"), 1)
    return "line", [(number, _parse(line, number)) for number, line in lines if line.strip()]


def read_records(path: Path) -> list[tuple[str, Any]]:
    """A file's records, each with its place, such as "line 3"."""
    try:
        unit, records = parse_records(decode(read_bytes(path), warner(path)))
    except DocumentError as error:
        raise DocumentError(f"Cannot read {path}: {error}.") from None
    if not records:
        raise DocumentError(f"{path} holds no records.")
    return [(f"{unit} {number}", record) for number, record in records]
