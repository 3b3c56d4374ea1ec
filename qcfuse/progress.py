"""Progress and notices, on standard error. Rich is imported late, so that `--help` does not wait for it."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def track(items: Sequence[T], label: str, *, enabled: bool) -> Iterable[T]:
    if not enabled or not items:
        return items
    import rich.progress
    from rich.console import Console

    # Redrawn between items, not by a thread that would compete with the model.
    return rich.progress.track(items, label, console=Console(stderr=True), auto_refresh=False)


def notice(text: str) -> None:
    from rich.console import Console

    Console(stderr=True).print(text, markup=False, highlight=False, soft_wrap=True)
