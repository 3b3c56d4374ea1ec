"""The connection to the shared store, with a circuit breaker for a server that is down or slow."""

import logging
import threading
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic, sleep
from typing import Any, TypeVar

import redis
import xxhash
from redis.backoff import NoBackoff
from redis.retry import Retry

from qcfuse.errors import RequestError

log = logging.getLogger(__name__)
T = TypeVar("T")

PREFIX = "qcfuse:1:"
KV_PREFIX = f"{PREFIX}kv:"

_READ_S, _WRITE_S = 1.0, 10.0
_SLOW_S, _MAX_SLOW_CALLS = 0.1, 3
_RETRY_S = 0.5
_CHECKSUM_BYTES = 8


class Unavailable(OSError):
    """The shared store cannot serve this call. The cause has been logged already."""


def add_checksum(key: str, value: bytes) -> bytes:
    """Append a checksum, seeded with the key, to a value."""
    return value + xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(key.encode()))


def strip_checksum(key: str, saved: bytes | None) -> bytes | None:
    """Check and strip a value's checksum. Returns None if the value is absent or corrupt."""
    if saved is not None and add_checksum(key, value := saved[:-_CHECKSUM_BYTES]) == saved:
        return value
    if saved is not None:
        log.warning("%s is damaged in the shared store, and is passed over.", key)
    return None


def keys_with_prefix(client: Any, start: str) -> list[str]:
    """List the keys that begin with `start`, without that prefix."""
    return [key.decode(errors="replace")[len(start) :] for key in client.scan_iter(f"{start}*", 5000)]


def entries_of(client: Any, passage_ids: Collection[str]) -> list[str]:
    """List these passages' KV entries. It scans every key, since Redis might evict a list of them."""
    names = keys_with_prefix(client, KV_PREFIX) if passage_ids else []
    return [name for name in names if name.partition("-")[0] in passage_ids]


def split_url(url: str) -> tuple[str, str]:
    """Split a shared store's URL into that of Redis and that of Mooncake, which may be empty."""
    redis_url, separator, rest = url.partition(",mooncake://")
    return redis_url, separator[1:] + rest


def _client(url: str, timeout_s: float) -> Any:
    try:
        return redis.Redis.from_url(
            split_url(url)[0],
            socket_timeout=timeout_s,
            socket_connect_timeout=_READ_S,
            retry=Retry(NoBackoff(), 0),
        )
    except ValueError:  # Its message may quote the password.
        raise RequestError(
            "The shared store's URL must be like redis://HOST:PORT, rediss://HOST:PORT or unix:///PATH. "
            "Mooncake's goes after it, as in redis://HOST:PORT,mooncake://HOST:PORT."
        ) from None


class Connection:
    """A thread-safe Redis client. After a failure it refuses calls until a background ping is fast."""

    def __init__(self, url: str) -> None:
        self._reader, self._writer = _client(url, _READ_S), _client(url, _WRITE_S)
        self._lock, self._is_up, self._slow_calls = threading.Lock(), True, 0

    def run(self, work: Callable[[Any], T], *, long_timeout: bool = False) -> T:
        """Call `work` with a client, or raise `Unavailable`. A `long_timeout` write gets a longer timeout."""
        if not self._is_up:
            raise Unavailable("the shared store is unavailable")
        try:
            return work(self._writer if long_timeout else self._reader)
        except (redis.RedisError, OSError, ValueError) as error:  # The last is for a garbled reply.
            self.mark_down(error)
            raise Unavailable(f"the shared store failed: {error}") from error

    def ask(self, work: Callable[[Any], T]) -> T:
        """Run a short call that a request waits for. Too many slow ones in a row trip the breaker."""
        started, result = monotonic(), self.run(work)
        self._slow_calls = self._slow_calls + 1 if monotonic() - started > _SLOW_S else 0
        if self._slow_calls >= _MAX_SLOW_CALLS:
            self.mark_down(f"it takes over {1000 * _SLOW_S:.0f} ms to answer")
        return result

    def mark_down(self, cause: object) -> None:
        with self._lock:
            was_up, self._is_up = self._is_up, False
        if was_up:
            log.warning("Nothing is shared, removals included, until the shared store is well: %s", cause)
            arguments = weakref.WeakMethod(self._is_back), _RETRY_S
            threading.Thread(
                target=repeat_until_done, args=arguments, name="qcfuse-shared", daemon=True
            ).start()

    def _is_back(self) -> bool:
        with suppress(redis.RedisError, OSError, ValueError):
            self._reader.ping()  # It may have to connect first.
            started, _ = monotonic(), self._reader.ping()
            if monotonic() - started < _SLOW_S:
                log.warning("The shared store answers again.")
                self._slow_calls, self._is_up = 0, True
                return True
        return False


def repeat_until_done(method: Callable[[], Callable[[], bool] | None], pause_s: float) -> None:
    """Call a weakly held method now and then, until it returns true or its object has gone."""
    while True:
        sleep(pause_s)
        if (bound := method()) is None or bound():
            return
        del bound
