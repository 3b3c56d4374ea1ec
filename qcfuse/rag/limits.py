"""How much one file may ask of the machine. docs/documents.md states these."""

from typing import Any

from rich.filesize import decimal

from qcfuse.errors import DocumentError

MAX_FILE_BYTES = 250 * 10**6
MAX_UNPACKED_BYTES = 100 * 10**6
MAX_CELLS = 2 * 10**6
MAX_OPEN_TAGS = 5000
MAX_OPEN_TABLES = 500
MAX_CARRIED_STYLES = 200_000
MAX_METADATA_DEPTH = 64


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
