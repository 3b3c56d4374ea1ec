"""`qcfuse serve`."""

import logging
import socket
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.config import Settings
from qcfuse.errors import RequestError
from qcfuse.progress import notice
from qcfuse.query import DEFAULT_METHOD, Options
from qcfuse.store.folder import StoreFolder

log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is known at once. It listens only when ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise RequestError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another.") from error
    return listener


def serve(
    sglang_args: Annotated[list[str] | None, Argument(metavar="[-- SGLANG ARGS]")] = None,
    store: options.Store = options.STORE,
    model: options.Model = None,
    engine: options.Engine = "transformers",
    sglang_url: Annotated[
        str | None, Option(metavar="URL", help="Use this SGLang worker or router, and start none.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_keys: Annotated[
        Path | None, Option(metavar="FILE", help='JSON that gives each key\'s tenant: {"KEY": "TENANT"}.')
    ] = None,
    max_running: Annotated[
        int | None, Option(min=1, help="Requests served at once.  [default: 4, or 64 on SGLang]")
    ] = None,
    max_queue: Annotated[int, Option(min=0, help="Requests that may wait. More get status 429.")] = 64,
    context: Annotated[
        str, Option(help="Where a chat's passages come from: retrieve, find (in its messages) or none.")
    ] = "retrieve",
    method: options.Method = DEFAULT_METHOD,
    ratio: options.Ratio = None,
    template: options.Template = None,
    served_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="A model name to answer to. Repeat it for more.")
    ] = None,
    _plugins: options.Plugins = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    kv_dtype: options.KVDtype = None,
    disk_budget: options.DiskBudget = None,
    memory_budget: options.MemoryBudget = None,
    cpu_budget: options.CpuBudget = None,
    device_budget: options.DeviceBudget = None,
    prefix_budget: options.PrefixBudget = None,
    eviction: options.Eviction = None,
) -> None:
    """Serve an OpenAI-compatible API."""
    given = Settings.among(locals())
    from qcfuse.prompt.template import read_template
    from qcfuse.server.gate import is_loopback, read_keys

    logging.getLogger("qcfuse").setLevel(logging.INFO)
    Options(context=context, ratio=ratio)  # type: ignore[arg-type]
    template = read_template(template)
    keys = read_keys(api_keys) if api_keys else {}
    if not keys and not is_loopback(host):
        log.warning("Without --api-keys, anyone who can reach %s can read and change the documents.", host)
    folder = StoreFolder(store)
    settings = folder.settings.overridden(**given)
    engine = "sglang" if sglang_url and engine == "transformers" else engine
    running = max_running or (64 if engine == "sglang" else 4)
    with bind(host, port) as listener:
        from qcfuse.methods.registry import methods, resolve_method
        from qcfuse.runtime import Runtime
        from qcfuse.server.app import create_app, run
        from qcfuse.server.service import Defaults, Service

        methods()  # A broken plugin is named now, and not at each request.
        resolve_method(method)
        defaults = Defaults(context, method, ratio, template)

        def load() -> Runtime:
            return Runtime(folder, settings, engine, device, None, sglang_url, sglang_args or ())

        names, embedded = served_name or (), engine != "sglang"
        service = Service(load, embedded=embedded, running=running, defaults=defaults, names=names)
        with closing(service):
            app = create_app(service, keys, running + max_queue, is_loopback(host))
            listener.listen()
            address = f"[{host}]" if ":" in host else host
            notice(f"Serving {service.runtime.spec.name} at http://{address}:{listener.getsockname()[1]}")
            run(app, listener)
