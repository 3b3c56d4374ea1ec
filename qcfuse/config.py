"""Defaults, and the settings that a store remembers, for Python, the command and SGLang's workers alike."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Literal

from qcfuse.errors import RequestError

DEFAULT_STORE = ".qcfuse"
DEFAULT_TENANT = "default"
DEFAULT_METHOD = "qcfuse"
DEFAULT_RATIO = 0.3
PLUGINS_VARIABLE = "QCFUSE_PLUGINS"
"""Lists the files that define selectors. An SGLang server that QCFuse starts inherits the variable."""
AUTO_BUDGETS = ("cpu_budget", "device_budget")
"""The budgets that callers may give as "auto", to have them sized from the free memory."""
EVICTION_POLICIES = ("saecache", "lru", "lfu", "lpc")
"""The eviction policies, which `qcfuse.cache.eviction` implements."""

OnMiss = Literal["inline", "background"]

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_TIME = re.compile(r"(\d{1,11}(?:\.\d+)?)\s*([smhd])?")
_LONGEST_S = 1000 * 365 * 86400
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def check_number(value: Any, name: str, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral if whole else Real)
        or not low <= value <= high  # type: ignore[operator]
        or value == math.inf
    ):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} is {value!r:.80}. Give a {'whole ' if whole else ''}number {bounds}.")


def check_policy(name: str) -> None:
    if name not in ("auto", *EVICTION_POLICIES):
        raise RequestError(
            f"There is no eviction policy {name!r}. Choose auto, {', '.join(EVICTION_POLICIES)}."
        )


def parse_size(size: int | float | str, name: str) -> int:
    """Bytes, from a number or from text such as "500MB" or "2GiB"."""
    if isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < float("inf"):
        return int(size)
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, unit, binary = match.groups()
        power = "kmgt".index(unit.lower()) + 1 if unit else 0
        return int(float(number) * (1024 if binary else 1000) ** power)
    raise RequestError(f"{name} is {size!r}. Give a number of bytes, or a size such as '500MB' or '2GiB'.")


def parse_time(time: int | float | str, name: str) -> int:
    """Seconds, from a number or from text such as "90m" or "7d"."""
    if match := _TIME.fullmatch(str(time).strip().lower()):
        return min(math.ceil(float(match[1]) * _SECONDS[match[2] or "s"]), _LONGEST_S)
    raise RequestError(
        f"{name} is {time!r}. Give a number of seconds, or a time such as '90m', '24h' or '7d'."
    )


@dataclass(frozen=True)
class Settings:
    """A store's settings, in bytes and seconds. docs/python.md and docs/tuning.md describe them."""

    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    dtype: str = "auto"
    kv_dtype: str = "auto"
    disk_budget: int = 20 * 10**9
    memory_budget: int = 10**9
    cpu_budget: int | None = None
    device_budget: int | None = None
    prefix_budget: int = 5 * 10**8
    eviction: str = "auto"
    learned_ttl: int = 24 * 3600
    shared_store: str = field(default="", compare=False, repr=False)
    """The shared store's URL. It may hold a password, so a store does not remember it."""

    def remembered(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "shared_store"}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Pick out those of a function's arguments that are settings."""
        return {setting.name: arguments[setting.name] for setting in fields(cls) if setting.name in arguments}

    def overridden(self, **given: Any) -> "Settings":
        """A copy with the values that are not None, parsed from sizes, times, paths or torch dtypes."""
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if value is not None and name.endswith("budget"):
                changes[name] = None if name in AUTO_BUDGETS and value == "auto" else parse_size(value, name)
            elif value is not None and name == "learned_ttl":
                changes[name] = parse_time(value, name)
            elif value is not None:
                changes[name] = str(value).removeprefix("torch." if name.endswith("dtype") else "")
        check_policy(changes.get("eviction", self.eviction))
        return replace(self, **changes)

    def as_environment(self) -> dict[str, str]:
        """The variables for an SGLang worker, which takes its model and dtype from SGLang instead."""
        given = {name: value for name, value in asdict(self).items() if name not in ("model", "dtype")}
        return {f"QCFUSE_{name.upper()}": "auto" if v is None else str(v) for name, v in given.items()}

    def with_environment(self, environment: Mapping[str, str]) -> "Settings":
        given = {variable: environment.get(variable) for variable in self.as_environment()}
        return self.overridden(**{name.removeprefix("QCFUSE_").lower(): v for name, v in given.items()})
