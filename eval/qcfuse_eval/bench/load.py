"""The host's share of loading a request's KV: look-up, anchors, reads and checks, with no model running."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Annotated, Any

import torch
from transformers import GenerationConfig
from typer import Option

from qcfuse import cli_options as options
from qcfuse.cache.entry import MemoryEntry
from qcfuse.cache.kv_cache import KVCache
from qcfuse.cache.loader import STAGES_AHEAD
from qcfuse.cache.transfer import IODeadline, allocate_host_buffer
from qcfuse.config import Settings
from qcfuse.engines.chunk_store import ChunkStore, PinnedEntries
from qcfuse.errors import RequestError
from qcfuse.fusion.interface import KV, KVSpec, synchronize_stream
from qcfuse.fusion.method_api import Selector
from qcfuse.fusion.probe import choose_anchors
from qcfuse.model_profile import load_profile
from qcfuse.models.spec import ModelSpec, choose_device, choose_kv_dtype
from qcfuse.prompt.messages import passage_id_of
from qcfuse.prompt.tokens import Chunk, Prompt
from qcfuse.request import EncodeParams
from qcfuse.store.folder import StoreFolder
from qcfuse.store.kv_files import DISK, PAGE_CACHE
from qcfuse.types import Passage
from qcfuse.utils.trace import Trace
from qcfuse_eval.bench.harness import Report
from qcfuse_eval.bench.shapes import shape_config
from qcfuse_eval.machine import drop_pages, hardware
from qcfuse_eval.tables import table

_CHUNK_TOKENS = 400
_SINK_LAYER = 3
_ENCODE_PARAMS = EncodeParams(tuple(range(200)), Selector.anchor_rule, Selector.anchor_share, "bench")


def _write_entries(store: ChunkStore, chunks: Sequence[Chunk]) -> None:
    for chunk in chunks:
        kv = store.kv_spec.empty(len(chunk.tokens), torch.device("cpu"))
        kv = KV(*(half.view(torch.uint8).random_().view(half.dtype) for half in kv))
        anchors = choose_anchors(torch.rand(len(chunk.tokens)), kv, _ENCODE_PARAMS.anchor_share)
        store.cache.put([MemoryEntry(store.spec(chunk, _ENCODE_PARAMS), kv, anchors)]).result()


def _request(store: ChunkStore, prompt: Prompt, critical: int) -> tuple[float, str | None]:
    """Load what the default method would, in the same order. Returns the ms, and the first chunk's tier."""
    started, io_deadline = perf_counter(), IODeadline()
    pinned_entries = PinnedEntries.take(store, prompt, _ENCODE_PARAMS, io_deadline)
    source, layers = pinned_entries.source(pinned_entries.placed, Trace()), range(store.kv_spec.layers)
    keys = source.keys(critical)
    source.anchors(critical)
    source.read_ahead()
    keys.result()
    del keys
    source.keys(min(_SINK_LAYER, layers[-1])).result()
    next_layer = 0
    while next_layer in layers:
        next_layer = source.load_stage(next_layer)[0].stop
    synchronize_stream(store.cache.device)
    store.check(io_deadline)
    return 1000 * (perf_counter() - started), pinned_entries.found[0]


def _raw_reader(paths: Sequence[Path], strides: Sequence[int], layers: int) -> Callable[[int], float]:
    """Make a timer of plain reads of the files' layers, `strides` bytes each, with a request's buffers."""
    starts = [path.stat().st_size - layers * step for path, step in zip(paths, strides, strict=True)]
    ring = [
        [allocate_host_buffer(step, torch.device("cpu")) for step in strides] for _ in range(STAGES_AHEAD + 1)
    ]

    def read_share(first: int, threads: int) -> None:
        files = {index: os.open(paths[index], os.O_RDONLY) for index in range(first, len(paths), threads)}
        for layer in range(layers):
            for index, file in files.items():
                os.preadv(file, [ring[layer % len(ring)][index].data], starts[index] + layer * strides[index])
        for file in files.values():
            os.close(file)

    def read_ms(threads: int) -> float:
        started = perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(partial(read_share, threads=threads), range(threads)))
        return 1000 * (perf_counter() - started)

    return read_ms


def _tiers(
    folder: Path, shape: str, tokens: int, device: torch.device, kv_dtype: str, repeats: int
) -> dict[str, Any]:
    config = shape_config(shape)
    if tokens >= config.max_position_embeddings:
        raise RequestError(
            f"The shapes have room for {config.max_position_embeddings - 1:,} tokens. Give fewer."
        )
    config.save_pretrained(folder)
    spec = ModelSpec(shape, folder, config, GenerationConfig())
    kv_spec: KVSpec = spec.kv_spec(config.dtype)
    critical = max(load_profile(StoreFolder(folder), spec).critical_layers)
    passages = [Passage(str(start)) for start in range(0, tokens, _CHUNK_TOKENS)]
    chunks = [
        Chunk(tuple(range(int(p.text), min(int(p.text) + _CHUNK_TOKENS, tokens))), passage_id_of(p, ""))
        for p in passages
    ]
    prompt = Prompt.from_chunks((0,), chunks, (0,))
    # The store asks no more than this of a model, as long as nothing has to be encoded.
    model: Any = SimpleNamespace(
        kv_spec=kv_spec,
        device=device,
        rank=0,
        ranks=1,
        quant_scales=None,
        is_hybrid=False,
        mean_over_ranks=lambda t: t,
    )
    room, stored = 2 * tokens * kv_spec.token_bytes + (1 << 20), choose_kv_dtype(kv_dtype, config.dtype)

    def open_store(**budgets: Any) -> ChunkStore:
        settings = replace(
            Settings(disk_budget=room, memory_budget=room, cpu_budget=0, device_budget=0), **budgets
        )
        return ChunkStore(model, KVCache.on_disk(folder / "kv", settings, device), shape, stored)

    with closing((store := open_store()).cache):
        _write_entries(store, chunks)
    specs = [store.spec(chunk, _ENCODE_PARAMS) for chunk in chunks]
    paths = [next((folder / "kv").glob(f"*/{entry.name}.safetensors")) for entry in specs]
    layer_bytes, cores = [entry.layer_bytes for entry in specs], os.cpu_count() or 1
    raw_ms = _raw_reader(paths, layer_bytes, kv_spec.layers)
    thread_counts = sorted({min(len(paths), count) for count in (cores, 2 * cores, 8, 32)})
    tiers: dict[str, dict[str, float]] = {}
    # The disk case keeps no anchors in memory, so that they are read too.
    cases = {DISK: {"memory_budget": 0}, PAGE_CACHE: {}, "cpu": {"cpu_budget": room}}
    cases |= {"device": {"device_budget": room}} if device.type == "cuda" else {}
    for tier, budgets in cases.items():
        drop_cached_pages = partial(drop_pages, folder / "kv", passages if tier == DISK else (), "")
        host, raw = [], []
        with closing((store := open_store(**budgets)).cache):
            _request(store, prompt, critical)
            store.cache.flush().result()
            for _ in range(repeats):
                drop_cached_pages()
                ms, hit_tier = _request(store, prompt, critical)
                assert hit_tier == ("disk" if tier in (DISK, PAGE_CACHE) else tier), hit_tier
                host.append(ms)
                for threads in thread_counts if tier in (DISK, PAGE_CACHE) else ():
                    drop_cached_pages()
                    raw.append((threads, raw_ms(threads)))
        # Both sides are medians, the raw one with its best number of threads.
        best = min((median(ms for n, ms in raw if n == threads) for threads, _ in raw), default=None)
        tiers[tier] = {
            "bytes": kv_spec.layers * sum(layer_bytes),
            "host_ms": median(host),
            "raw_ms": best or tiers[PAGE_CACHE]["raw_ms"],
        }
    return tiers


def measure(
    scratch: Path,
    shape: Annotated[str, Option(help="A model's shape. It needs no weights.")] = "Llama-3.1-8B",
    context_tokens: Annotated[int, Option(min=1, help="Passage tokens, in chunks of 400.")] = 8000,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each side.")] = 5,
    device: options.Device = "auto",
    kv_dtype: Annotated[str, Option(help="Stored KV: bfloat16, float16, int8 or int4.")] = "auto",
) -> Report:
    tiers = _tiers(scratch, shape, context_tokens, where := choose_device(device), kv_dtype, repeats)
    columns = {
        "tier": "{}",
        "MB": "{:,.0f}",
        "host, ms": "{:,.1f}",
        "raw, ms": "{:,.1f}",
        "host / raw": "{:.2f}",
    }
    rows = [
        (tier, row["bytes"] / 1e6, row["host_ms"], row["raw_ms"], row["host_ms"] / row["raw_ms"])
        for tier, row in tiers.items()
    ]
    return Report(
        {"shape": shape, "context_tokens": context_tokens, "hardware": hardware(where), "tiers": tiers},
        f"{shape}, {context_tokens:,} tokens, on {hardware(where)}\n\n{table(columns, rows)}\n\n"
        "The memory tiers are set against the raw read from the page cache.",
    )
