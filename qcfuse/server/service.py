"""What the routes share: the runtime, and the threads that it runs on."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import anyio
from fastapi import Depends, HTTPException, Request

from qcfuse.query import DEFAULT_METHOD
from qcfuse.runtime import Runtime
from qcfuse.server.metrics import Metrics

T = TypeVar("T")


@dataclass(frozen=True)
class Defaults:
    """What a request gets unless it gives a value of its own."""

    context: str = "retrieve"
    method: str = DEFAULT_METHOD
    ratio: float | None = None
    template: str | None = None


class Service:
    """The embedded engine gets one thread, on which answers take turns a token at a time.

    More would not be faster, and each would start an OpenMP team that slows the others. SGLang's
    client only waits, so it gets a thread for each running request.
    """

    def __init__(
        self,
        load: Callable[[], Runtime],
        *,
        embedded: bool,
        running: int,
        defaults: Defaults | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self._threads = ThreadPoolExecutor(1 if embedded else running, thread_name_prefix="qcfuse-serve")
        # Starting SGLang takes minutes, and only the main thread hears Ctrl-C.
        self.runtime = self._threads.submit(load).result() if embedded else load()
        self._threads.submit(self.runtime.engine.warm_up).result()
        self.running = asyncio.Semaphore(running)
        self.metrics = Metrics()
        self.defaults = defaults or Defaults()
        self.names = list(dict.fromkeys(names)) or [self.runtime.spec.name]

    def model_name(self, asked: str | None) -> str:
        """The name that a reply carries."""
        own = self.runtime.spec.name
        if asked in self.names:
            return str(asked)
        if asked and asked not in (own, Path(own).name, "default", "qcfuse"):
            raise HTTPException(
                404,
                f"There is no model {asked[:80]!r} here. Ask for {self.names[0]!r}, or start the service "
                "with --served-name.",
            )
        return self.names[0]

    async def call(self, work: Callable[..., T], *args: Any) -> T:
        """Runs to its end even if the client leaves, since a thread cannot be stopped."""
        with anyio.CancelScope(shield=True):
            result = await asyncio.wrap_future(self._threads.submit(work, *args))
        return result  # noqa: RET504 (to mypy, a cancel scope might swallow an exception)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.runtime.close()


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _tenant(request: Request) -> str:
    return request.state.tenant


Shared = Annotated[Service, Depends(_service)]
Tenant = Annotated[str, Depends(_tenant)]
