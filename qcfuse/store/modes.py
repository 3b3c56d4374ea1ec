"""Who may read a store. A new one is its owner's alone, and all that is added to one is like the rest."""

import os
from pathlib import Path
from typing import BinaryIO

CATALOGUE = "catalogue"
PRIVATE = 0o700


def _mode_within(folder: Path) -> int:
    """The top folder may hold other things and be open to all, so there the catalogue sets the example."""
    return (folder / CATALOGUE if (folder / CATALOGUE).exists() else folder).stat().st_mode & 0o777


def file_mode(folder: Path) -> int:
    return _mode_within(folder) & 0o666


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(_mode_within(path.parent), exist_ok=True)


def create(path: Path) -> BinaryIO:
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, file_mode(path.parent)))
