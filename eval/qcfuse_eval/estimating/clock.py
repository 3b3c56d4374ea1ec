"""The time that passes in a log, whose own clock may start again."""

from pathlib import Path

from qcfuse.errors import DocumentError
from qcfuse.progress import notice

_SLACK_S = 3600
"""Lines are often written as their answers end, so one may be a little behind the one before."""


class Clock:
    def __init__(self, log: Path) -> None:
        self.seconds = 0.0
        self._log, self._restarted_at = log, 0.0
        self._origin: float | None = None

    def read(self, line: int, time: float) -> float:
        """Where the log's clock starts again, as it does in RAGPulse's second week, the lines follow on."""
        if self._origin is None:
            self._origin = time - self.seconds
        elif time - self._origin < self.seconds - _SLACK_S:
            where = f"The time goes back by over an hour at line {line} of {self._log}."
            if self.seconds - self._restarted_at < _SLACK_S:
                raise DocumentError(f"{where} Sort the log, with its oldest request first.")
            if not self._restarted_at:
                notice(f"{where} Wherever it does, the lines count as coming straight after those before.")
            self._origin, self._restarted_at = time - self.seconds, self.seconds
        self.seconds = max(self.seconds, time - self._origin)
        return self.seconds
