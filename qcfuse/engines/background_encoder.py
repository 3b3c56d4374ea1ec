"""Encoding cache misses in the background: at once if they are likely to be reused, and else when idle."""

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

_MAX_CHUNKS = 4096
_POLL_S = 0.05
_IDLE_AFTER_S = 0.25
"""The engine counts as idle once it has had no request for this long."""
_MAX_TRACKED_PASSAGES = 1 << 14
_MAX_SIGHTINGS = 16
"""Passages that were seen more often than this are counted together."""
_HALF_LIFE_TOKENS = 10**6
_BREAK_EVEN_USES = 2
"""The later uses that repay an encoding. One does not, since each use still probes and recomputes."""
_PRIOR_TOKENS = 256
"""The estimate includes one imaginary passage that was never reused, so that one real one sets no rule."""


class ReuseEstimator:
    """Estimates how often a passage must be seen before encoding it is likely to pay off. Thread-safe.

    A passage seen n times is expected to recur as often as earlier ones did after their nth sighting. It is
    sighted when it is learned, and whenever it stands in a prompt beyond the cached prefix.
    """

    def __init__(self) -> None:
        self._sightings: LRUCache[Hashable, int] = LRUCache(_MAX_TRACKED_PASSAGES)
        self._tokens = np.zeros(_MAX_SIGHTINGS + 1)
        """The tokens of all first sightings, of all second ones, and so on, with exponential decay."""
        self.min_sightings = _MAX_SIGHTINGS
        """A passage with at least this many sightings is expected to repay its encoding."""
        self._lock = threading.Lock()

    def see(self, tokens: Mapping[Hashable, int]) -> None:
        """Record one sighting of each passage. `tokens` says how many of its tokens were seen."""
        with self._lock:
            self._tokens *= 0.5 ** (sum(tokens.values()) / _HALF_LIFE_TOKENS)
            for name, count in tokens.items():
                self._sightings[name] = (earlier := self._sightings.get(name, 0)) + 1
                self._tokens[min(earlier, _MAX_SIGHTINGS)] += count
            later = self._tokens.sum() - self._tokens.cumsum()
            paying = np.flatnonzero(later[:-1] > _BREAK_EVEN_USES * (self._tokens[:-1] + _PRIOR_TOKENS))
            self.min_sightings = int(paying[0]) + 1 if len(paying) else _MAX_SIGHTINGS

    def sightings(self, name: Hashable) -> int:
        with self._lock:
            return self._sightings.get(name, 0)


def passage_key(chunk: Chunk, encode_params: EncodeParams) -> tuple[str, str]:
    """A passage's key in `ReuseEstimator`, which must hold none of its text."""
    return chunk.passage_id, encode_params.namespace


def count_sightings(
    chunks: Sequence[Chunk], encode_params: EncodeParams, spans: Sequence[Span]
) -> dict[Hashable, int]:
    """Count each passage's tokens in `spans`, or else in the newly learned `chunks`, for `ReuseEstimator`.

    Less than a block is ignored: it may only be what the prefix cache left over at a block's edge.
    """
    tokens = Counter[Hashable]()
    for span in spans or [Span(chunk, 0, 0, len(chunk.tokens)) for chunk in chunks]:
        tokens[passage_key(span.chunk, encode_params)] += span.length
    return {name: count for name, count in tokens.items() if count >= BLOCK_TOKENS}


class BackgroundEncoder:
    """A bounded queue of chunks, encoded one at a time so that a new request waits for one at most."""

    def __init__(
        self, encode: Callable[[Sequence[Chunk], EncodeParams], object], busy: Callable[[], bool]
    ) -> None:
        self._encode, self._busy, self._reuse = encode, busy, ReuseEstimator()
        self._waiting: dict[tuple[Chunk, EncodeParams], int] = {}
        """The queue, with each chunk's number of sightings when it was last added."""
        self._lock, self._encoding = threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, chunks: Sequence[Chunk], encode_params: EncodeParams, spans: Sequence[Span] = ()) -> None:
        """Queue `chunks`, which are the misses among a request's `spans` or else have just been learned.

        A full queue drops its oldest chunk, which is queued again at its next miss.
        """
        self._reuse.see(count_sightings(chunks, encode_params, spans))
        with self._lock:
            self._waiting |= {
                (c, encode_params): self._reuse.sightings(passage_key(c, encode_params)) for c in chunks
            }
            for item in list(islice(self._waiting, max(0, len(self._waiting) - _MAX_CHUNKS))):
                del self._waiting[item]
            if self._waiting and self._thread is None:
                self._thread = threading.Thread(target=self._work, name="qcfuse-encoder", daemon=True)
                self._thread.start()

    def cancel(self, passage_ids: Iterable[str]) -> None:
        """Take these passages out of the queue, and wait for any encoding that is in progress."""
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
            if (item := self._next(is_idle=monotonic() - last_busy >= _IDLE_AFTER_S)) is None:
                self._closed.wait(_POLL_S)
                continue
            # A short-lived thread is used, since its OpenMP team slows all other CPU work while it lives.
            job = threading.Thread(target=self._encode_one, args=item, name="qcfuse-encode", daemon=False)
            job.start()
            job.join()

    def _next(self, *, is_idle: bool) -> tuple[Chunk, EncodeParams] | None:
        """The most often seen chunk, if the engine is idle or that chunk is worth encoding at once."""
        with self._lock:
            item, seen = max(self._waiting.items(), key=itemgetter(1), default=(None, 0))
        return item if is_idle or seen >= self._reuse.min_sightings else None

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
