"""Reading one of the user's files, within the size limit."""

import logging
from pathlib import Path

from qcfuse.errors import DocumentError
from qcfuse.rag import limits
from qcfuse.rag.text import Warn

log = logging.getLogger(__name__)


def read_bytes(path: Path) -> bytes:
    try:
        limits.check_file_size(path.stat().st_size)
        with path.open("rb") as file:
            data = bytearray()
            while block := file.read(1 << 20):  # A pipe has no size to ask for.
                data += block
                limits.check_file_size(len(data))
    except OSError as error:
        raise DocumentError(f"it cannot be read ({error.strerror})") from error
    return bytes(data)


def warner(path: Path) -> Warn:
    return lambda message: log.warning("%s: %s.", path, message)


def is_gone(path: Path) -> bool:
    """Only a file that certainly does not exist: one that cannot be reached keeps its text."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
