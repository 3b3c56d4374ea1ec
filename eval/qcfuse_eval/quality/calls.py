"""Whether an answer calls the right tools, by BFCL's rules."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_OPTIONAL = ""


def _calls(text: str) -> Iterator[tuple[Any, Any]]:
    """The name and the arguments of each JSON object that has both, whatever tags stand around it."""
    for opening in re.finditer(r'\{\s*"name"', text):
        try:
            call, _ = json.JSONDecoder().raw_decode(text, opening.start())
        except ValueError:
            continue
        if isinstance(arguments := call.get("arguments", call.get("parameters")), Mapping):
            yield call["name"], arguments


def _is_allowed(value: Any, allowed: Any) -> bool:
    if isinstance(value, Mapping) and isinstance(allowed, Mapping):
        return _fits(value, allowed)
    if isinstance(value, list) and isinstance(allowed, list):
        return len(value) == len(allowed) and all(map(_is_allowed, value, allowed))
    if isinstance(value, str) and isinstance(allowed, str):
        return re.sub(r"[ ,./_*^-]", "", value).lower() == re.sub(r"[ ,./_*^-]", "", allowed).lower()
    return bool(value == allowed)


def _fits(arguments: Mapping[str, Any], allowed: Mapping[str, Any]) -> bool:
    choices = {key: own if isinstance(own, list) else [own] for key, own in allowed.items()}
    return arguments.keys() <= choices.keys() and all(
        any(_is_allowed(arguments.get(key, _OPTIONAL), value) for value in own or [_OPTIONAL])
        for key, own in choices.items()
    )


def calls_rightly(text: str, wanted: Sequence[Mapping[str, Any]]) -> bool:
    made = list(_calls(text))
    return len(made) == len(wanted) and all(
        any(name == tool and _fits(arguments, allowed) for name, arguments in made)
        for call in wanted
        for tool, allowed in call.items()
    )
