"""Holding the disk to a deadline, and keeping tensor-parallel ranks in step when a read fails.

Ranks must make the same collective calls, so one whose read fails cannot simply raise. It notes the
failure here and goes on with zeros. Afterwards all ranks agree that the pass is void.
"""

from concurrent.futures import Future
from time import monotonic
from typing import TypeVar

from qcfuse.errors import StoreError

T = TypeVar("T")


class Guard:
    """Allows each forward pass `deadline_s` of waiting for the disk in all, or with None any time."""

    def __init__(self, deadline_s: float | None = None) -> None:
        self._deadline_s = deadline_s
        self.reset()

    def reset(self) -> None:
        self.failure: Exception | None = None
        self.waited_s = 0.0

    def wait(self, work: Future[T]) -> T | None:
        """The result, or None if this or any earlier work of the pass has failed."""
        started, deadline_s = monotonic(), self._deadline_s
        try:
            if self.failure is None:
                return work.result(None if deadline_s is None else max(deadline_s - self.waited_s, 0))
        except Exception as error:  # Whatever it is, this rank must keep step.
            self.failure = (
                error if work.done() else StoreError(f"the disk missed its deadline of {deadline_s:g} s")
            )
        finally:
            self.waited_s += monotonic() - started
        work.cancel()
        return None
