"""A selector as data: sent to SGLang's workers as JSON, or hashed into the names of its KV entries."""

import inspect
import json
import pickle
import uuid
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from qcfuse.config import PLUGINS_VARIABLE
from qcfuse.errors import RequestError
from qcfuse.fusion.selector import Selector, overrides
from qcfuse.hashing import content_digest, digest
from qcfuse.methods.plugins import GROUP
from qcfuse.methods.registry import methods, rebuild, resolve_method, settings_of

_SHAPING = ("transform_kv", "score_anchors", "primer_for")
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


def _described(selector: Selector) -> str:
    """Its settings but for its name, with each path standing for what it holds."""

    def plain(value: Any) -> str:
        return content_digest(value) if isinstance(value, Path) else pickle.dumps(value).hex()

    settings = {name: value for name, value in settings_of(selector).items() if name != "name"}
    return json.dumps(settings, sort_keys=True, default=plain)


def files_of(selector: Selector) -> list[str]:
    """A hash of what each of its adapters, and each of its settings that is a path, holds."""
    paths = [value for value in settings_of(selector).values() if isinstance(value, Path)]
    paths += [Path(own) for own in (selector.encode_adapter, selector.row_adapter) if own]
    return list(map(content_digest, dict.fromkeys(paths)))


def own_code(selector: Selector) -> str:
    """A hash of the code, settings and weights with which a selector shapes KV entries, if it has any."""
    hooks = {getattr(type(selector), name) for name in _SHAPING if overrides(selector, name)}
    own = sorted(map(_source_of, hooks))
    code = digest(_class_name(selector), _described(selector), *own) if own else ""
    return digest(code, content_digest(Path(selector.encode_adapter))) if selector.encode_adapter else code
