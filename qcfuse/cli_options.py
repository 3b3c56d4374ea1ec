"""The command-line options that several commands share, and the checks on their values."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from qcfuse.config import DEFAULT_STORE, PLUGINS_VARIABLE, Settings, check_number
from qcfuse.errors import RequestError

STORE = Path(DEFAULT_STORE)


def _stored_option(what: str, default: object, metavar: str | None = None) -> Any:
    """An option whose default is the value saved in the store, or else `default`."""
    return Option(metavar=metavar, help=f"{what}  [default: the store's, or {default}]")


def _check_ratio(ratio: float) -> float:
    check_number(ratio, "ratio", 0, 1)
    return ratio


def _add_plugins(files: list[Path] | None) -> None:
    for file in files or ():
        if not file.is_file():
            raise RequestError(f"There is no plugin {file}. Give a Python file that defines a Selector.")
        listed = [os.environ.get(PLUGINS_VARIABLE), str(file.resolve())]
        os.environ[PLUGINS_VARIABLE] = os.pathsep.join(filter(None, listed))


def one_of(choices: Collection[str], name: str, what: str) -> str:
    if name not in choices:
        raise RequestError(f"There is no {what} {name!r}. Choose from {', '.join(choices)}.")
    return name


def parse_ints(text: str, option: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 16 and int(part) for part in parts):
        raise RequestError(f"{option} is {text!r}. Give whole numbers above 0, such as 1000,2000.")
    return list(dict.fromkeys(map(int, parts)))


def parse_ratios(text: str, what: str) -> list[float]:
    """Parse a comma-separated list of numbers from 0 to 1."""
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        raise RequestError(f"The {what}s are {text!r}. Give numbers, such as 0.1,0.2.") from None
    for number in numbers:
        check_number(number, f"A {what}", 0, 1)
    return list(dict.fromkeys(numbers))


def new_file(path: Path | None) -> Path | None:
    """Check that an output file can be created, so that a long run does not fail at its end."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise RequestError(f"Cannot write {path}. Name a file in a folder that exists.")
    return path


_MODEL = "A hub name or a folder."
_DTYPE = "float32, bfloat16 or float16."
_RATIO = "The share of passage tokens to recompute, 0 to 1."

# A flag takes its name from the command's parameter, unless it is given here.
Store = Annotated[Path, Option(metavar="DIR", help="The store's folder.")]
Embedder = Annotated[str | None, Option(help="A new store's sentence-transformers model.")]
Engine = Annotated[str, Option(help="transformers or sglang.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Tenant = Annotated[str | None, Option(help="Whose documents and KV.")]
Method = Annotated[str, Option(help="qcfuse, qcfuse-paper, cacheblend, full, or another.")]
Template = Annotated[
    str | None, Option(metavar="FILE", help="Jinja that words the passages and the question, or `numbered`.")
]
Plugins = Annotated[
    list[Path] | None,
    Option("--plugin", metavar="FILE", callback=_add_plugins, help="A Python file of your own selectors."),
]
Gpu = Annotated[
    str | None, Option(metavar="NAME", help="Forecast times on an h100, h200, a100 or l40s. It needs no GPU.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")]

Model = Annotated[str | None, _stored_option(_MODEL, Settings.model)]
Dtype = Annotated[str | None, _stored_option(_DTYPE, "auto")]
Ratio = Annotated[float | None, _stored_option(_RATIO, "the model's")]
KVDtype = Annotated[str | None, _stored_option("Stored KV: bfloat16, float16, int8 or int4.", "auto")]
DiskBudget = Annotated[str | None, _stored_option("The most KV on disk.", "20GB", "SIZE")]
MemoryBudget = Annotated[str | None, _stored_option("Memory for anchors.", "1GB", "SIZE")]
CpuBudget = Annotated[str | None, _stored_option("CPU memory for hot chunks' KV.", "auto", "SIZE")]
DeviceBudget = Annotated[str | None, _stored_option("GPU memory for the hottest.", "auto", "SIZE")]
PrefixBudget = Annotated[str | None, _stored_option("The embedded prefix cache.", "500MB", "SIZE")]
Eviction = Annotated[
    str | None, _stored_option("For caches in memory: saecache, lpc, lru or lfu.", Settings.eviction)
]
LearnedTtl = Annotated[
    str | None, _stored_option("How long learned text is kept without use.", "24h", "TIME")
]

# Options of the benchmarks and evaluations.
TimedModel = Annotated[str, Option(help=_MODEL)]
TimedDtype = Annotated[str, Option(help=_DTYPE)]
TimedRatio = Annotated[float, Option(callback=_check_ratio, help=_RATIO)]
Limit = Annotated[int, Option(min=1, help="How many questions.")]
MaxTokens = Annotated[int, Option(min=1, help="The longest answer.")]
KeptStore = Annotated[
    Path | None, Option(metavar="DIR", help="Keep the KV here.  [default: a temporary folder]")
]
Data = Annotated[
    Path | None, Option(metavar="FILE", help="Questions with passages.  [default: the sample corpus]")
]
Plot = Annotated[Path | None, Option(metavar="FILE", callback=new_file, help="Draw a PNG.")]
