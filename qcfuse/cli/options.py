"""Options that several commands share."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from qcfuse.config import DEFAULT_STORE, Settings
from qcfuse.errors import RequestError
from qcfuse.query import DEFAULT_RATIO, PLUGINS_VARIABLE, check_number

STORE = Path(DEFAULT_STORE)


def _remembered(what: str, default: object) -> str:
    return f"{what}  [default: the store's, or {default}]"


def _add_plugins(files: list[Path] | None) -> None:
    for file in files or ():
        if not file.is_file():
            raise RequestError(f"There is no plugin {file}. Give a Python file that defines a Selector.")
        listed = [os.environ.get(PLUGINS_VARIABLE), str(file.resolve())]
        os.environ[PLUGINS_VARIABLE] = os.pathsep.join(filter(None, listed))


def whole_numbers(text: str, option: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 16 and int(part) for part in parts):
        raise RequestError(f"{option} is {text!r}. Give whole numbers above 0, such as 1000,2000.")
    return list(dict.fromkeys(map(int, parts)))


def shares(text: str, what: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        raise RequestError(f"The {what}s are {text!r}. Give numbers, such as 0.1,0.2.") from None
    for number in numbers:
        check_number(number, f"A {what}", 0, 1)
    return list(dict.fromkeys(numbers))


def new_file(path: Path | None) -> Path | None:
    """Checked before a long run, and not after it."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise RequestError(f"Cannot write {path}. Name a file in a folder that exists.")
    return path


Store = Annotated[Path, Option("--store", metavar="DIR", help="The store's folder.")]
KeptStore = Annotated[
    Path | None, Option("--store", metavar="DIR", help="Keep the KV here.  [default: a temporary folder]")
]
Model = Annotated[str | None, Option("--model", help=_remembered("A hub name or a folder.", Settings.model))]
Embedder = Annotated[str | None, Option("--embedder", help="A new store's sentence-transformers model.")]
Engine = Annotated[str, Option("--engine", help="transformers or sglang.")]
Device = Annotated[str, Option("--device", help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str | None, Option("--dtype", help=_remembered("float32, bfloat16 or float16.", "auto"))]
KVDtype = Annotated[
    str | None, Option("--kv-dtype", help=_remembered("Stored KV: bfloat16, float16 or int8.", "auto"))
]
DiskBudget = Annotated[
    str | None, Option("--disk-budget", metavar="SIZE", help=_remembered("The most KV on disk.", "20GB"))
]
MemoryBudget = Annotated[
    str | None, Option("--memory-budget", metavar="SIZE", help=_remembered("Memory for anchors.", "1GB"))
]
CpuBudget = Annotated[
    str | None,
    Option("--cpu-budget", metavar="SIZE", help=_remembered("CPU memory for hot chunks' KV.", "auto")),
]
DeviceBudget = Annotated[
    str | None,
    Option("--device-budget", metavar="SIZE", help=_remembered("GPU memory for the hottest.", "auto")),
]
PrefixBudget = Annotated[
    str | None,
    Option("--prefix-budget", metavar="SIZE", help=_remembered("The embedded prefix cache.", "500MB")),
]
Eviction = Annotated[
    str | None,
    Option("--eviction", help=_remembered("For caches in memory: saecache, lru or lfu.", Settings.eviction)),
]
Tenant = Annotated[str | None, Option("--tenant", help="Whose documents and KV.")]
Method = Annotated[str, Option("--method", help="qcfuse, qcfuse-paper, cacheblend, full, or another.")]
Ratio = Annotated[
    float | None,
    Option("--ratio", help=_remembered("The share of passage tokens to recompute, 0 to 1.", DEFAULT_RATIO)),
]
TimedRatio = Annotated[float, Option("--ratio", help="The share of passage tokens to recompute, 0 to 1.")]
Plugins = Annotated[
    list[Path] | None,
    Option("--plugin", metavar="FILE", callback=_add_plugins, help="A Python file of your own selectors."),
]
Data = Annotated[
    Path | None,
    Option("--data", metavar="FILE", help="Questions with passages.  [default: the sample corpus]"),
]
Plot = Annotated[Path | None, Option("--plot", metavar="FILE", callback=new_file, help="Draw a PNG.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")]
