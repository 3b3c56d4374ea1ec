"""`qcfuse rollout`."""

import os
from typing import Annotated

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import show
from qcfuse.errors import RequestError
from qcfuse.monitoring.rollout import read_share, set_share
from qcfuse.store.folder import StoreFolder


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
        from qcfuse.monitoring.summary import describe, read_metrics, summarise

        summary = summarise(read_metrics(url, os.environ.get("OPENAI_API_KEY")))
        return show(summary, describe(summary), as_json)
    folder = StoreFolder(store).require()
    if share is not None:
        set_share(folder, share)
    share = read_share(folder)
    return show(
        {"share": share}, f"Servers on {folder.path} fuse {100 * share:g}% of conversations.", as_json
    )
