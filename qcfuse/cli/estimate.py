"""`qcfuse estimate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import show, writing
from qcfuse.config import DEFAULT_METHOD, Settings, check_number
from qcfuse.errors import RequestError
from qcfuse.query import Options
from qcfuse.store.folder import StoreFolder


def estimate(
    log: Annotated[Path, Argument(help="One OpenAI request body on each line, or RAGPulse's folder.")],
    model: options.Model = None,
    store: Annotated[
        Path, Option(metavar="DIR", help="Its settings, calibration and indexed passages count.")
    ] = options.STORE,
    rate: Annotated[float, Option(help="Requests a second, where a line has no `timestamp`.")] = 1,
    indexed: Annotated[bool, Option("--indexed", help="RAGPulse's passages are known beforehand.")] = False,
    method: options.Method = DEFAULT_METHOD,
    ratio: options.Ratio = None,
    gpu: options.Gpu = None,
    ttft_bound: Annotated[
        float, Option(metavar="SECONDS", help="With --gpu: 99% of first tokens must come within this.")
    ] = 1,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    kv_dtype: options.KVDtype = None,
    disk_budget: options.DiskBudget = None,
    prefix_budget: options.PrefixBudget = None,
    eviction: options.Eviction = None,
    learned_ttl: options.LearnedTtl = None,
    plot: options.Plot = None,
    as_json: options.Json = False,
) -> None:
    """Work out what fusion would gain on a log of your requests, with no weights."""
    given = Settings.among(locals())
    check_number(rate, "--rate", 1e-6)
    check_number(ttft_bound, "--ttft-bound", 1e-3)
    Options(ratio=ratio)
    if not log.exists():
        raise RequestError(f"{log} does not exist. Give a file with one request body on each line.")
    if indexed and not log.is_dir():
        raise RequestError(
            "--indexed is for RAGPulse. Index your documents, and name their store with --store."
        )
    folder = StoreFolder(store) if store == options.STORE else StoreFolder(store).require()
    folder.settings = folder.settings.overridden(**given)

    from qcfuse.server.service import Defaults
    from qcfuse_eval.estimating import estimate
    from qcfuse_eval.estimating.finding import Traffic
    from qcfuse_eval.plots import plot_estimate

    traffic = Traffic(log, folder, Defaults("find", method, ratio), rate, indexed)
    result = estimate.estimate(traffic, device, gpu, ttft_bound)
    show(result, estimate.describe(result), as_json)
    if plot:
        with writing(plot):
            plot_estimate(result, plot)
