"""Encoding missed chunks later, when it costs no request its time."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from time import monotonic

from qcfuse.prompt.tokens import Chunk
from qcfuse.request import Recipe

log = logging.getLogger(__name__)

_MOST_CHUNKS = 4096
_POLL_S = 0.05
_QUIET_S = 0.25
"""The engine counts as idle once it has had no request for this long."""
_BUSY_SHARE = 0.05
"""An engine that is never idle gives this share of its time, so that its cache still fills."""
_PATIENCE_S = 5.0


class Backlog:
    """A bounded queue, worked one chunk at a time so that a new request waits for one at most."""

    def __init__(self, encode: Callable[[Sequence[Chunk], Recipe], object], busy: Callable[[], bool]) -> None:
        self._encode, self._busy = encode, busy
        self._waiting: dict[tuple[Chunk, Recipe], None] = {}
        self._lock, self._encoding = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, chunks: Sequence[Chunk], recipe: Recipe) -> None:
        with self._lock:
            room = _MOST_CHUNKS - len(self._waiting)
            self._waiting.update(dict.fromkeys((chunk, recipe) for chunk in chunks[:room]))
            if self._waiting and self._thread is None:
                self._thread = threading.Thread(target=self._work, name="qcfuse-backlog", daemon=True)
                self._thread.start()
        if len(chunks) > room:
            log.warning("The queue of missed passages is full; %d were left out.", len(chunks) - room)

    def cancel(self, owners: Iterable[str]) -> None:
        """Once this returns, none of these passages is queued or being encoded."""
        gone = set(owners)
        with self._encoding, self._lock:
            self._waiting = dict.fromkeys(item for item in self._waiting if item[0].owner not in gone)

    def close(self) -> None:
        self._closed.set()
        with self._encoding:
            pass

    def _work(self) -> None:
        last_busy, due = monotonic(), monotonic() + _PATIENCE_S
        while self._has_work():
            now = monotonic()
            if self._busy():
                last_busy = now
            if now - last_busy < _QUIET_S and now < due:
                self._closed.wait(_POLL_S)
                continue
            # In a thread that then ends: while its OpenMP team lives, all CPU work in the process is slower.
            turn = threading.Thread(target=self._encode_next, name="qcfuse-encode", daemon=False)
            turn.start()
            turn.join()
            due = now + (monotonic() - now) / _BUSY_SHARE

    def _has_work(self) -> bool:
        with self._lock:
            if self._waiting and not self._closed.is_set() and threading.main_thread().is_alive():
                return True
            self._thread = None
            return False

    def _encode_next(self) -> None:
        with self._encoding:
            with self._lock:
                if not self._waiting or self._closed.is_set():
                    return
                chunk, recipe = item = next(iter(self._waiting))
                del self._waiting[item]
            try:
                self._encode([chunk], recipe)
            except Exception as error:  # Nobody waits for this, and the passage merely stays a miss.
                log.warning("A missed passage could not be encoded: %s", error)
