"""How the time and memory of indexing grow with the amount of text."""

import random
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from qcfuse import QCFuse
from qcfuse_eval.bench.running import in_own_process
from qcfuse_eval.bench.shapes import save_random_model
from qcfuse_eval.data.sample import CORPUS
from qcfuse_eval.machine import hardware, memory_in_use
from qcfuse_eval.report import table

_FILE_BYTES = 20_000
_COLUMNS = {"text MB": "{:.2f}", "chunks": "{:d}", "wall s": "{:.1f}", "CPU s": "{:.1f}", "peak MB": "{:.0f}"}


def corpus_words() -> list[str]:
    return re.findall(r"[a-z]+", " ".join(path.read_text() for path in sorted(CORPUS.iterdir())))


def prose(words: Sequence[str], draw: random.Random, length: int) -> str:
    text = ""
    while len(text) < length:
        sentence = " ".join(draw.choices(words, k=draw.randint(6, 24))).capitalize()
        text += sentence + draw.choice([". ", ". ", ". ", ".\n\n"])
    return text[:length]


def _write_text(folder: Path, size: int, seed: int) -> Path:
    """Seeded paragraphs of the sample corpus's words. No two are alike, so none is stored once for two."""
    words, draw = corpus_words(), random.Random(seed)
    folder.mkdir()
    for start in range(0, size, _FILE_BYTES):
        (folder / f"{start}.txt").write_text(prose(words, draw, min(_FILE_BYTES, size - start)))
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


def measure_indexing(sizes: Sequence[int], model: str | None, embedder: str | None) -> dict[str, Any]:
    """Read, chunk, embed and encode each amount of text, in a process of its own with a new store."""
    with tempfile.TemporaryDirectory() as scratch:
        tiny = str(save_random_model(Path(scratch), "tiny"))
        runs = [in_own_process(_index, size, model or tiny, embedder or tiny) for size in sizes]
    return {
        "model": model or "a tiny random model",
        "embedder": embedder or "a tiny random model",
        "hardware": hardware(torch.device("cpu")),
        "runs": runs,
        "growth": {name: runs[-1][name] / runs[0][name] for name in ("wall_s", "cpu_s", "peak_memory_bytes")},
    }


def describe(result: dict[str, Any]) -> str:
    runs, growth = result["runs"], result["growth"]
    rows = [
        (run["text_bytes"] / 1e6, run["chunks"], run["wall_s"], run["cpu_s"], run["peak_memory_bytes"] / 1e6)
        for run in runs
    ]
    return (
        f"KV by {result['model']} and embeddings by {result['embedder']}, on {result['hardware']}\n\n"
        f"{table(_COLUMNS, rows)}\n\n"
        f"{runs[-1]['text_bytes'] / runs[0]['text_bytes']:.0f}x the text took "
        f"{growth['wall_s']:.1f}x the time, {growth['cpu_s']:.1f}x the CPU time and "
        f"{growth['peak_memory_bytes']:.2f}x the memory."
    )
