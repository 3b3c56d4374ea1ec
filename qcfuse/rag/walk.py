"""Finding the files under the paths that a user names."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from qcfuse.errors import DocumentError
from qcfuse.store.folder import MANIFEST

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_HIDDEN = (".", "~$")  # The second is Word's lock on an open document.
_INSTALLED = {"node_modules", "site-packages", "__pycache__"}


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
    # For removal: a walk records what it reaches through a link under the link's own name.
    named = [Path(os.path.abspath(path)) for path in expanded]  # noqa: PTH100 (keeps links)
    return list(dict.fromkeys(resolved + named))


def walk(root: Path, skipped: dict[str, str]) -> Iterator[Path]:
    """The files under `root` in a fixed order, less hidden ones and stores. Links are followed, once."""
    if not root.is_dir():
        yield root
        return

    def note(error: OSError) -> None:
        skipped[error.filename] = f"the folder cannot be listed ({error.strerror})"

    seen = set(map(str, root.parents))  # A link to a folder above would bring in all that is beside it.
    for folder, subfolders, names in os.walk(root, onerror=note, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        if MANIFEST in names:
            names.remove(MANIFEST)
            subfolders[:] = set(subfolders) - {"catalogue", "kv", "passages", "calibration"}
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in _INSTALLED.intersection(subfolders):
            subfolders.remove(name)
            skipped[str(Path(folder, name))] = "it holds installed or compiled code; name it to index it"
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith(_HIDDEN))
