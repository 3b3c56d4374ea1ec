"""Find mode against passages given as documents: its effect on answers and TTFT, and what finding costs."""

import random
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, geometric_mean, median
from typing import Annotated, Any

from torch import Tensor
from typer import Option

from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_METHOD, DEFAULT_RATIO, DEFAULT_TENANT
from qcfuse.example import Example
from qcfuse.prompt.builder import DEFAULT_SYSTEM
from qcfuse.prompt.tokens import Chunk
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse.types import Passage, Stats
from qcfuse.utils.terminal import track
from qcfuse_eval.bench.harness import Report, Target, model_report
from qcfuse_eval.data.datasets import load_or_sample
from qcfuse_eval.quality.scores import kl
from qcfuse_eval.tables import table

_DOCUMENTS = "documents"
_MIN_KL = 1e-4
_FILLER_TOKENS = 130


def _with_title(passage: Passage) -> str:
    return "\n".join(filter(None, (passage.title, passage.text)))


def _numbered(e: Example) -> str:
    return (
        "".join(f"[{n}] {_with_title(p)}\n\n" for n, p in enumerate(e.passages, 1))
        + f"Question: {e.question}"
    )


def _tagged(e: Example) -> str:
    tagged = "".join(f'<doc id="{n}">\n{_with_title(p)}\n</doc>\n' for n, p in enumerate(e.passages, 1))
    return f"<context>\n{tagged}</context>\n\nQuestion: {e.question}"


def _question_first(e: Example) -> str:
    return f"Question: {e.question}\n\n" + "\n\n".join(map(_with_title, e.passages))


SHAPES: dict[str, Callable[[Example], str]] = {
    "numbered": _numbered,
    "tagged": _tagged,
    "question first": _question_first,
}


def _add_fillers(runtime: Runtime, examples: Sequence[Example], count: int) -> None:
    """Make `count` other passages known, without KV. Their tokens are drawn from the examples' passages."""
    draw = random.Random(0)
    tokens = [token for e in examples for p in e.passages for token in runtime.prompts.chunk(p, "").tokens]
    for start in track(range(0, count, 10_000), f"Adding {count:,} passages", enabled=True):
        numbers = range(start, min(start + 10_000, count))
        chunks = [Chunk(tuple(draw.choices(tokens, k=_FILLER_TOKENS)), f"{n:032x}") for n in numbers]
        runtime.finder.add(chunks, DEFAULT_TENANT, "")


def _ask(runtime: Runtime, ratio: float, example: Example, shape: str, **fields: Any) -> tuple[Stats, Tensor]:
    question = example.question if shape == _DOCUMENTS else SHAPES[shape](example)
    fields = ({"passages": example.passages} if shape == _DOCUMENTS else {"context": "find"}) | fields
    scored = runtime.prompts.text_tokens(example.answers[0])
    query = Query.of(question, DEFAULT_SYSTEM, ratio=ratio, max_tokens=1, scored=scored, **fields)
    stats = (generation := runtime.generate(query)).finish().stats
    assert generation.scored is not None
    return stats, generation.scored


def measure(
    target: Target,
    data: options.Data = None,
    limit: options.Limit = 30,
    known: Annotated[int, Option(min=0, help="How many other passages are known.")] = 100_000,
    ratio: options.TimedRatio = DEFAULT_RATIO,
) -> Report:
    """Each prompt layout is compared with a full prefill of the same prompt, along the gold answer."""
    examples, miss_overheads = load_or_sample(data, answered=True)[:limit], []
    rows: dict[str, list[dict[str, float]]] = {shape: [] for shape in (_DOCUMENTS, *SHAPES)}
    with target.runtime() as runtime:
        _add_fillers(runtime, examples, known)
        for number, example in enumerate(track(examples, "Asking", enabled=True)):
            runtime.precompute(example.passages, lambda passage: passage, DEFAULT_METHOD, DEFAULT_TENANT)
            (ask := partial(_ask, runtime, ratio, example))(_DOCUMENTS)  # Brings the anchors into memory.
            for shape, measured in rows.items():
                fused, logprobs = ask(shape)
                full, reference = ask(shape, method="full", salt=uuid.uuid4().hex)  # Skips the prefix cache.
                row = {
                    "kl": max(kl(reference, logprobs), _MIN_KL),
                    "find_ms": fused.phases_ms.get("find", 0.0),
                }
                row |= {"ttft_ms": fused.ttft_ms, "full_ms": full.ttft_ms}
                measured.append(row | {"tokens": fused.prompt_tokens, "found": fused.context_tokens})
            if number % 3 == 0:  # Under a new salt no passage is known, and no text has been seen.
                sides = ("find", "none")[:: -1 if number % 2 else 1]
                ms = {side: ask("numbered", context=side, salt=uuid.uuid4().hex)[0].ttft_ms for side in sides}
                miss_overheads.append(ms["find"] / ms["none"])
    shapes = {shape: _summary(measured, rows[_DOCUMENTS]) for shape, measured in rows.items()}
    columns = {"prompt": "{}", "found": "{:.1%}", "mean KL": "{:.3f}", "over documents": "{:.2f}x"}
    columns |= {"paired": "{:.2f}x", "TTFT, ms": "{:,.0f}", "over allowed": "{:.2f}x", "finding": "{:.1%}"}
    return model_report(
        runtime,
        f"{len(examples)} questions, {known:,} other passages known",
        {
            "questions": len(examples),
            "known": known,
            "shapes": shapes,
            "no_repeats_over_off": median(miss_overheads),
        },
        table(columns, [(shape, *measured.values()) for shape, measured in shapes.items()]),
        f"With nothing to find, TTFT is {median(miss_overheads):.2f}x that with finding off.",
    )


def _summary(rows: Sequence[dict[str, float]], documents: Sequence[dict[str, float]]) -> dict[str, float]:
    """Compare a layout with documents. Its allowed TTFT is theirs plus a full prefill of its extra tokens."""
    pairs = list(zip(rows, documents, strict=True))
    allowed = [
        d["ttft_ms"] + max(0, r["tokens"] - d["tokens"]) * d["full_ms"] / d["tokens"] for r, d in pairs
    ]
    return {
        "found": fmean(r["found"] / d["found"] for r, d in pairs),
        "kl": fmean(r["kl"] for r in rows),
        "kl_over_documents": fmean(r["kl"] for r in rows) / fmean(d["kl"] for d in documents),
        "paired_kl_over_documents": geometric_mean(r["kl"] / d["kl"] for r, d in pairs),
        "ttft_ms": median(r["ttft_ms"] for r in rows),
        "ttft_over_allowed": median(r["ttft_ms"] / ms for r, ms in zip(rows, allowed, strict=True)),
        "find_share": median(r["find_ms"] / r["ttft_ms"] for r in rows),
    }
