"""The service, with the demo's page and routes added."""

from contextlib import suppress
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from qcfuse.config import DEFAULT_TENANT, Settings
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse.server.app import create_app
from qcfuse.server.service import Service, Workers
from qcfuse.store.folder import StoreFolder
from qcfuse.utils.terminal import notice
from qcfuse_demo import CORPUS, asking, finding, library
from qcfuse_demo.pasted import PasteHistory

_STATIC = Path(__file__).parent / "static"
_MAX_IN_FLIGHT = 16
_UNFINISHED = ".samples-unfinished"
"""A marker file that stays in a new store until the whole sample corpus is indexed."""
# The page runs its own scripts and nothing else, whatever a document holds.
_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"


def start_service(folder: StoreFolder, settings: Settings, device: str, *, samples: bool) -> Service:
    """Load the model and start the service. It runs one request at a time, so that timings are fair."""
    unfinished = folder.path / _UNFINISHED
    if samples:
        with suppress(OSError):  # The store itself says what is wrong with the folder.
            folder.make()
            unfinished.touch()

    def load() -> Runtime:
        runtime, roots = Runtime.open(folder, settings, device=device), [CORPUS.resolve()]
        held = runtime.corpus.catalogue.totals(DEFAULT_TENANT).documents
        # Resume an interrupted indexing, unless other documents have been added since.
        if samples or (unfinished.exists() and held == len(runtime.corpus.under(roots, DEFAULT_TENANT))):
            notice("Indexing the sample corpus.")
            runtime.add(roots, DEFAULT_TENANT, progress=True)
        with suppress(OSError):
            unfinished.unlink()
        if runtime.corpus.catalogue.totals(DEFAULT_TENANT).chunks:
            # Warm up: slow first passes would count against whichever method ran first.
            for method in ("qcfuse", "full"):
                query = Query.of("What is this about?", method=method, max_tokens=1)
                runtime.generate(query).finish()
        return runtime

    return Service.start(load, Workers(1))


def create_demo(service: Service) -> FastAPI:
    app = create_app(service, keys={}, places=_MAX_IN_FLIGHT, local=True)
    app.state.pasted = PasteHistory(service)
    app.include_router(asking.router)
    app.include_router(finding.router)
    app.include_router(library.router)
    app.mount("/static", StaticFiles(directory=_STATIC))

    @app.get("/")
    async def page() -> FileResponse:
        return FileResponse(
            _STATIC / "index.html", headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
        )

    return app
