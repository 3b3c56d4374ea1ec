"""The background thread that expires and scrubs removed text while a process has a store open."""

import logging
import threading
import time
from collections.abc import Callable
from weakref import WeakMethod

log = logging.getLogger(__name__)

ROUND_S = 60.0
_SHORTEST_ROUND_S = 1.0
_SCRUBBING_SHARE = 0.05
"""The largest share of the time that scrubbing may take, so a large store is not scrubbed every round."""


class Janitor:
    """Calls `sweep` and then `scrub` periodically. It holds the method `sweep` by a weak reference."""

    def __init__(self, learned_ttl: int, sweep: Callable[[], object], scrub: Callable[[], object]) -> None:
        self._ttl, self._sweep, self._scrub = learned_ttl or ROUND_S, WeakMethod(sweep), scrub
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, name="qcfuse-janitor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
            self.attempt(self._scrub)

    def _work(self) -> None:
        scrub_at = 0.0
        while not self._closed.wait(min(ROUND_S, max(self._ttl / 2, _SHORTEST_ROUND_S))):
            if (sweep := self._sweep()) is None:
                return
            self.attempt(sweep)
            del sweep
            if (started := time.monotonic()) >= scrub_at:
                self.attempt(self._scrub)
                scrub_at = started + (time.monotonic() - started) / _SCRUBBING_SHARE

    @staticmethod
    def attempt(work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # Nobody waits for this, and the next round may work.
            log.warning("Removed or expired text may still be in the store: %s", error)
