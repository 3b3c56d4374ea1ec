"""In SGLang's HTTP server: how far this worker has followed each caller's log of removals."""

from contextlib import suppress

from qcfuse.engines.sglang.store import open_store
from qcfuse.engines.sglang.wire import Mark
from qcfuse.errors import StoreError


class Following:
    """The positions are kept in the worker's store. One that is lost only makes it follow the log again."""

    def __init__(self) -> None:
        self._positions: dict[str, int] = {}

    def position(self, mark: Mark) -> int:
        if mark.log not in self._positions:
            self._positions[mark.log] = 0
            with suppress(OSError, ValueError, StoreError):
                self._positions[mark.log] = int((open_store().path / f"followed-{mark.log}").read_text())
        return self._positions[mark.log]

    def reach(self, mark: Mark) -> None:
        self._positions[mark.log] = end = max(mark.end, self.position(mark))
        with suppress(StoreError):
            (folder := open_store()).write(folder.path / f"followed-{mark.log}", str(end))
