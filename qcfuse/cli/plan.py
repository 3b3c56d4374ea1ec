"""The commands that forecast with no weights: `qcfuse plan` and `estimate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_METHOD, Settings, check_number, parse_size
from qcfuse.errors import RequestError
from qcfuse.query import Options
from qcfuse.store.folder import StoreFolder
from qcfuse.utils.terminal import show, writing

_CHUNK_TOKENS = 200


def _parse_rate(text: str | None, name: str) -> int | None:
    if text is None:
        return None
    check_number(rate := parse_size(text.removesuffix("/s"), name), name, 1)
    return rate


def plan(
    model: options.Model = None,
    tokens: Annotated[int, Option(min=1, help="Passage tokens in a request.")] = 4096,
    question_tokens: Annotated[int, Option(min=1, help="With the template's suffix.")] = 32,
    corpus_tokens: Annotated[
        int | None, Option(min=1, help="In the whole store.  [default: --tokens]")
    ] = None,
    chunk_tokens: Annotated[int, Option(min=1, help="In a chunk, on average.")] = _CHUNK_TOKENS,
    memory: Annotated[str | None, Option(metavar="SIZE", help="Say how many requests fit in this.")] = None,
    gpu: options.Gpu = None,
    ratios: Annotated[
        str | None,
        Option(help="Shares to recompute.  [default: 0.1,0.2,0.4, or with --gpu the model's own]"),
    ] = None,
    tflops: Annotated[
        float | None, Option(help="The rate that prefill achieves.  [default: measured]")
    ] = None,
    read_rate: Annotated[
        str | None, Option(metavar="SIZE", help="Bytes a second from the disk.  [default: measured]")
    ] = None,
    copy_rate: Annotated[
        str | None, Option(metavar="SIZE", help="Bytes a second from CPU memory.  [default: measured]")
    ] = None,
    store: Annotated[
        Path, Option(metavar="DIR", help="Its settings, profile and disk count.")
    ] = options.STORE,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    kv_dtype: options.KVDtype = None,
    as_json: options.Json = False,
) -> None:
    """Estimate a request's memory, disk use and time from the model's config. It loads no weights."""
    shares = options.parse_ratios("0.1,0.2,0.4" if ratios is None else ratios, "ratio")
    room = None if memory is None else parse_size(memory, "--memory")
    disk, cpu = _parse_rate(read_rate, "--read-rate"), _parse_rate(copy_rate, "--copy-rate")
    if tflops is not None:
        check_number(tflops, "--tflops", 1e-6)
    folder = StoreFolder(store)
    settings = folder.settings.overridden(model=model, dtype=dtype, kv_dtype=kv_dtype)

    from qcfuse.cache.costs import ComputeRates, ModelSizes
    from qcfuse.cache.planner import measure_copy
    from qcfuse.fusion.registry import resolve_method
    from qcfuse.model_profile import load_profile
    from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype, choose_kv_dtype, gpu_dtype
    from qcfuse.request import Ratio
    from qcfuse_eval import planning
    from qcfuse_eval.planning import (
        DISK_BYTES_PER_S,
        Workload,
        describe,
        gpu_spec_named,
        plan_bytes,
        plan_times,
    )
    from qcfuse_kernels.quantise import dtype_name

    where, spec = choose_device(device), ModelSpec.find(settings.model)
    card = None if gpu is None else gpu_spec_named(gpu)
    compute_dtype = gpu_dtype(settings.dtype, spec) if card else choose_dtype(settings.dtype, where, spec)
    sizes = ModelSizes.of(spec, compute_dtype, choose_kv_dtype(settings.kv_dtype, compute_dtype))
    profile = load_profile(folder, spec)
    layers = max(profile.critical_layers), profile.probe_depth(spec.layers)
    work = Workload(tokens, question_tokens, chunk_tokens, corpus_tokens, room, *layers)

    measured = [
        name for name, given in (("compute", tflops), ("disk", disk), ("cpu", cpu)) if not (given or card)
    ]
    if card:
        compute = card.compute(sizes)
        compute = compute._replace(flops_per_s=tflops * 1e12) if tflops else compute
        disk, cpu = disk or DISK_BYTES_PER_S, cpu or round(card.copy_bytes_per_s)
        usual = Ratio.of(profile, resolve_method(DEFAULT_METHOD), None)
        shares = shares if ratios else [usual.effective(tokens, corrected=bool(profile.correction))]
    else:
        compute = (
            ComputeRates(tflops * 1e12) if tflops else planning.measure_random_layers(spec, sizes, where)
        )
    one_read = sizes.stored_token_bytes * chunk_tokens // sizes.kv_spec.layers
    read_rates = {
        "disk": disk
        or planning.measure_disk(folder.path if folder.exists() else Path(), max(one_read, 1 << 16)),
        "cpu": cpu or measure_copy(where),
        "device": None,
    }
    result = {
        "model": spec.name,
        "dtype": str(compute_dtype).removeprefix("torch."),
        "kv_dtype": dtype_name(sizes.kv_dtype),
        **asdict(work),
        **plan_bytes(sizes, work),
        "flops_per_s": compute.flops_per_s,
        "read_rates": read_rates,
        "measured": ", ".join(measured),
        "gpu": gpu and gpu.lower(),
        **plan_times(sizes, work, shares, compute, read_rates),
    }
    show(result, describe(result), as_json)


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
    """Estimate what fusion would gain on a log of your requests. It loads no weights."""
    given = Settings.from_arguments(locals())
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
