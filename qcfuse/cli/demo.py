"""`qcfuse demo`."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from qcfuse.cli import options
from qcfuse.cli.serve import bind
from qcfuse.progress import notice
from qcfuse.store.folder import StoreFolder

_OWN_STORE = ".qcfuse-demo"


def demo(
    store: Annotated[
        Path | None,
        Option(metavar="DIR", help=f"Your store. A new one gets the sample corpus.  [default: {_OWN_STORE}]"),
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    model: options.Model = None,
    _plugins: options.Plugins = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    learned_ttl: options.LearnedTtl = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the page's address.")] = False,
) -> None:
    """Open a web page that shows fusion happening."""
    folder = StoreFolder(store or _OWN_STORE)
    settings = folder.settings.overridden(model=model, dtype=dtype, learned_ttl=learned_ttl)
    with bind("127.0.0.1", port) as listener:
        import webbrowser

        from qcfuse.methods.registry import methods
        from qcfuse.server.app import run
        from qcfuse_demo.app import create_demo, start_service

        methods()  # A broken plugin is named now, and not by the page.
        with closing(
            start_service(folder, settings, device, samples=store is None or not folder.exists())
        ) as service:
            app = create_demo(service)
            listener.listen()
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            notice(f"The demo is at {url}")
            if not no_browser and _has_desktop():
                webbrowser.open(url)
            run(app, listener)


def _has_desktop() -> bool:
    """Without one, `webbrowser` starts a text browser, which takes over the terminal."""
    return sys.platform == "darwin" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
