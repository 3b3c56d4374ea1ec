"""Which missed passages are worth encoding."""

import threading
from collections.abc import Hashable

from cachetools import FIFOCache

_REMEMBERED = 300
"""On RAGPulse, remembering more misses only encodes more."""


class Admission:
    """On a full disk, most passages would be evicted before their next use. Safe to share between threads."""

    def __init__(self) -> None:
        self._missed: FIFOCache[Hashable, bool] = FIFOCache(_REMEMBERED)
        self._lock = threading.Lock()

    def admits(self, name: Hashable, *, fits: bool) -> bool:
        """One that `fits` without evicting another, or else one that was missed a short while ago too."""
        with self._lock:
            if not (admitted := self._missed.pop(name, False) or fits):
                self._missed[name] = True
            return admitted
