"""Passages as callers give them, and as the model sees them."""

from collections.abc import Iterable, Mapping
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.hashing import digest
from qcfuse.types import Passage, Source


def render(passage: Passage) -> str:
    """A passage owns its title and its trailing newlines, so nothing stands between two of them."""
    return f"{passage.title}\n{passage.text}\n\n" if passage.title else f"{passage.text}\n\n"


def owner_of(passage: Passage, tenant: str) -> str:
    """The start of the name of every KV entry of a passage, so that removing it needs no model."""
    return digest(tenant, render(passage))


def check_text(text: Any, name: str) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} is not valid Unicode at character {error.start}. Decode it again."
        ) from None
    return text


def as_source(given: Any, name: str) -> Source:
    """From a string, or from a mapping or object with `text` and optional `title`, `id` and `metadata`."""
    if isinstance(given, str):
        return Source(check_text(given, name))
    text, title, id_, metadata = (
        given.get(field) if isinstance(given, Mapping) else getattr(given, field, None)
        for field in ("text", "title", "id", "metadata")
    )
    if text is None:
        raise RequestError(f"{name} has no text. Give a string, or an object with a `text` field.")
    if not isinstance(metadata, Mapping | None):
        raise RequestError(
            f"The metadata of {name.lower()} must be a mapping, not {type(metadata).__name__}."
        )
    title = None if title is None else check_text(title, f"The title of {name.lower()}")
    return Source(check_text(text, f"The text of {name.lower()}"), title, id_, dict(metadata or {}))


def as_sources(passages: Any) -> list[Source]:
    if isinstance(passages, str | bytes | Mapping) or not isinstance(passages, Iterable):
        raise RequestError(f"passages must be a list, not {type(passages).__name__}. Put one in brackets.")
    return [as_source(given, f"Passage {number}") for number, given in enumerate(passages, 1)]
