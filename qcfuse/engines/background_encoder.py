"""Encoding missed chunks later: any while the engine is idle, and at once those that will repay it."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import islice
from operator import itemgetter
from time import monotonic

import numpy as np
from cachetools import LRUCache

from qcfuse.prompt.tokens import Chunk, Span
from qcfuse.request import EncodeParams
from qcfuse.utils.hashing import BLOCK_TOKENS

log = logging.getLogger(__name__)


# How often passages come again, and so whether encoding one will save more than it costs.

_REMEMBERED = 1 << 14
_MAX_SIGHTINGS = 16
"""Passages that have come more often than this are not told apart."""
_HALF_LIFE_TOKENS = 10**6
_BREAK_EVEN = 2
"""Later uses. One saves less than encoding costs, since a part is recomputed and the question is probed."""
_PRIOR_TOKENS = 256
"""It reckons with one more passage that never came again, so that a single one sets no rule."""


class ReuseEstimator:
    """It expects of a passage what those did that had come as often. Safe to share between threads.

    A sighting is a passage's being learned, or its standing in a prompt beyond the cached prefix.
    """

    def __init__(self) -> None:
        self._sightings: LRUCache[Hashable, int] = LRUCache(_REMEMBERED)
        self._tokens = np.zeros(_MAX_SIGHTINGS + 1)
        """Of first sightings, of second ones, and so on. Older ones count for less."""
        self.paying_from = _MAX_SIGHTINGS
        """A passage with so many sightings is expected to repay its encoding."""
        self._lock = threading.Lock()

    def see(self, tokens: Mapping[Hashable, int]) -> None:
        """Note a sighting of each of these passages, with so many of its tokens."""
        with self._lock:
            self._tokens *= 0.5 ** (sum(tokens.values()) / _HALF_LIFE_TOKENS)
            for name, count in tokens.items():
                self._sightings[name] = (earlier := self._sightings.get(name, 0)) + 1
                self._tokens[min(earlier, _MAX_SIGHTINGS)] += count
            later = self._tokens.sum() - self._tokens.cumsum()
            paying = np.flatnonzero(later[:-1] > _BREAK_EVEN * (self._tokens[:-1] + _PRIOR_TOKENS))
            self.paying_from = int(paying[0]) + 1 if len(paying) else _MAX_SIGHTINGS

    def sightings(self, name: Hashable) -> int:
        with self._lock:
            return self._sightings.get(name, 0)


# Encoding missed chunks later: any while the engine is idle, and at once those that will repay it.


_MAX_CHUNKS = 4096
_POLL_S = 0.05
_QUIET_S = 0.25
"""The engine counts as idle once it has had no request for this long."""


def name_of(chunk: Chunk, encode_params: EncodeParams) -> tuple[str, str]:
    """For `ReuseEstimator`, which is to hold none of the text."""
    return chunk.passage_id, encode_params.namespace


def sightings(
    chunks: Sequence[Chunk], encode_params: EncodeParams, spans: Sequence[Span]
) -> dict[Hashable, int]:
    """For `ReuseEstimator`: the spans of a prompt beyond its cached prefix, or else chunks that were just learned.

    The prefix cache ends at a block's edge, and the scrap of a passage that it may leave is no new use.
    """
    tokens = Counter[Hashable]()
    for span in spans or [Span(chunk, 0, 0, len(chunk.tokens)) for chunk in chunks]:
        tokens[name_of(span.chunk, encode_params)] += span.length
    return {name: count for name, count in tokens.items() if count >= BLOCK_TOKENS}


class BackgroundEncoder:
    """A bounded queue, worked one chunk at a time so that a new request waits for one at most."""

    def __init__(
        self, encode: Callable[[Sequence[Chunk], EncodeParams], object], busy: Callable[[], bool]
    ) -> None:
        self._encode, self._busy, self._demand = encode, busy, ReuseEstimator()
        self._waiting: dict[tuple[Chunk, EncodeParams], int] = {}
        """Each with its sightings when it was last queued."""
        self._lock, self._encoding = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, chunks: Sequence[Chunk], encode_params: EncodeParams, spans: Sequence[Span] = ()) -> None:
        """Queue `chunks`, which are the misses among a request's `spans` or else have just been learned.

        A full queue drops its oldest, which comes back if it is missed again.
        """
        self._demand.see(sightings(chunks, encode_params, spans))
        with self._lock:
            self._waiting |= {
                (own, encode_params): self._demand.sightings(name_of(own, encode_params)) for own in chunks
            }
            for item in list(islice(self._waiting, max(0, len(self._waiting) - _MAX_CHUNKS))):
                del self._waiting[item]
            if self._waiting and self._thread is None:
                self._thread = threading.Thread(target=self._work, name="qcfuse-backlog", daemon=True)
                self._thread.start()

    def cancel(self, passage_ids: Iterable[str]) -> None:
        """Once this returns, none of these passages is queued or being encoded."""
        gone = set(passage_ids)
        with self._encoding, self._lock:
            self._waiting = {item: n for item, n in self._waiting.items() if item[0].passage_id not in gone}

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

    def _next(self, *, is_idle: bool) -> tuple[Chunk, EncodeParams] | None:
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

    def _encode_one(self, chunk: Chunk, encode_params: EncodeParams) -> None:
        with self._encoding:
            with self._lock:
                if (chunk, encode_params) not in self._waiting or self._closed.is_set():
                    return
                del self._waiting[chunk, encode_params]
            try:
                self._encode([chunk], encode_params)
            except Exception as error:  # Nobody waits for this, and the passage merely stays a miss.
                log.warning("A missed passage could not be encoded: %s", error)
