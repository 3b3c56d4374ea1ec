"""Keeps the bytes of shared KV in Mooncake, with only a ticket for each entry in Redis.

Mooncake can neither list its keys nor expire them. So each entry is encrypted with a secret that only its
ticket holds, and deleting the ticket, or letting it expire, leaves nothing that can be read.
"""

import logging
import re
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hashlib import sha256
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from qcfuse.cache.transfer import READER_THREADS
from qcfuse.errors import RequestError
from qcfuse.store.kv_files import SHARED
from qcfuse.store.shared.connection import PREFIX, Unavailable

log = logging.getLogger(__name__)
T = TypeVar("T")

_PIECE_BYTES, _BLOCK_BYTES = 4 << 20, 16
_READ_S, _WRITE_S, _PAUSE_S = 1.0, 10.0, 2.0
_NOT_FOUND = -704
_DEFAULTS = {
    "metadata_server": "P2PHANDSHAKE",
    "protocol": "tcp",
    "global_segment_size": "0",
    "local_buffer_size": str(1 << 30),
}


class Mooncake:
    """A thread-safe Mooncake client. The library has no short timeouts, so calls run in a thread pool."""

    def __init__(self, url: str) -> None:
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            raise RequestError(f"Mooncake needs the package mooncake-transfer-engine: {error}.") from error
        parts, host = urlsplit(url), {"local_hostname": socket.gethostname()}
        if not (master := re.fullmatch(r"\[?(.+?)]?:(\d{1,5})", parts.netloc)) or int(master[2]) >> 16:
            raise RequestError("Mooncake's URL must be like mooncake://HOST:PORT, with its master's address.")
        self._master = master[1], int(master[2])
        self._settings = _DEFAULTS | host | dict(parse_qsl(parts.query), master_server_addr=parts.netloc)
        self._threads = ThreadPoolExecutor(READER_THREADS[SHARED], "qcfuse-mooncake")
        self._per_thread = threading.local()
        self._new_client, self._paused_until = MooncakeDistributedStore, 0.0
        self._client = self._threads.submit(self._connect)

    def put(self, parts: Sequence[memoryview]) -> bytes:
        """Encrypt and store an entry, and return the secret that names and decrypts it."""
        cipher = _cipher(secret := secrets.token_bytes(32), 0)
        encrypted = [cipher.update(part) for part in parts]
        self._run(lambda client: _checked(client.put_parts(_key(secret), *encrypted)), _WRITE_S)
        return secret

    def size(self, secret: bytes) -> int:
        """The entry's size in bytes, or 0 if Mooncake has evicted it."""
        return max(0, self._run(lambda client: _checked(client.get_size(_key(secret)), _NOT_FOUND), _READ_S))

    def fetch(self, secret: bytes, start: int, end: int) -> bytes:
        def work(offset: int, size: int, client: Any) -> bytes:
            if not hasattr(self._per_thread, "buffer"):  # RDMA writes only to registered memory.
                buffer = np.empty(_PIECE_BYTES, np.uint8)
                _checked(client.register_buffer(buffer.ctypes.data, _PIECE_BYTES))
                self._per_thread.buffer = buffer
            address, key = self._per_thread.buffer.ctypes.data, _key(secret)
            (((count,),),) = client.get_into_ranges([address], [[key]], [[[0]]], [[[offset]]], [[[size]]])
            return _cipher(secret, offset).update(self._per_thread.buffer.data[: _checked(count)])

        pieces = (partial(work, at, min(_PIECE_BYTES, end - at)) for at in range(start, end, _PIECE_BYTES))
        return b"".join(self._run(piece, _READ_S) for piece in pieces)

    def _connect(self) -> Any:
        """Probe the master first: if it does not answer, `setup` blocks every thread for minutes."""
        with socket.create_connection(self._master, _READ_S) as trial:
            trial.shutdown(socket.SHUT_WR)
            trial.recv(1)
        _checked((client := self._new_client()).setup(self._settings))
        return client

    def _run(self, work: Callable[[Any], T], timeout_s: float) -> T:
        if monotonic() < self._paused_until:
            raise Unavailable("Mooncake is unavailable")
        if self._client.done() and self._client.exception():
            self._client = self._threads.submit(self._connect)
        try:
            running = self._threads.submit(work, self._client.result(timeout_s))
            try:
                return running.result(timeout_s)
            finally:
                running.cancel()
        except (OSError, RuntimeError) as error:
            self._paused_until, cause = monotonic() + _PAUSE_S, str(error) or "it does not answer"
            log.warning("No KV is shared for %g s, since Mooncake failed: %s.", _PAUSE_S, cause)
            raise Unavailable(f"Mooncake failed: {cause}") from error


def _key(secret: bytes) -> str:
    return f"{PREFIX}{sha256(secret).hexdigest()}"


def _cipher(secret: bytes, offset: int) -> Any:
    """A cipher that both encrypts and decrypts from `offset` on. The entry's checksums catch corruption."""
    block, within = divmod(offset, _BLOCK_BYTES)
    cipher = Cipher(algorithms.AES(secret), modes.CTR(block.to_bytes(_BLOCK_BYTES, "big"))).encryptor()
    cipher.update(bytes(within))
    return cipher


def _checked(code: int, allowed: int = 0) -> int:
    if code < 0 and code != allowed:
        raise OSError(f"its client gave the code {code}")
    return code
