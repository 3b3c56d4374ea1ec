"""Reading JSON and JSON Lines. Each record becomes a section."""

import json
from collections.abc import Iterator
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse.rag.files import MAX_METADATA_DEPTH, Warn, decode, nests_too_deeply, parse_records
from qcfuse.types import Passage

_TEXT_FIELDS = ("text", "content", "contents", "page_content", "body")
_SKIPPED_FIELDS = ("id", "_id", "embedding", "embeddings", "vector")
_MAX_VALUE_CHARS = 200  # A longer list or object may be split, so each of its items gets a labelled line.


def read_jsonl(data: bytes, warn: Warn) -> list[Passage]:
    return _sections(*parse_records(decode(data, warn)), warn)


def read_json(data: bytes, warn: Warn) -> list[Passage]:
    """Read a list of records, or an object with such lists. The object's other fields form one record."""
    _, numbered = parse_records(decode(data, warn))
    try:
        return _sections("record", list(enumerate(_unwrapped([record for _, record in numbered]), 1)), warn)
    except RecursionError:
        raise DocumentError("it nests too deeply") from None


def _unwrapped(records: list[Any]) -> list[Any]:
    if len(records) == 1 and isinstance(whole := records[0], dict):
        nested = {
            name: part for name, part in whole.items() if isinstance(part, dict | list) and name != "metadata"
        }
        lists = {
            name: part
            for name, part in nested.items()
            if part and all(isinstance(item, dict) for item in part)
        }
        if nested and (lists or not any(name.lower() in _TEXT_FIELDS for name in whole)):
            rest = {name: part for name, part in whole.items() if name not in lists}
            title = {name: rest.pop(name) for name in list(rest) if name.lower() == "title"}
            records = [
                {"title": name, **item} if len(lists) > 1 else item for name in lists for item in lists[name]
            ]
            records += [{**title, "text": "\n".join(_field_lines(rest))}] if rest or title else []
    return [item if isinstance(item, str | dict) else _as_text(item) for item in records]


def _sections(unit: str, records: list[tuple[int, Any]], warn: Warn) -> list[Passage]:
    sections = []
    for number, record in records:
        if not isinstance(record, str | dict):
            raise DocumentError(f"{unit} {number} is not an object or a string")
        try:
            json.dumps(record, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            raise DocumentError(f"{unit} {number} has invalid Unicode or a number out of range") from None
        sections.append(_section({"text": record} if isinstance(record, str) else record, number))
        if nests_too_deeply(sections[-1].metadata):
            raise DocumentError(f"{unit} {number} nests deeper than the limit of {MAX_METADATA_DEPTH}")
    if empty := [
        section.metadata["row"] for section in sections if not (section.text.strip() or section.title)
    ]:
        warn(f"{len(empty)} of {len(sections)} records hold no text, the first being {unit} {empty[0]}")
    return sections


def _section(record: dict[str, Any], row: int) -> Passage:
    names = {name.strip().lower(): name for name in record}
    title = _as_text(record.pop(names["title"])) if "title" in names else None
    field = next((names[name] for name in _TEXT_FIELDS if name in names and record[names[name]]), None)
    if field is None and names.keys().isdisjoint(_TEXT_FIELDS):
        return Passage("\n".join(_field_lines(record)), title, metadata={"row": row})
    text = _as_text(record.pop(field)) if field else ""
    nested = record.pop("metadata") if isinstance(record.get("metadata"), dict) else {}
    others = _field_lines(
        {name: value for name, value in record.items() if name.lower() not in _SKIPPED_FIELDS}
    )
    return Passage("\n".join([text, *others]), title, metadata={**record, **nested, "row": row})


def _field_lines(fields: dict[str, Any]) -> Iterator[str]:
    pending = list(reversed(fields.items()))
    while pending:
        path, value = pending.pop()
        if len(shown := _as_text(value)) > _MAX_VALUE_CHARS and isinstance(value, dict | list):
            parts = value.items() if isinstance(value, dict) else enumerate(value, 1)
            pending += reversed([(f"{path}.{name}", part) for name, part in parts])
        elif shown:
            yield f"{path}: {shown}"


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    return "" if value is None else json.dumps(value, ensure_ascii=False)
