"""Tables for the terminal."""

from collections.abc import Iterable, Mapping

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def table(columns: Mapping[str, str], rows: Iterable[Iterable[object]]) -> str:
    """Render a table. `columns` maps headings to formats. A plain "{}" aligns left, and None is blank."""
    headings = (Column(Text(name), justify="left" if f == "{}" else "right") for name, f in columns.items())
    grid = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        cells = zip(columns.values(), row, strict=True)
        grid.add_row(*(Text("" if value is None else style.format(value)) for style, value in cells))
    console = Console(width=10**9, height=1)  # Whatever the terminal is, no cell is wrapped or cut short.
    text = "".join(segment.text for segment in console.render(grid))
    return "\n".join(line.rstrip() for line in text.splitlines())
