"""Finding, reading and decoding the user's files, within limits on their size."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from qcfuse.errors import DocumentError
from qcfuse.store.folder import MANIFEST
from qcfuse.types import Passage

log = logging.getLogger(__name__)

# The limits on one file. docs/documents.md lists them for users.
MAX_FILE_BYTES = 250 * 10**6
MAX_UNPACKED_BYTES = 100 * 10**6
MAX_CELLS = 2 * 10**6
MAX_OPEN_TAGS = 5000
MAX_OPEN_TABLES = 500
MAX_CARRIED_STYLES = 200_000
MAX_METADATA_DEPTH = 64

Warn = Callable[[str], None]
"""A callback that tells the user what was assumed or left out in a file that could still be read."""
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "koi8-r"),
    *("gb18030", "big5", "cp932", "euc_jp", "iso2022_jp_2", "cp949"),
)
_HIDDEN_PREFIXES = (".", "~$")  # Word's lock files start with "~$".
_PACKAGE_FOLDERS = {"node_modules", "site-packages", "__pycache__"}
_QUANTITY = re.compile(r"(?!(?:19|20)\d\d$)[^\w\s]*\s?\d[\d\W]*")


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DocumentError(f"it is {decimal(size)}, over the limit of {decimal(MAX_FILE_BYTES)}; split it")


def check_unpacked_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise DocumentError(f"it unpacks to more than the limit of {decimal(MAX_UNPACKED_BYTES)}; split it")


def check_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise DocumentError(f"its tables have more than the limit of {MAX_CELLS:,} cells; split it")


def nests_too_deeply(metadata: dict[str, Any]) -> bool:
    level: list[Any] = [metadata]
    for _ in range(MAX_METADATA_DEPTH):
        inner = (part for whole in level for part in (whole.values() if isinstance(whole, dict) else whole))
        if not (level := [part for part in inner if isinstance(part, dict | list)]):
            return False
    return True


@dataclass(frozen=True)
class Section(Passage):
    """A passage that a reader extracted, with what the chunker needs to know about its tables."""

    headers: frozenset[str] = frozenset()
    """The lines that are table headers. Each table runs from its header to the next blank line."""
    rows: tuple[int, ...] = ()
    """For a spreadsheet, the row number of each line of the text."""


def has_quantity(row: Sequence[str]) -> bool:
    """Whether any cell is a number. A year does not count, since years often name columns."""
    return any(map(_QUANTITY.fullmatch, row))


def decode(data: bytes, warn: Warn, *, any_encoding: bool = False) -> str:
    """Detect the encoding, and normalise newlines. `any_encoding` suits HTML, which may declare any."""
    import chardet

    allowed = None if any_encoding else _ENCODINGS
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=allowed, prefer_superset=True)
    if not (encoding := found["encoding"]):
        raise DocumentError("it is binary, not text; save it as UTF-8 text")
    text = data.decode(encoding, "replace")
    if not text.isascii() and not encoding.lower().startswith("utf"):
        warn(f"it is not UTF-8, so it was read as {encoding}")
    if damaged := text.count("\ufffd") + text.count("\0"):
        warn(f"{damaged} of its characters are damaged")
    # Joining files leaves byte-order marks at the starts of lines, and DOS ends a file with Ctrl-Z.
    return re.sub(r"\r\r\n|\r\n?", "\n", text.replace("\0", "")).replace("\n\ufeff", "\n").strip("\ufeff\x1a")


def normalise_text(text: str) -> str:
    """Normalise text that looks the same: composed accents, plain spaces, and no soft hyphens."""
    lines = unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\xad", "").split("\n")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in lines)).strip()


def read_bytes(path: Path) -> bytes:
    try:
        check_file_size(path.stat().st_size)
        with path.open("rb") as file:
            data = bytearray()
            while block := file.read(1 << 20):  # A pipe reports no size, so check while reading.
                data += block
                check_file_size(len(data))
    except OSError as error:
        raise DocumentError(f"it cannot be read ({error.strerror})") from error
    return bytes(data)


def warning_logger(path: Path) -> Warn:
    return lambda message: log.warning("%s: %s.", path, message)


def is_gone(path: Path) -> bool:
    """Whether a file certainly does not exist. A file that is only unreachable stays indexed."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)  # Pandas writes NaN for a missing value.
    except json.JSONDecodeError as error:
        raise DocumentError(f"line {first_line + error.lineno - 1} is not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise DocumentError(f"line {first_line} nests too deeply, or has too long a number") from None


def parse_records(text: str) -> tuple[str, list[tuple[int, Any]]]:
    """Parse JSON Lines or JSON. Returns the unit for messages ("line" or "record") and numbered records."""
    if text.lstrip().startswith("["):
        return "record", list(enumerate(_parse(text, 1), 1))
    if text.lstrip().partition("\n")[0].rstrip().endswith(("{", "[", ",")):  # One object, indented.
        return "record", [(1, _parse(text, 1))]
    lines = enumerate(text.split("\n"), 1)
    return "line", [(number, _parse(line, number)) for number, line in lines if line.strip()]


def read_records(path: Path) -> list[tuple[str, Any]]:
    """Read a file of JSON records. Each comes with its location for messages, such as "line 3"."""
    try:
        unit, records = parse_records(decode(read_bytes(path), warning_logger(path)))
    except DocumentError as error:
        raise DocumentError(f"Cannot read {path}: {error}.") from None
    if not records:
        raise DocumentError(f"{path} holds no records.")
    return [(f"{unit} {number}", record) for number, record in records]


def absolute_paths(paths: Any, *, must_exist: bool) -> list[Path]:
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    for path in given:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
            raise DocumentError(f"{path!r} is not a path. Name a file or a folder.")
        if must_exist and not os.path.exists(Path(path).expanduser()):  # noqa: PTH110 (never raises)
            raise DocumentError(f"{path} does not exist. Check the path.")
    expanded = [Path(path).expanduser() for path in given]
    resolved = [Path(os.path.realpath(path)) for path in expanded]
    if must_exist:
        return resolved
    # A removal also needs the unresolved paths, since `walk` records linked files under the link's name.
    named = [Path(os.path.abspath(path)) for path in expanded]  # noqa: PTH100 (keeps links)
    return list(dict.fromkeys(resolved + named))


def walk(root: Path, skipped: dict[str, str]) -> Iterator[Path]:
    """Yield the files under `root` in a fixed order, without hidden files, stores or link cycles."""
    if not root.is_dir():
        yield root
        return

    def record_error(error: OSError) -> None:
        skipped[error.filename] = f"the folder cannot be listed ({error.strerror})"

    seen = set(map(str, root.parents))  # A link to a parent folder would bring in root's siblings.
    for folder, subfolders, names in os.walk(root, onerror=record_error, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        if MANIFEST in names:
            names.remove(MANIFEST)
            subfolders[:] = set(subfolders) - {"catalogue", "kv", "passages", "calibration"}
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in _PACKAGE_FOLDERS.intersection(subfolders):
            subfolders.remove(name)
            skipped[str(Path(folder, name))] = "it holds installed or compiled code; name it to index it"
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith(_HIDDEN_PREFIXES))
