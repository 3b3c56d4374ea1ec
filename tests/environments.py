"""Environments that have only some of this one's packages, as links."""

import sysconfig
import venv
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement


def bare_environment(folder, names, absent=()):
    """Make one with these packages and all that they require, but none that is `absent`. Gives its site."""
    venv.create(folder, symlinks=True)
    site, seen = Path(sysconfig.get_path("purelib", vars={"base": folder})), set()

    def link(name, extras):
        if name in absent:  # Even if a later release of a named package asks for it.
            return
        try:
            package = distribution(name)
        except PackageNotFoundError:  # Then the bare one must do without it too.
            return
        if (key := (package.name, frozenset(extras))) in seen:
            return
        seen.add(key)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        for needed in map(Requirement, package.requires or ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                link(needed.name, needed.extras)

    for name in names:
        link(name, ())
    return site
