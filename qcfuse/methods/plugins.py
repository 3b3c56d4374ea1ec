"""Loading the user's own selectors, from installed packages and from files."""

import inspect
import os
import sys
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.fusion.selector import Selector
from qcfuse.hashing import digest
from qcfuse.methods.built_in import BUILT_IN

GROUP = "qcfuse.methods"


def _instance(offered: Any) -> Selector:
    selector = offered() if inspect.isclass(offered) else offered
    if not isinstance(selector, Selector):
        raise TypeError(f"{offered!r} is not a Selector")
    return selector


@cache
def from_packages() -> dict[str, Selector | RequestError]:
    """By entry point. A broken package spoils only its own methods."""
    found: dict[str, Selector | RequestError] = {}
    for point in entry_points(group=GROUP):
        try:
            found[point.name] = _instance(point.load())
        except Exception as error:  # Someone else's code may raise anything.
            found[point.name] = RequestError(
                f"Cannot load method {point.name!r} from {point.value}: {error!r}. Mend or uninstall it."
            )
    return found


@cache
def from_file(path: Path) -> list[Selector]:
    """The selector objects in a file. A selector class that has no object there gets one, with defaults."""
    name = f"qcfuse_plugin_{digest(os.fspath(path))}"
    loader = SourceFileLoader(name, os.fspath(path))
    # It may import its neighbours as `other`, `folder.other` or `.other`.
    spec = spec_from_file_location(name, path, loader=loader, submodule_search_locations=[str(path.parent)])
    assert spec is not None
    sys.path += [str(folder) for folder in path.parents[:2] if str(folder) not in sys.path]
    module = sys.modules[name] = module_from_spec(spec)
    try:
        loader.exec_module(module)
        public = [value for key, value in vars(module).items() if not key.startswith("_")]
        made = [v for v in public if isinstance(v, Selector) and not any(v is own for own in BUILT_IN)]
        made += [
            kind()
            for kind in public
            if inspect.isclass(kind) and issubclass(kind, Selector) and kind.__module__ == name
            if not inspect.isabstract(kind) and kind not in map(type, made)
        ]
    except Exception as error:
        raise RequestError(f"Cannot load plugin {path}: {error!r}. Mend it, or leave it out.") from error
    if not made:
        raise RequestError(f"Plugin {path} defines no subclass of qcfuse.Selector with a `score` method.")
    return made
