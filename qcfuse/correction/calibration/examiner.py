"""What calibration asks of whoever puts its questions to the model, and scores the answers."""

from collections.abc import Sequence
from typing import Any, Protocol

from qcfuse.correction.profile import Profile
from qcfuse.example import Example
from qcfuse.fusion.selector import Selector
from qcfuse.request import Request

Line = dict[str, Any]
"""One method's figures over the questions, as `qcfuse eval` reports them."""


class Examiner(Protocol):
    def request(self, profile: Profile, example: Example, method: Selector, *, short: bool) -> Request:
        """At ratio 1, with the example's answer as `scored`."""

    def answer(self, example: Example) -> str:
        """The start of full prefill's."""

    def compare(
        self, profile: Profile, examples: Sequence[Example], methods: Sequence[tuple[str, float]]
    ) -> list[Line]:
        """Full prefill's line, and then that of each method at its ratio."""
