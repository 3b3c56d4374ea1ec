"""JSON and JSON Lines, a section for each record."""

import json
from collections.abc import Iterator
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse.rag.files import MAX_METADATA_DEPTH, Warn, decode, nests_too_deeply, parse_records
from qcfuse.types import Passage

_TEXT_FIELDS = ("text", "content", "contents", "page_content", "body")
_FOR_PROGRAMS = ("id", "_id", "embedding", "embeddings", "vector")
_LONGEST_VALUE = 200  # A longer one may be cut, so each part of it gets a line that names it.


def read_jsonl(data: bytes, warn: Warn) -> list[Passage]:
    return _sections(*parse_records(decode(data, warn)), warn)


def read_json(data: bytes, warn: Warn) -> list[Passage]:
    """The records of a list, or of an object's lists. What else the object holds is a record too."""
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
            name: part for name, part in nested.items() if part and all(isinstance(one, dict) for one in part)
        }
        if nested and (lists or not any(name.lower() in _TEXT_FIELDS for name in whole)):
            rest = {name: part for name, part in whole.items() if name not in lists}
            title = {name: rest.pop(name) for name in list(rest) if name.lower() == "title"}
            records = [
                {"title": name, **one} if len(lists) > 1 else one for name in lists for one in lists[name]
            ]
            records += [{**title, "text": "\n".join(_lines(rest))}] if rest or title else []
    return [one if isinstance(one, str | dict) else _show(one) for one in records]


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
    title = _show(record.pop(names["title"])) if "title" in names else None
    field = next((names[name] for name in _TEXT_FIELDS if name in names and record[names[name]]), None)
    if field is None and names.keys().isdisjoint(_TEXT_FIELDS):
        return Passage("\n".join(_lines(record)), title, metadata={"row": row})
    text = _show(record.pop(field)) if field else ""
    nested = record.pop("metadata") if isinstance(record.get("metadata"), dict) else {}
    others = _lines({name: value for name, value in record.items() if name.lower() not in _FOR_PROGRAMS})
    return Passage("\n".join([text, *others]), title, metadata={**record, **nested, "row": row})


def _lines(fields: dict[str, Any]) -> Iterator[str]:
    pending = list(reversed(fields.items()))
    while pending:
        path, value = pending.pop()
        if len(shown := _show(value)) > _LONGEST_VALUE and isinstance(value, dict | list):
            parts = value.items() if isinstance(value, dict) else enumerate(value, 1)
            pending += reversed([(f"{path}.{name}", part) for name, part in parts])
        elif shown:
            yield f"{path}: {shown}"


def _show(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    return "" if value is None else json.dumps(value, ensure_ascii=False)
