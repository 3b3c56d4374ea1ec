"""Finding a method's selector by name, among the built-in ones and the user's plugins, and serialising it.

A selector goes to SGLang's workers as JSON, and is hashed into the keys of any KV entries that it changes.
"""

import inspect
import json
import os
import pickle
import sys
import uuid
from copy import copy
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationError

from qcfuse.config import PLUGINS_VARIABLE, check_number
from qcfuse.errors import RequestError
from qcfuse.fusion.lora import ADAPTER_FILES
from qcfuse.fusion.method_api import Selector, overrides
from qcfuse.fusion.methods import BUILT_IN, CacheBlend, QueryAttention
from qcfuse.fusion.probe import ANCHOR_RULES
from qcfuse.utils.hashing import content_digest, digest

ENTRY_POINT_GROUP = "qcfuse.methods"
ENCODINGS = ("template", "primed", "bare")
MAX_METHOD_CHARACTERS = 1024
_BASE_SETTINGS = ("name", "encoding", "corrected", "cautious", "anchor_rule", "anchor_share")
"""The settings that every selector inherits."""
_ADAPTER_SETTINGS = ("encode_adapter", "row_adapter")
_ENTRY_HOOKS = ("transform_kv", "score_anchors", "primer_for")
"""The hooks that change what is stored for a chunk."""
_DESCRIPTION = TypeAdapter(tuple[str, dict[str, Any]])


def _instance(offered: Any) -> Selector:
    selector = offered() if inspect.isclass(offered) else offered
    if not isinstance(selector, Selector):
        raise TypeError(f"{offered!r} is not a Selector")
    return selector


@cache
def from_packages() -> dict[str, Selector | RequestError]:
    """The selectors of installed packages, by entry point. One that fails to load maps to its error."""
    found: dict[str, Selector | RequestError] = {}
    for point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            found[point.name] = _instance(point.load())
        except Exception as error:  # Someone else's code may raise anything.
            found[point.name] = RequestError(
                f"Cannot load method {point.name!r} from {point.value}: {error!r}. Mend or uninstall it."
            )
    return found


@cache
def from_file(path: Path) -> list[Selector]:
    """The selector instances in a plugin file. A class with no instance there gets one, with defaults."""
    name = f"qcfuse_plugin_{digest(os.fspath(path))}"
    loader = SourceFileLoader(name, os.fspath(path))
    # A plugin may import the files beside it as `other`, `folder.other` or `.other`.
    spec = spec_from_file_location(name, path, loader=loader, submodule_search_locations=[str(path.parent)])
    assert spec is not None
    sys.path += [str(folder) for folder in path.parents[:2] if str(folder) not in sys.path]
    module = sys.modules[name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
        public = [value for key, value in vars(module).items() if not key.startswith("_")]
        made = [v for v in public if isinstance(v, Selector) and not any(v is b for b in BUILT_IN)]
        made += [
            kind()
            for kind in public
            if inspect.isclass(kind) and issubclass(kind, Selector) and kind.__module__ == name
            if not inspect.isabstract(kind) and kind not in map(type, made)
        ]
    except Exception as error:
        raise RequestError(f"Cannot load plugin {path}: {error!r}. Mend it, or leave it out.") from error
    if not made:
        raise RequestError(f"Plugin {path} defines no subclass of qcfuse.Selector with a `score` method.")
    return made


def _registered() -> dict[str, Selector | RequestError | None]:
    found: dict[str, Selector | RequestError | None] = {selector.name: selector for selector in BUILT_IN}
    found["full"] = None
    files = dict.fromkeys(filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep)))
    added = [(name, method, "a package") for name, method in from_packages().items()]
    added += [(method.name, method, file) for file in files for method in from_file(Path(file).resolve())]
    for name, method, origin in added:
        if name in found:
            raise RequestError(f"Method {name!r} of {origin} has a name that is taken. Give it another.")
        found[name] = method
    return found


def methods() -> dict[str, Selector | None]:
    """Every method that can be named. None stands for a full prefill."""
    return {name: method for name, method in _registered().items() if not isinstance(method, RequestError)}


def settings_of(selector: Any) -> dict[str, Any]:
    """A selector's settings: its dataclass fields, or else its public attributes."""
    if is_dataclass(selector):
        inherited = {name: value for name, value in vars(selector).items() if name in _BASE_SETTINGS}
        return inherited | {f.name: getattr(selector, f.name) for f in fields(selector) if f.init}
    return {name: value for name, value in vars(selector).items() if not name.startswith("_")}


def with_settings(like: Any, settings: dict[str, Any]) -> Selector:
    """A copy of the selector `like` with other settings. A dataclass's fields are validated and converted."""
    settings = settings_of(like) | settings
    try:
        if is_dataclass(like):
            declared = {field.name for field in fields(like)}
            arguments = {name: settings[name] for name in declared & {*settings}}
            selector = TypeAdapter[Any](type(like)).validate_python(arguments)
            settings = {key: value for key, value in settings.items() if key in {*_BASE_SETTINGS} - declared}
        else:
            selector = copy(like)
        for key, kind in (("anchor_share", float), ("corrected", bool), ("cautious", bool)):
            if key in settings:
                settings[key] = TypeAdapter(kind).validate_python(settings[key])
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0] if first["loc"] else "A setting"
        raise RequestError(f"{name} cannot be {first['input']!r:.80}: {first['msg']}.") from None
    vars(selector).update(settings)
    return selector


def _parse_method(text: str) -> Selector | None:
    """Parse NAME or NAME:SETTING=VALUE:..., where a list of layers is written 14+20."""
    if len(text) > MAX_METHOD_CHARACTERS:
        raise RequestError(
            f"Method {text[:40]!r}... has {len(text):,} characters. It may have {MAX_METHOD_CHARACTERS:,}."
        )
    name, *changes = text.split(":")
    if name not in (registered := _registered()):
        raise RequestError(f"There is no method {name!r:.80}. Choose from {', '.join(registered)}.")
    if isinstance(selector := registered[name], RequestError):
        raise selector
    if not changes:
        return selector
    declared: list[str] = list(settings_of(selector)) if is_dataclass(selector) else []
    known = [key for key in dict.fromkeys([*declared, *_BASE_SETTINGS]) if key != "name"]
    settings: dict[str, Any] = {"name": text}
    for key, _, value in (change.partition("=") for change in changes):
        if key not in known:
            raise RequestError(f"Method {name!r} has no setting {key!r:.80}. It has: {', '.join(known)}.")
        settings[key] = value.split("+") if key == "critical_layers" and not value.isalpha() else value
    return with_settings(selector, settings)


def resolve_method(method: str | Selector) -> Selector | None:
    """Turn a name or a selector into a selector with valid settings, or None for a full prefill."""
    if not isinstance(method, str | Selector):
        raise RequestError(f"There is no method {method!r:.80}. Give a name, or an instance of Selector.")
    if (selector := _parse_method(method) if isinstance(method, str) else method) is None:
        return None
    for setting, choices in (("encoding", ENCODINGS), ("anchor_rule", ANCHOR_RULES)):
        if (value := getattr(selector, setting)) not in choices:
            raise RequestError(f"There is no {setting} {value!r:.80}. Choose from {', '.join(choices)}.")
    for setting in ("anchor_share", "sink_share"):
        check_number(getattr(selector, setting, 0), setting, 0, 1)
    for setting in _ADAPTER_SETTINGS:
        folder = getattr(selector, setting)
        if folder and not all(Path(folder, name).is_file() for name in ADAPTER_FILES):
            raise RequestError(
                f"The {setting} of method {selector.name!r} is {folder}, which is not a folder with "
                f"{' and '.join(ADAPTER_FILES)}. Save one there with PEFT's `save_pretrained`."
            )
    check_number(getattr(selector, "quote_boost", 1), "quote_boost", 1)
    layers = getattr(selector, "critical_layers", None)
    if isinstance(layers, str) and layers not in ("last", "all"):
        raise RequestError(f"critical_layers is {layers!r:.80}. Give layer numbers, 'last' or 'all'.")
    return selector


def check_depth(selector: Selector | None, depth: int) -> None:
    """Refuse a method that names layers which the model lacks, even if this request would not use them."""
    named = selector.critical_layers if isinstance(selector, QueryAttention) else None
    layers = (selector.layer,) if isinstance(selector, CacheBlend) else named
    if layers is None or isinstance(layers, str):
        return
    if not 0 < len(layers) <= depth or not all(0 <= layer < depth for layer in layers):
        raise RequestError(
            f"The layers are {list(layers)!s:.80}. Choose at most {depth}, each from 0 to {depth - 1}."
        )


def refuse_path_settings(text: str) -> str:
    """Refuse a client's method string if it sets a path, which could reach the server's other files."""
    name, *changes = text.split(":")
    registered = _registered().get(name)
    settings = settings_of(registered) if isinstance(registered, Selector) else {}
    declared: dict[str, str] = (
        {f.name: str(f.type) for f in fields(registered)} if is_dataclass(registered) else {}
    )
    for key in (change.partition("=")[0] for change in changes):
        if isinstance(settings.get(key), Path) or "Path" in declared.get(key, "") or key in _ADAPTER_SETTINGS:
            raise RequestError(
                f"The setting {key!r} of method {name!r} is a path, which only the server sets."
            )
    return text


def _class_name(selector: Selector) -> str:
    """The class's name in JSON. It has no module, since each process may load a plugin under another name."""
    kind = type(selector)
    return f"qcfuse.{kind.__qualname__}" if kind.__module__.startswith("qcfuse.") else kind.__qualname__


def _from_description(description: Any) -> Selector | None:
    """Rebuild a selector from JSON. Its class must be registered in this process, since no code is sent."""
    if isinstance(description, Selector):
        return description
    kind, settings = _DESCRIPTION.validate_python(description)
    known = [method for method in methods().values() if method and _class_name(method) == kind]
    if len(set(map(type, known))) != 1:
        raise RequestError(
            f"SGLang's worker has {'several selector classes' if known else 'no selector class'} called "
            f"{kind}. Name its file in ${PLUGINS_VARIABLE} or with --plugin, or install it under the "
            f"entry point group {ENTRY_POINT_GROUP}."
        )
    return resolve_method(with_settings(known[0], settings))


Method = Annotated[
    Selector, PlainValidator(_from_description), PlainSerializer(lambda s: (_class_name(s), settings_of(s)))
]
"""In JSON, a selector is its class's name and its settings."""


@cache
def _source_of(function: Any) -> str:
    try:
        return inspect.getsource(inspect.getmodule(function) or function)
    except (OSError, TypeError):  # It was typed into a REPL, so its entries serve this process only.
        return uuid.uuid4().hex


def _settings_json(selector: Selector) -> str:
    """The selector's settings, except its name, with each path replaced by a hash of its content."""

    def plain(value: Any) -> str:
        return content_digest(value) if isinstance(value, Path) else pickle.dumps(value).hex()

    settings = {name: value for name, value in settings_of(selector).items() if name != "name"}
    return json.dumps(settings, sort_keys=True, default=plain)


def file_hashes(selector: Selector) -> list[str]:
    """Content hashes of the selector's adapters, and of its settings that are paths."""
    paths = [value for value in settings_of(selector).values() if isinstance(value, Path)]
    paths += [Path(folder) for folder in (selector.encode_adapter, selector.row_adapter) if folder]
    return list(map(content_digest, dict.fromkeys(paths)))


def method_hash(selector: Selector) -> str:
    """Hash the code, settings and weights by which a selector changes KV entries. Empty if it does not."""
    hooks = {getattr(type(selector), name) for name in _ENTRY_HOOKS if overrides(selector, name)}
    sources = sorted(map(_source_of, hooks))
    code = digest(_class_name(selector), _settings_json(selector), *sources) if sources else ""
    return digest(code, content_digest(Path(selector.encode_adapter))) if selector.encode_adapter else code
