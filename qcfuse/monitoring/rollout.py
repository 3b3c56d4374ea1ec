"""Deciding which conversations are fused, while a team rolls fusion out or back. Imports no torch."""

import logging
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Literal

from qcfuse.config import check_number
from qcfuse.errors import RequestError
from qcfuse.store.folder import StoreFolder

log = logging.getLogger(__name__)

HEADER = "X-QCFuse"
Side = Literal["fused", "exact"]


def opts_out(headers: Mapping[str, str]) -> bool:
    """Whether the header asks for a full prefill. Any value but "fuse" does, so that a typo is safe."""
    return headers.get(HEADER, "fuse").strip().lower() != "fuse"


def _path(folder: StoreFolder) -> Path:
    return folder.path / "rollout"


def set_share(folder: StoreFolder, share: float) -> None:
    check_number(share, "The share", 0, 1)
    folder.write(_path(folder), f"{share}\n")


def read_share(folder: StoreFolder) -> float:
    """The share of conversations to fuse. An unreadable file gives 0, since not fusing is always safe."""
    try:
        check_number(share := float(_path(folder).read_text()), "The share", 0, 1)
    except FileNotFoundError:
        return 1.0
    except (OSError, ValueError, RequestError) as error:
        _warn_once(
            f"Nothing is fused until you run `qcfuse rollout`, since {_path(folder)} is unusable: {error}"
        )
        return 0.0
    return share


@lru_cache(1)
def _warn_once(message: str) -> None:
    log.warning(message)


class Rollout:
    """Assigns conversations to the fused or exact side. It rereads the share for each request."""

    def __init__(self, folder: StoreFolder, *, shadows: bool = False) -> None:
        self._folder, self.shadows = folder, shadows

    def side(self, conversation: Callable[[], str]) -> Side | None:
        """The conversation's side, or None if the share is 0, which also stops finding and learning.

        `conversation` returns a hash of how it began, so a fused one stays fused when the share rises.
        """
        if not (share := read_share(self._folder)):
            return None
        is_fused = not self.shadows and (share == 1 or int(conversation()[:8], 16) < share * 16**8)
        return "fused" if is_fused else "exact"
