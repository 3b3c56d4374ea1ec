"""Choosing chunks by their metadata. Values are compared as text, so that "3" in a command finds page 3."""

import json
from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_64_intdigest

from qcfuse.errors import RequestError

MAX_FILTER_VALUES = 1024

Filter = Mapping[str, Any]

_SCALAR = (str, int, float, type(None))


def check_filter(wanted: Any) -> None:
    if not isinstance(wanted, Mapping) or not all(isinstance(name, str) for name in wanted):
        raise RequestError('filter must map metadata fields to values, as in {"page": [1, 2]}.')
    if sum(len(_listed(values)) or 1 for values in wanted.values()) > MAX_FILTER_VALUES:
        raise RequestError(f"filter may hold {MAX_FILTER_VALUES:,} values at most.")
    for name, values in wanted.items():
        if not all(isinstance(value, _SCALAR) for value in _listed(values)):
            raise RequestError(
                f"filter's field {name[:40]!r} must be a string, a number or a boolean, or a list of them."
            )


def labels(metadata: Mapping[str, Any]) -> list[set[int]]:
    """For each field, a hash of its name with each of its values."""
    return [
        {_label(name, value) for value in _listed(values) if isinstance(value, _SCALAR)}
        for name, values in metadata.items()
    ]


def matches(metadata: Mapping[str, Any], wanted: list[set[int]]) -> bool:
    """Whether it has one of the `labels` of each field of a filter."""
    held = set().union(*labels(metadata))
    return all(choices & held for choices in wanted)


def _listed(values: Any) -> Any:
    return values if isinstance(values, list | tuple | set | frozenset) else [values]


def _label(name: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value)
    return xxh3_64_intdigest(f"{len(name)} {name}{text}".encode(errors="surrogatepass"))
