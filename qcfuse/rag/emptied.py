"""Refusing to take an empty folder, such as a share that is not mounted, for the end of its documents."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from qcfuse.errors import DocumentError


def _by_folder(paths: Iterable[Path]) -> Counter[Path]:
    return Counter(folder for path in paths for folder in path.parents)


def refuse_emptied(
    roots: Sequence[Path], files: Sequence[Path], indexed: Sequence[Path], gone: Sequence[Path]
) -> None:
    """`files` are under `roots` now. `gone` are those of the `indexed` ones that are not."""
    new_names = {path.name for path in set(files).difference(indexed)}
    present, kept = _by_folder(files), _by_folder(set(indexed).difference(gone))
    lost = _by_folder(path for path in gone if path.name not in new_names)  # The others have moved.
    for folder, count in sorted(lost.items()):
        is_root = folder in roots
        # A subfolder that has gone altogether, or has lost its only file, was surely tidied.
        if not is_root and (
            count == 1 or not os.path.lexists(folder) or set(roots).isdisjoint(folder.parents)
        ):
            continue
        if present[folder] * (5 if kept[folder] else 2) <= count:
            raise DocumentError(
                f"{folder} is empty or nearly so, and {count:,} of its indexed documents are missing. "
                "Nothing was changed. If it is a share, mount it. To remove its documents on purpose, run "
                f"`qcfuse store remove {shlex.quote(str(folder))}` with the same --store and --tenant "
                "(in Python, `remove`)."
            )
