"""From a method's name to its selector."""

import os
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from qcfuse.errors import RequestError
from qcfuse.fusion.anchors import ANCHOR_RULES
from qcfuse.fusion.methods import BUILT_IN
from qcfuse.fusion.select import Selector
from qcfuse.methods import plugins
from qcfuse.query import PLUGINS_VARIABLE, check_number

ENCODINGS = ("primed", "bare")


def _registered() -> dict[str, Selector | RequestError | None]:
    found: dict[str, Selector | RequestError | None] = {selector.name: selector for selector in BUILT_IN}
    found["full"] = None
    files = dict.fromkeys(filter(None, os.environ.get(PLUGINS_VARIABLE, "").split(os.pathsep)))
    added = [(name, method, "a package") for name, method in plugins.from_packages().items()]
    added += [(own.name, own, file) for file in files for own in plugins.from_file(Path(file).resolve())]
    for name, method, origin in added:
        if name in found:
            raise RequestError(f"Method {name!r} of {origin} has a name that is taken. Give it another.")
        found[name] = method
    return found


def methods() -> dict[str, Selector | None]:
    """Every method that can be named. None stands for an ordinary prefill."""
    return {name: method for name, method in _registered().items() if not isinstance(method, RequestError)}


def settings_of(selector: Any) -> dict[str, Any]:
    """What sets a selector apart from the others of its class."""
    if is_dataclass(selector):
        return {field.name: getattr(selector, field.name) for field in fields(selector) if field.init}
    return {name: value for name, value in vars(selector).items() if not name.startswith("_")}


def rebuild(like: Any, settings: dict[str, Any]) -> Selector:
    """A selector like `like`, with other settings. A dataclass's are checked and converted."""
    if not is_dataclass(like):
        selector = object.__new__(type(like))
        vars(selector).update(vars(like), **settings)
        return selector
    try:
        return TypeAdapter[Any](type(like)).validate_python(settings_of(like) | settings)
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0] if first["loc"] else "A setting"
        raise RequestError(f"{name} cannot be {first['input']!r}: {first['msg']}.") from None


def _named(text: str) -> Selector | None:
    """From NAME, or NAME:SETTING=VALUE:..., where a list of layers is written 14+20."""
    name, *changes = text.split(":")
    if name not in (registered := _registered()):
        raise RequestError(f"There is no method {name!r}. Choose from {', '.join(registered)}.")
    if isinstance(selector := registered[name], RequestError):
        raise selector
    if not changes:
        return selector
    current = settings_of(selector) if hasattr(selector, "__dataclass_fields__") else {}
    known = [key for key in current if key != "name"]
    settings: dict[str, Any] = {"name": text} if "name" in current else {}
    for key, _, value in (change.partition("=") for change in changes):
        if key not in known:
            raise RequestError(
                f"Method {name!r} has no setting {key!r}. It has: {', '.join(known) or 'none'}."
            )
        settings[key] = value.split("+") if key == "critical_layers" and not value.isalpha() else value
    return rebuild(selector, settings)


def resolve_method(method: str | Selector) -> Selector | None:
    """The selector that `method` stands for, checked; None for an ordinary prefill."""
    if not isinstance(method, str | Selector):
        raise RequestError(f"There is no method {method!r}. Give a name, or an instance of Selector.")
    if (selector := _named(method) if isinstance(method, str) else method) is None:
        return None
    for setting, choices in (("encoding", ENCODINGS), ("anchor_rule", ANCHOR_RULES)):
        if (value := getattr(selector, setting)) not in choices:
            raise RequestError(f"There is no {setting} {value!r}. Choose from {', '.join(choices)}.")
    for setting in ("anchor_share", "sink_share"):
        check_number(getattr(selector, setting, 0), setting, 0, 1)
    check_number(getattr(selector, "quote_boost", 1), "quote_boost", 1)
    if isinstance(layers := getattr(selector, "critical_layers", None), str) and layers not in (
        "last",
        "all",
    ):
        raise RequestError(f"critical_layers is {layers!r}. Give layer numbers, 'last' or 'all'.")
    return selector
