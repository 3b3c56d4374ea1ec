"""What a prefix cache and fusion each save, as prompts grow."""

import uuid
from statistics import linear_regression, median
from typing import Annotated, Any

from typer import Option

from qcfuse import Source, Stats
from qcfuse import cli_options as options
from qcfuse.config import DEFAULT_RATIO
from qcfuse.errors import RequestError
from qcfuse.models.spec import ModelSpec, choose_device, choose_dtype
from qcfuse.prompt.builder import DEFAULT_SYSTEM
from qcfuse.prompt.messages import render_passage
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse.utils.terminal import track
from qcfuse_eval.bench.harness import AnyEngine, Report, model_report
from qcfuse_eval.data.generated import generate
from qcfuse_eval.tables import table

CASES = ("no cache", "prefix hit", "reordered, prefix cache", "reordered, fusion")


def _ask(runtime: Runtime, question: str, passages: list[Source], **fields: Any) -> Stats:
    return runtime.generate(Query.of(question, passages=passages, max_tokens=1, **fields)).finish().stats


def _round(runtime: Runtime, question: str, passages: list[Source], ratio: float) -> list[Stats]:
    """Run each of `CASES` once. For the prefix cache, the passages are pasted into the message."""
    new_tenant = uuid.uuid4().hex

    def inline(order: list[Source], asked: str) -> Stats:
        text = f"{''.join(map(render_passage, order))}Question: {asked}"
        return _ask(runtime, text, [], system=DEFAULT_SYSTEM, tenant=new_tenant)

    reordered = [*passages[1:], passages[0]]
    return [
        inline(passages, f"Tell me. {question}"),
        inline(passages, question),
        inline(reordered, question),
        _ask(runtime, question, reordered, ratio=ratio, tenant="bench"),
    ]


def measure(
    target: AnyEngine,
    lengths: Annotated[str, Option(help="Context lengths, in tokens.")] = "512,1024,2048",
    repeats: Annotated[int, Option(min=1, help="Timed runs of each case.")] = 3,
    ratio: options.TimedRatio = DEFAULT_RATIO,
) -> Report:
    if len(sizes := sorted(options.parse_ints(lengths, "--lengths"))) < 2:
        raise RequestError(f"--lengths is {lengths!r}. Give two or more whole numbers, such as 512,1024.")
    spec, rows = ModelSpec.find(target.model), list[dict[str, Any]]()
    token_bytes = spec.kv_spec(choose_dtype(target.dtype, choose_device(target.device), spec)).token_bytes
    # Room for both orders of the longest prompt, and some to spare.
    with target.runtime(prefix_budget=token_bytes * (3 * sizes[-1] + 2048)) as runtime:
        _ask(runtime, "Hello.", [])
        for size in track(sizes, "Timing", enabled=True):
            (example,) = generate(
                "multi-key", 1, size, lambda text: len(runtime.prompts.text_tokens(text)), 0
            )
            tokens = _ask(
                runtime, example.question, example.passages, ratio=ratio, tenant="bench"
            ).prompt_tokens
            rounds = [_round(runtime, example.question, example.passages, ratio) for _ in range(repeats)]
            cases = dict(zip(CASES, zip(*rounds, strict=True), strict=True))
            ttft_ms = {case: median(stats.ttft_ms for stats in runs) for case, runs in cases.items()}
            cached = {case: runs[0].cached_prefix_tokens for case, runs in cases.items()}
            rows.append({"prompt_tokens": tokens, "ttft_ms": ttft_ms, "cached_prefix_tokens": cached})
    if len(set(sizes := [row["prompt_tokens"] for row in rows])) < 2:
        raise RequestError(f"Every length gave a prompt of {sizes[0]} tokens. Give lengths further apart.")
    slopes = {case: linear_regression(sizes, [row["ttft_ms"][case] for row in rows]).slope for case in CASES}
    cells = [[f"{n:,.0f}" for n in (row["prompt_tokens"], *row["ttft_ms"].values())] for row in rows]
    cells.append(["ms a token", *(f"{slope:.3f}" for slope in slopes.values())])
    result = {"ratio": ratio, "lengths": rows, "ms_per_token": slopes}
    return model_report(
        runtime, "median TTFT in ms", result, table(dict.fromkeys(("tokens", *CASES), "{:s}"), cells)
    )
