"""The commands that run and control servers: `qcfuse serve`, `rollout` and `demo`."""

import logging
import os
import socket
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_METHOD, Settings, check_number
from qcfuse.engines.choice import EngineChoice
from qcfuse.errors import RequestError
from qcfuse.monitoring.rollout import read_share, set_share
from qcfuse.query import Options
from qcfuse.store.folder import StoreFolder
from qcfuse.utils.terminal import LOG_FORMATS, configure_log, notice, show

log = logging.getLogger(__name__)


_LOG_LEVELS = ("debug", "info", "warning", "error")
_DEMO_STORE = ".qcfuse-demo"


def bind(host: str, port: int) -> socket.socket:
    """Bind a socket without listening yet, so that a port in use is reported before the model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise RequestError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another.") from error
    return listener


def _check_audits(rate: float, tolerance: float | None, low: float, high: float) -> None:
    check_number(rate, "--audit-rate", 0, 1)
    check_number(low, "--min-ratio", 0, 1)
    check_number(high, "--max-ratio", low, 1)
    if tolerance is not None:
        check_number(tolerance, "--audit-tolerance", 1e-6)
        if not rate:
            raise RequestError("--audit-tolerance needs audits. Give --audit-rate too, such as 0.05.")


def serve(
    sglang_args: Annotated[
        list[str] | None, Argument(metavar="[-- SGLANG ARGS]", envvar="QCFUSE_SGLANG_ARGS")
    ] = None,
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
    client_timeout: Annotated[
        float, Option(metavar="SECONDS", help="The longest wait for a client to send or to read.")
    ] = 60,
    context: Annotated[
        str, Option(help="Where a chat's passages come from: retrieve, find (in its messages) or none.")
    ] = "retrieve",
    method: options.Method = DEFAULT_METHOD,
    ratio: options.Ratio = None,
    template: options.Template = None,
    served_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="A model name to answer to. Repeat it for more.")
    ] = None,
    audit_rate: Annotated[
        float, Option(metavar="SHARE", help="The share of fused answers to compare with full prefill.")
    ] = 0,
    audit_tolerance: Annotated[
        float | None, Option(metavar="KL", help="Move the default ratio to hold the audited divergence here.")
    ] = None,
    shadow: Annotated[
        float, Option(metavar="SHARE", help="Answer exactly, and fuse and audit this share in spare time.")
    ] = 0,
    min_ratio: Annotated[float, Option(help="The lowest that the audits may move it.")] = 0.05,
    max_ratio: Annotated[float, Option(help="The highest.")] = 0.8,
    log_level: Annotated[str, Option(help="debug, info, warning or error.")] = "info",
    log_format: Annotated[str, Option(help="text or json.")] = "text",
    plugins: options.Plugins = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    kv_dtype: options.KVDtype = None,
    disk_budget: options.DiskBudget = None,
    memory_budget: options.MemoryBudget = None,
    cpu_budget: options.CpuBudget = None,
    device_budget: options.DeviceBudget = None,
    prefix_budget: options.PrefixBudget = None,
    eviction: options.Eviction = None,
    learned_ttl: options.LearnedTtl = None,
    shared_store: Annotated[
        str | None,
        Option(metavar="URL", help="Share KV and learned text with other replicas: redis://HOST:PORT."),
    ] = None,
) -> None:
    """Serve an OpenAI-compatible API."""
    given = Settings.from_arguments(locals())
    from qcfuse.prompt.user_template import read_template
    from qcfuse.server.middleware import count_tenants, is_loopback, read_keys

    level = options.one_of(_LOG_LEVELS, log_level.lower(), "log level")
    configure_log(level, options.one_of(LOG_FORMATS, log_format, "log format"))
    check_number(client_timeout, "--client-timeout", 0.1, 86400)
    _check_audits(audit_rate, audit_tolerance, min_ratio, max_ratio)
    check_number(shadow, "--shadow", 0, 1)
    Options(context=context, ratio=ratio)  # type: ignore[arg-type]
    template = read_template(template)
    keys = read_keys(api_keys) if api_keys else {}
    if not keys and not is_loopback(host):
        log.warning("Without --api-keys, anyone who can reach %s can read and change the documents.", host)
    folder = StoreFolder(store)
    settings = folder.settings.overridden(**given)
    choice = EngineChoice(
        "sglang" if sglang_url and engine == "transformers" else engine, sglang_url, sglang_args or ()
    )
    running = max_running or (4 if choice.in_process else 64)
    with bind(host, port) as listener:
        from qcfuse.fusion.registry import methods, resolve_method
        from qcfuse.monitoring.controller import Target
        from qcfuse.runtime import Runtime
        from qcfuse.server.app import create_app, run
        from qcfuse.server.service import Defaults, Service, Workers

        methods()  # Report a broken plugin now, and not at each request.
        resolve_method(method)
        service = Service.start(
            lambda: Runtime.open(folder, settings, choice, device),
            Workers(running, count_tenants(keys), in_process=choice.in_process),
            defaults=Defaults(context, method, ratio, template),
            names=served_name or (),
            audit_rate=audit_rate,
            target=Target(audit_tolerance, min_ratio, max_ratio) if audit_tolerance else None,
            shadow=shadow,
        )
        with closing(service):
            app = create_app(service, keys, running + max_queue, is_loopback(host), client_timeout)
            listener.listen()
            address = f"[{host}]" if ":" in host else host
            announce = notice if log_format == "text" else log.info
            announce(f"Serving {service.runtime.spec.name} at http://{address}:{listener.getsockname()[1]}")
            run(app, listener)


def rollout(
    share: Annotated[
        float | None, Argument(metavar="[SHARE]", help="Of the conversations, those to fuse. 0 stops fusion.")
    ] = None,
    store: options.Store = options.STORE,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="Say what this server's metrics show of fusion.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Set or show the share of conversations that a store's servers fuse, or show how that is going."""
    if url is not None:
        if share is not None:
            raise RequestError("The share is set in a server's store. Give --store in place of --url.")
        from qcfuse.monitoring.metrics import describe, read_metrics, summarise

        summary = summarise(read_metrics(url, os.environ.get("OPENAI_API_KEY")))
        return show(summary, describe(summary), as_json)
    folder = StoreFolder(store).require()
    if share is not None:
        set_share(folder, share)
    share = read_share(folder)
    return show(
        {"share": share}, f"Servers on {folder.path} fuse {100 * share:g}% of conversations.", as_json
    )


def demo(
    store: Annotated[
        Path | None,
        Option(
            metavar="DIR", help=f"Your store. A new one gets the sample corpus.  [default: {_DEMO_STORE}]"
        ),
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
    folder = StoreFolder(store or _DEMO_STORE)
    settings = folder.settings.overridden(model=model, dtype=dtype, learned_ttl=learned_ttl)
    with bind("127.0.0.1", port) as listener:
        import webbrowser

        from qcfuse.fusion.registry import methods
        from qcfuse.server.app import run
        from qcfuse_demo.app import create_demo, start_service

        methods()  # Report a broken plugin now, and not on the page.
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
    """Whether there is a display. Without one, `webbrowser` takes over the terminal with a text browser."""
    return sys.platform == "darwin" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
