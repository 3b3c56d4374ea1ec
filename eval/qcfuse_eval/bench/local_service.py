"""Running `qcfuse serve` or `qcfuse demo` as a child process."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import httpx

from qcfuse.engines.sglang.launch import free_port
from qcfuse.errors import EngineError


@contextmanager
def local_service(arguments: Sequence[object], name: str = "serve") -> Iterator[str]:
    """Yields the URL of a ready service, and stops it afterwards."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "qcfuse", name, "--port", str(port), *map(str, arguments)]
    with subprocess.Popen(command) as process:
        try:
            while not _is_up(url):
                if process.poll() is not None:
                    raise EngineError("The service did not start. Its own message is above.")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()


def _is_up(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
