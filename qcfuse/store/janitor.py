"""What a process that has a store open does to it by itself."""

import logging
import threading
import time
from collections.abc import Callable
from weakref import WeakMethod

from qcfuse.store.folder import StoreFolder
from qcfuse.store.upkeep import scrub

log = logging.getLogger(__name__)

ROUND_S = 60.0
_SHORTEST_ROUND_S = 1.0
_SCRUBBING_SHARE = 0.05
"""Of the time. A large store is therefore scrubbed less often than once a round."""


class Janitor:
    """Calls `sweep` once a round, and then scrubs the files. It does not keep the owner of `sweep` alive."""

    def __init__(self, folder: StoreFolder, sweep: Callable[[], object]) -> None:
        self._folder, self._sweep, self._closed = folder, WeakMethod(sweep), threading.Event()
        self._thread = threading.Thread(target=self._work, name="qcfuse-janitor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def _work(self) -> None:
        ttl, scrub_at = self._folder.settings.learned_ttl or ROUND_S, 0.0
        while not self._closed.wait(min(ROUND_S, max(ttl / 2, _SHORTEST_ROUND_S))):
            if (sweep := self._sweep()) is None:
                return
            self.attempt(sweep)
            del sweep
            if (started := time.monotonic()) >= scrub_at:
                self.attempt(lambda: scrub(self._folder))
                scrub_at = started + (time.monotonic() - started) / _SCRUBBING_SHARE

    @staticmethod
    def attempt(work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # Nobody waits for this, and the next round may work.
            log.warning("Removed or expired text may still be in the store: %s", error)
