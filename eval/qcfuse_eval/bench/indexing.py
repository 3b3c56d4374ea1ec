"""How the time and memory of indexing grow with the amount of text."""

import random
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import torch
from typer import Option

from qcfuse import QCFuse
from qcfuse.config import check_number, parse_size
from qcfuse_eval.bench.harness import Report, run_in_subprocess
from qcfuse_eval.bench.inputs import corpus_words, random_prose
from qcfuse_eval.bench.shapes import save_random_model
from qcfuse_eval.machine import hardware, memory_in_use
from qcfuse_eval.tables import table

_FILE_BYTES = 20_000
_TINY = "a tiny random model"
_ModelOption = Annotated[str | None, Option(help=f"A hub name or a folder.  [default: {_TINY}]")]
_COLUMNS = {"text MB": "{:.2f}", "chunks": "{:d}", "wall s": "{:.1f}", "CPU s": "{:.1f}", "peak MB": "{:.0f}"}


def _write_text(folder: Path, size: int, seed: int) -> Path:
    """Write `size` bytes of random paragraphs. No two are alike, so the store deduplicates none."""
    words, draw = corpus_words(), random.Random(seed)
    folder.mkdir()
    for start in range(0, size, _FILE_BYTES):
        (folder / f"{start}.txt").write_text(random_prose(words, draw, min(_FILE_BYTES, size - start)))
    return folder


def _index(size: int, model: str, embedder: str) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        QCFuse(model, Path(scratch, "store"), device="cpu", embedder=embedder) as rag,
    ):
        rag.add(_write_text(Path(scratch, "warm-up"), _FILE_BYTES, seed=0))
        documents = _write_text(Path(scratch, "documents"), size, seed=1)
        wall, cpu = time.perf_counter(), time.process_time()
        report = rag.add(documents)
        return {
            "text_bytes": size,
            "chunks": report.chunks,
            "encoded": report.encoded,
            "wall_s": time.perf_counter() - wall,
            "cpu_s": time.process_time() - cpu,
            "peak_memory_bytes": memory_in_use(torch.device("cpu"), peak=True),
        }


def measure(
    size: Annotated[str, Option("--size", metavar="SIZE", help="The smaller amount of text.")] = "1MB",
    model: _ModelOption = None,
    embedder: _ModelOption = None,
) -> Report:
    """Read, chunk, embed and encode each amount of text, in a process of its own with a new store."""
    check_number(smaller := parse_size(size, "size"), "size", 1, whole=True)
    with tempfile.TemporaryDirectory() as scratch:
        tiny = str(save_random_model(Path(scratch), "tiny"))
        runs = [
            run_in_subprocess(_index, amount, model or tiny, embedder or tiny)
            for amount in (smaller, 10 * smaller)
        ]
    growth = {name: runs[1][name] / runs[0][name] for name in ("wall_s", "cpu_s", "peak_memory_bytes")}
    about = {
        "model": model or _TINY,
        "embedder": embedder or _TINY,
        "hardware": hardware(torch.device("cpu")),
    }
    rows = [
        (r["text_bytes"] / 1e6, r["chunks"], r["wall_s"], r["cpu_s"], r["peak_memory_bytes"] / 1e6)
        for r in runs
    ]
    return Report(
        {**about, "runs": runs, "growth": growth},
        "KV by {} and embeddings by {}, on {}\n\n".format(*about.values())
        + f"{table(_COLUMNS, rows)}\n\n"
        + "10x the text took {:.1f}x the time, {:.1f}x the CPU time and {:.2f}x the memory.".format(
            *growth.values()
        ),
    )
