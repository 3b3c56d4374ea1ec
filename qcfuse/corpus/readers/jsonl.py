"""JSON Lines, a section for each record."""

import json
from typing import Any

from qcfuse.corpus.records import parse_records
from qcfuse.corpus.text import Warn, decode
from qcfuse.errors import DocumentError
from qcfuse.types import Passage

_TEXT_FIELDS = ("text", "content", "contents", "page_content", "body")


def read_jsonl(data: bytes, warn: Warn) -> list[Passage]:
    unit, records = parse_records(decode(data, warn))
    sections = []
    for number, record in records:
        if not isinstance(record, str | dict):
            raise DocumentError(f"{unit} {number} is not an object or a string")
        try:
            json.dumps(record, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            raise DocumentError(f"{unit} {number} has invalid Unicode or a number out of range") from None
        sections.append(_section({"text": record} if isinstance(record, str) else record, number))
    if empty := [
        section.metadata["row"] for section in sections if not (section.text.strip() or section.title)
    ]:
        warn(f"{len(empty)} of {len(sections)} records hold no text, the first being {unit} {empty[0]}")
    return sections


def _section(record: dict[str, Any], row: int) -> Passage:
    names = {name.strip().lower(): name for name in record}
    title = _show(record.pop(names["title"])) if "title" in names else None
    field = next((names[name] for name in _TEXT_FIELDS if name in names and record[names[name]]), None)
    if field is None and names.keys().isdisjoint(_TEXT_FIELDS):
        lines = [f"{name}: {shown}" for name, value in record.items() if (shown := _show(value))]
        return Passage("\n".join(lines), title, metadata={"row": row})
    text = _show(record.pop(field)) if field else ""
    nested = record.pop("metadata") if isinstance(record.get("metadata"), dict) else {}
    return Passage(text, title, metadata={**record, **nested, "row": row})


def _show(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    return "" if value is None else json.dumps(value, ensure_ascii=False)
