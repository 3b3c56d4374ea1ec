"""Encoding missed chunks later: any while the engine is idle, and at once those that will repay it."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from operator import itemgetter
from time import monotonic

from qcfuse.kv.demand import Demand
from qcfuse.kv.eviction.blocks import BLOCK_TOKENS
from qcfuse.prompt.tokens import Chunk, Span
from qcfuse.request import Recipe

log = logging.getLogger(__name__)

_MOST_CHUNKS = 4096
_POLL_S = 0.05
_QUIET_S = 0.25
"""The engine counts as idle once it has had no request for this long."""


def name_of(chunk: Chunk, recipe: Recipe) -> tuple[str, str]:
    """For `Demand`, which is to hold none of the text."""
    return chunk.owner, recipe.namespace


def sightings(chunks: Sequence[Chunk], recipe: Recipe, spans: Sequence[Span]) -> dict[Hashable, int]:
    """For `Demand`: the spans of a prompt beyond its cached prefix, or else chunks that were just learned.

    The prefix cache ends at a block's edge, and the scrap of a passage that it may leave is no new use.
    """
    tokens = Counter[Hashable]()
    for span in spans or [Span(chunk, 0, 0, len(chunk.tokens)) for chunk in chunks]:
        tokens[name_of(span.chunk, recipe)] += span.length
    return {name: count for name, count in tokens.items() if count >= BLOCK_TOKENS}


class Backlog:
    """A bounded queue, worked one chunk at a time so that a new request waits for one at most."""

    def __init__(self, encode: Callable[[Sequence[Chunk], Recipe], object], busy: Callable[[], bool]) -> None:
        self._encode, self._busy, self._demand = encode, busy, Demand()
        self._waiting: dict[tuple[Chunk, Recipe], int] = {}
        """Each with its sightings when it was last queued."""
        self._lock, self._encoding = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, chunks: Sequence[Chunk], recipe: Recipe, spans: Sequence[Span] = ()) -> None:
        """Queue `chunks`, which are the misses among a request's `spans` or else have just been learned.

        A full queue drops its oldest, which comes back if it is missed again.
        """
        self._demand.see(sightings(chunks, recipe, spans))
        with self._lock:
            self._waiting |= {(own, recipe): self._demand.sightings(name_of(own, recipe)) for own in chunks}
            for item in list(islice(self._waiting, max(0, len(self._waiting) - _MOST_CHUNKS))):
                del self._waiting[item]
            if self._waiting and self._thread is None:
                self._thread = threading.Thread(target=self._work, name="qcfuse-backlog", daemon=True)
                self._thread.start()

    def cancel(self, owners: Iterable[str]) -> None:
        """Once this returns, none of these passages is queued or being encoded."""
        gone = set(owners)
        with self._encoding, self._lock:
            self._waiting = {item: n for item, n in self._waiting.items() if item[0].owner not in gone}

    def close(self) -> None:
        self._closed.set()
        with self._encoding:
            pass

    def _work(self) -> None:
        last_busy = monotonic()
        while self._has_work():
            if self._busy():
                last_busy = monotonic()
            if (item := self._next(is_idle=monotonic() - last_busy >= _QUIET_S)) is None:
                self._closed.wait(_POLL_S)
                continue
            # In a thread that then ends: while its OpenMP team lives, all CPU work in the process is slower.
            turn = threading.Thread(target=self._encode_one, args=item, name="qcfuse-encode", daemon=False)
            turn.start()
            turn.join()

    def _next(self, *, is_idle: bool) -> tuple[Chunk, Recipe] | None:
        """The chunk that has come most often, if it is due."""
        with self._lock:
            item, seen = max(self._waiting.items(), key=itemgetter(1), default=(None, 0))
        return item if is_idle or seen >= self._demand.paying_from else None

    def _has_work(self) -> bool:
        with self._lock:
            if self._waiting and not self._closed.is_set() and threading.main_thread().is_alive():
                return True
            self._thread = None
            return False

    def _encode_one(self, chunk: Chunk, recipe: Recipe) -> None:
        with self._encoding:
            with self._lock:
                if (chunk, recipe) not in self._waiting or self._closed.is_set():
                    return
                del self._waiting[chunk, recipe]
            try:
                self._encode([chunk], recipe)
            except Exception as error:  # Nobody waits for this, and the passage merely stays a miss.
                log.warning("A missed passage could not be encoded: %s", error)
