"""Trying a caller's grammar before an engine is given it.

No limit on a schema's size bounds the work of compiling it: a few kilobytes of patterns can take minutes, in
a thread that nothing can stop. So it is first compiled in a process of its own.
"""

import json
import re
import signal
import sys

import anyio
from cachetools import LRUCache

from qcfuse.errors import QCFuseError, RequestError
from qcfuse.hashing import digest
from qcfuse.structure import compile_check
from qcfuse.turns import Turns

_COMPILE_S = 0.5
_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): ")


class Vetter:
    """One grammar is tried at a time, and tenants take turns."""

    def __init__(self) -> None:
        self._turns = Turns(1)
        self._verdicts: LRUCache[str, tuple[bool, list[str]]] = LRUCache(1024)

    async def vet(self, tenant: str, grammar: str) -> list[str]:
        """Raises if it cannot be followed. Otherwise it says what of its schemas will not be enforced."""
        if (name := digest(tenant, grammar)) not in self._verdicts:
            async with self._turns.place(tenant):
                self._verdicts[name] = self._verdicts.get(name) or await _compile(grammar)
        failed, messages = self._verdicts[name]
        if failed:
            raise RequestError(f"A JSON schema in the request cannot be followed: {messages[0]}.")
        return messages


async def _compile(grammar: str) -> tuple[bool, list[str]]:
    command = [sys.executable, "-P", compile_check.__file__, str(_COMPILE_S)]
    done = await anyio.run_process(command, input=grammar.encode(), check=False)
    if done.returncode == -signal.SIGPROF:
        return True, [f"it takes over {_COMPILE_S:g} seconds to compile. Make it smaller or simpler"]
    if done.returncode:
        raise QCFuseError(f"llguidance failed with status {done.returncode}. Check that it is installed.")
    failed, messages = json.loads(done.stdout)
    messages = [own for own in messages if not own.startswith("no tokenizer")]  # The token ids are our own.
    return failed, [
        _PLACE_IN_GRAMMAR.sub("", own).partition("\n")[0][:200].rstrip(".") for own in messages[:16]
    ]
