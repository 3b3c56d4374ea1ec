"""Tool calls that are JSON with no tag around them. Only the JSON itself says where one ends."""

import json
from collections.abc import Iterable
from typing import Any

import regex

_FENCE = r"(?:```(?:json)?\s*)"
_HEAD = r'(?P<call>\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?:NAMES)",\s*"(?:arguments|parameters)":)'


class BareCalls:
    """Llama 3 writes them so. Other models now and then forget their tags, in a call that stands first."""

    def __init__(self, names: Iterable[str], *, after_prose: bool) -> None:
        head = _HEAD.replace("NAMES", "|".join(map(regex.escape, names)))
        self._first = regex.compile(rf"[\s;,]*{_FENCE}{{0,2}}{head}")
        self._later = regex.compile(rf"(?<!\s)\s*{_FENCE}?{head}") if after_prose else None
        self._held, self._has_prose, self._left_over = "", False, ""

    def read(self, new: str, *, last: bool) -> list[str | dict[str, Any]]:
        """Pieces of text and calls, in their order. Raises `ValueError` if the `last` leaves a call open."""
        self._held += new
        parts: list[str | dict[str, Any]] = []
        while self._held:
            found = None if self._has_prose else self._first.match(self._held, partial=not last)
            if not found and not self._has_prose:
                self._held, self._has_prose = regex.sub(self._left_over, "", self._held, count=1), True
            found = found or (self._later and self._later.search(self._held, partial=not last))
            start = found.start() if found else len(self._held)
            parts.append(self._held[:start])
            held, self._held = self._held, self._held[start:]
            if not found or found.partial:
                break
            try:
                call, end = json.JSONDecoder().raw_decode(held, found.start("call"))
            except ValueError:
                if last:
                    raise
                break
            parts.append(call)
            self._held, self._has_prose = held[end:], False
            self._left_over = r"^[\s;,]*" + "(```)?" * ("```" in held[start : found.start("call")])
        return parts
