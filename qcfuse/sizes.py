"""Byte counts as people write them."""

import re

from qcfuse.errors import RequestError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | float | str, name: str) -> int:
    """Bytes, from a number or from text such as "500MB" or "2GiB"."""
    if isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < float("inf"):
        return int(size)
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, unit, binary = match.groups()
        power = "kmgt".index(unit.lower()) + 1 if unit else 0
        return int(float(number) * (1024 if binary else 1000) ** power)
    raise RequestError(f"{name} is {size!r}. Give a number of bytes, or a size such as '500MB' or '2GiB'.")
