"""Running a model for a measurement."""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

from qcfuse.runtime import Runtime
from qcfuse.store.folder import StoreFolder
from qcfuse_eval.bench import scratch_folder

T = TypeVar("T")


@contextmanager
def open_runtime(
    store: Path | None, device: str, engine: str = "transformers", embedder: str | None = None, **given: Any
) -> Iterator[Runtime]:
    """With the `given` settings, on `store` or else on a scratch folder."""
    with nullcontext(str(store)) if store else scratch_folder() as path:
        folder = StoreFolder(path)
        runtime = Runtime(folder, folder.settings.overridden(**given), engine, device, embedder)
        with closing(runtime):
            yield runtime


def in_own_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
