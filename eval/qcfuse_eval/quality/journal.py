"""Finished trials, kept so that a run can resume. Each is filed under a hash of all that shaped it."""

import fcntl
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

import qcfuse.finding
import qcfuse.fusion
import qcfuse.prompt
import qcfuse_kernels
from qcfuse.errors import RequestError
from qcfuse.fusion.correction import SHIPPED_FOLDER, correction_file_name
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.registry import file_hashes, settings_of
from qcfuse.model_profile import FittedCorrection
from qcfuse.utils.hashing import digest

Row = dict[str, Any]


def method_digest(selector: Selector | None) -> str:
    """Hash a selector's settings, the files of its classes, and the code that decides what is reused."""
    if selector is None:
        return "full"
    files = {Path(inspect.getfile(kind)) for kind in type(selector).__mro__ if issubclass(kind, Selector)}
    for package in (qcfuse.fusion, qcfuse.finding, qcfuse.prompt, qcfuse_kernels):
        files.update(Path(package.__path__[0]).glob("*.py"))
    code = sorted(digest(file.read_bytes()) for file in files)
    settings = sorted(item for item in settings_of(selector).items() if item[0] != "name")
    return digest(type(selector).__qualname__, repr(settings), *file_hashes(selector), *code)


def correction_digest(fitted: FittedCorrection | None) -> str:
    """Hash a correction. A store's is named by its content, but a shipped one keeps its name if refitted."""
    if fitted is None:
        return ""
    return digest(
        fitted.name, *(path.read_bytes() for path in SHIPPED_FOLDER.glob(correction_file_name(fitted.name)))
    )


class Journal:
    """An append-only file of trials' rows by key, with full prefill's log-probabilities beside it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "trials.jsonl"
        self._rows: dict[str, Row] = {}
        with suppress(FileNotFoundError):
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, LookupError, TypeError):  # A line cut short is run again.
                    entry = json.loads(line)
                    self._rows[entry["key"]] = entry["row"]

    def get(self, key: str) -> Row | None:
        return self._rows.get(key)

    def put(self, key: str, row: Row) -> None:
        self._rows[key] = row
        with self._path.open("a") as file:  # The newline comes first, to close a line that was cut short.
            file.write("\n" + json.dumps({"key": key, "row": row}))

    def reference(self, key: str) -> Tensor | None:
        """Full prefill's log-probabilities along the gold answer."""
        try:
            return safetensors.torch.load((self._folder / f"{key}.safetensors").read_bytes())["logprobs"]
        except (FileNotFoundError, SafetensorError):
            return None

    def put_reference(self, key: str, logprobs: Tensor) -> None:
        (self._folder / f"{key}.safetensors").write_bytes(safetensors.torch.save({"logprobs": logprobs}))


@contextmanager
def open_journal(out: Path) -> Iterator[Journal]:
    """Open the journal in `out`, and lock it against other runs."""
    folder = out / "journal"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Journal(folder)
    except BlockingIOError:
        raise RequestError(
            f"Another run is writing to {out}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise RequestError(
            f"Cannot write {error.filename or out}: {error.strerror}. Choose a writable folder with room."
        ) from error
