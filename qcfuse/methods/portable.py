"""A selector as data: sent to SGLang's workers as JSON, or hashed into the names of its KV entries."""

import hashlib
import inspect
import json
import pickle
import time
import uuid
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from qcfuse.errors import RequestError
from qcfuse.fusion.selector import Selector
from qcfuse.hashing import digest
from qcfuse.methods.plugins import GROUP
from qcfuse.methods.registry import methods, rebuild, resolve_method, settings_of
from qcfuse.query import PLUGINS_VARIABLE

_CLOCK_STEP_NS = 2 * 10**9
_DESCRIPTION = TypeAdapter(tuple[str, dict[str, Any]])


def _class_name(selector: Selector) -> str:
    """A user's class has no module in it, since its file may be loaded under another name on each side."""
    kind = type(selector)
    return f"qcfuse.{kind.__qualname__}" if kind.__module__.startswith("qcfuse.") else kind.__qualname__


def _from_description(description: Any) -> Selector | None:
    """Only of a class that this process has registered: no code travels, and none is looked for."""
    if isinstance(description, Selector):
        return description
    kind, settings = _DESCRIPTION.validate_python(description)
    known = [method for method in methods().values() if method and _class_name(method) == kind]
    if len(set(map(type, known))) != 1:
        raise RequestError(
            f"SGLang's worker has {'several selector classes' if known else 'no selector class'} called "
            f"{kind}. Name its file in ${PLUGINS_VARIABLE} or with --plugin, or install it under the "
            f"entry point group {GROUP}."
        )
    return resolve_method(rebuild(known[0], settings))


Method = Annotated[
    Selector, PlainValidator(_from_description), PlainSerializer(lambda s: (_class_name(s), settings_of(s)))
]
"""In JSON, a selector is its class's name and its settings."""


@cache
def _source_of(function: Any) -> str:
    try:
        return inspect.getsource(inspect.getmodule(function) or function)
    except (OSError, TypeError):  # Typed at a prompt. Its entries then serve this process only.
        return uuid.uuid4().hex


@lru_cache(1024)
def _file_digest(path: Path, _version: tuple[int, ...]) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise RequestError(f"Cannot read {path}, which a method names: {error.strerror}.") from error


def _content(path: Path) -> str:
    """Of a file, or of all the files in a folder. One is read again only once it has changed."""
    parts = []
    for file in sorted(filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])):
        status = file.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        # A second write within the clock's step would leave the times as they are.
        is_fresh = time.time_ns() - status.st_ctime_ns < _CLOCK_STEP_NS
        read = _file_digest.__wrapped__ if is_fresh else _file_digest
        parts += [str(file.relative_to(path)), read(file.resolve(), version)]
    return digest(*parts)


def _described(selector: Selector) -> str:
    """Its settings but for its name, with each path standing for what it holds."""

    def plain(value: Any) -> str:
        return _content(value) if isinstance(value, Path) else pickle.dumps(value).hex()

    settings = {name: value for name, value in settings_of(selector).items() if name != "name"}
    return json.dumps(settings, sort_keys=True, default=plain)


def files_of(selector: Selector) -> list[str]:
    """A hash of what each of its settings that is a path holds."""
    return [_content(value) for value in settings_of(selector).values() if isinstance(value, Path)]


def own_code(selector: Selector) -> str:
    """A hash of the code and settings with which a selector shapes KV entries. Empty if it has none."""
    hooks = {getattr(type(selector), name) for name in ("transform_kv", "score_anchors")}
    if not (own := hooks - {Selector.transform_kv, Selector.score_anchors}):
        return ""
    return digest(_class_name(selector), _described(selector), *sorted(map(_source_of, own)))
