"""Files of JSON records."""

import json
from pathlib import Path
from typing import Any

from qcfuse.corpus.text import decode
from qcfuse.errors import DocumentError


def parse_records(text: str) -> list[tuple[str, Any]]:
    """The records of JSON Lines or of one JSON list, each with its place, such as "line 3"."""
    first_line = 1
    try:
        if text.lstrip().startswith("["):
            return [(f"record {number}", record) for number, record in enumerate(json.loads(text), 1)]
        records = []
        for first_line, line in enumerate(text.split("\n"), 1):
            if line.strip():
                records.append((f"line {first_line}", json.loads(line)))
    except json.JSONDecodeError as error:
        line_number = first_line + error.lineno - 1
        raise DocumentError(f"line {line_number} is not valid JSON ({error.msg})") from None
    return records


def read_records(path: Path) -> list[tuple[str, Any]]:
    try:
        records = parse_records(decode(path.read_bytes(), normalise=False))
    except OSError as error:
        raise DocumentError(f"Cannot read {path}: {error.strerror}.") from error
    except DocumentError as error:
        raise DocumentError(f"Cannot read {path}: {error}.") from None
    if not records:
        raise DocumentError(f"{path} holds no records.")
    return records
