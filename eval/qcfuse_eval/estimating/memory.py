"""A store's index of passages and its forgetting, in memory alone and on the log's clock."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from qcfuse.store.folder import StoreFolder
from qcfuse.store.forgetting import ForgetKV, Forgetter
from qcfuse.store.passages.index import PassageIndex
from qcfuse.store.passages.rows import ALIKE, Rows

T = TypeVar("T")

_HEAD_BYTES = 16
"""Of a key. A scan names at least so many of them, or none."""


def _is_scanned(table: str, key: bytes) -> bool:
    """Such a row has no value, and is looked for by the start of its key."""
    return table in ("marks", "owners") or key.startswith(ALIKE)


class _Tables:
    """As much of a `Transaction` as the index uses. Its numbers only grow, so rows stay in order."""

    def __init__(self) -> None:
        self._values: dict[str, dict[bytes, bytes]] = defaultdict(dict)
        self._keys: dict[str, dict[bytes, list[bytes]]] = {"marks": {}, "owners": {}, "counters": {}}

    def get(self, table: str, key: bytes) -> bytes | None:
        return self._values[table].get(key)

    def put(self, table: str, key: bytes, value: bytes) -> None:
        if _is_scanned(table, key):
            self._keys[table].setdefault(key[:_HEAD_BYTES], []).append(key)
        else:
            self._values[table][key] = value

    def delete(self, table: str, key: bytes) -> None:
        self._values[table].pop(key, None)
        if _is_scanned(table, key) and (own := self._keys[table].get(head := key[:_HEAD_BYTES])):
            own.remove(key)
            if not own:
                del self._keys[table][head]

    def scan(self, table: str, prefix: bytes = b"") -> Iterator[tuple[bytes, bytes]]:
        if not _is_scanned(table, prefix):
            return iter(self._values[table].items())
        return (
            (key, b"") for key in self._keys[table].get(prefix[:_HEAD_BYTES], ()) if key.startswith(prefix)
        )

    def first_keys(self, table: str, prefixes: Iterable[bytes], most: int) -> list[list[bytes]]:
        """Each prefix is a whole head."""
        return [keys[:most] for keys in map(self._keys[table].get, prefixes) if keys]


class _Index(PassageIndex):
    def __init__(self) -> None:
        super().__init__(Path())
        self._rows, self._lock = Rows(cast(Any, _Tables())), threading.Lock()

    def exists(self) -> bool:
        return True

    def _run(self, work: Callable[[Rows], T], **_: bool) -> T:
        with self._lock:
            return work(self._rows)


class Imagined(Forgetter):
    """It takes the folder's settings, and touches none of its files."""

    def __init__(self, folder: StoreFolder, forget_kv: ForgetKV) -> None:
        super().__init__(folder, forget_kv, _Index())
        self.time = 0.0

    def now(self) -> float:
        return self.time

    def _forget_files(self, owners: Collection[str]) -> int:
        return 0
