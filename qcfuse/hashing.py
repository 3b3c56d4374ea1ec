"""Names derived from content."""

import hashlib
from array import array
from collections.abc import Sequence


def digest(*fields: str | bytes | Sequence[int]) -> str:
    """32 hex digits for a list of fields. Each is length-prefixed, so that none runs into the next."""
    state = hashlib.blake2b(digest_size=16)
    for field in fields:
        if isinstance(field, str):
            data = field.encode(errors="surrogatepass")
        else:
            data = field if isinstance(field, bytes) else array("q", field).tobytes()
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()
