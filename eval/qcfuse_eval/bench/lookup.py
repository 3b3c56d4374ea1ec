"""Fusion on a tiny model that has been trained to use its context, for designs with no small real model."""

import random
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median
from typing import Annotated, Any

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.monitoring.divergence import compare
from qcfuse.query import Query
from qcfuse.runtime import Runtime
from qcfuse_eval.bench import lookup_task
from qcfuse_eval.bench.harness import Report, Target, report
from qcfuse_eval.report import table

_WAYS: dict[str, dict[str, Any]] = {"full": {"method": "full"}, "default": {}, "ratio 0": {"ratio": 0}}
_TIMED_PASSAGE_WORDS = 200


def scores(runtime: Runtime, questions: int) -> dict[str, dict[str, float]]:
    """For each way: the share of right answers to each kind of question, and the KL from full prefill."""
    draw, found = random.Random(1), defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    for number in range(questions):
        passages, answers = lookup_task.make_up(draw, lookup_task.PASSAGES, lookup_task.PASSAGE_WORDS)
        key = (
            lookup_task.LATEST
            if number % 2
            else draw.choice([own for own in answers if own != lookup_task.LATEST])
        )
        wanted, logprobs = runtime.prompts.text_tokens(answers[key]), {}
        for way, asked in _WAYS.items():
            stream = runtime.generate(Query.of(key, passages=passages, max_tokens=1, scored=wanted, **asked))
            right, logprobs[way] = stream.finish().token_ids == [*wanted], stream.scored
            assert stream.scored is not None and logprobs["full"] is not None
            for name in ("right", "latest" if number % 2 else "keys"):
                found[way][name].append(right)
            found[way]["kl"].append(compare(logprobs["full"], stream.scored).divergence)
            found[way]["reused"].append((stats := stream.stats()).reused_tokens / stats.context_tokens)
    return {way: {name: fmean(values) for name, values in own.items()} for way, own in found.items()}


def times(runtime: Runtime, tokens: int, repeats: int) -> dict[str, float]:
    """The median TTFT of each way, which take turns."""
    passages, answers = lookup_task.make_up(
        random.Random(2), tokens // _TIMED_PASSAGE_WORDS, _TIMED_PASSAGE_WORDS
    )
    found = defaultdict(list)
    for _ in range(repeats + 1):
        for way, asked in _WAYS.items():
            answer = runtime.generate(
                Query.of(min(answers), passages=passages, max_tokens=1, **asked)
            ).finish()
            found[way].append(answer.stats.ttft_ms)
    return {way: median(own[1:]) for way, own in found.items()}


def measure(
    kind: Annotated[str, Argument(metavar="KIND", help="latent, delta-rule or mamba.")],
    scratch: Path,
    keep: Annotated[
        Path | None, Option(metavar="FOLDER", help="Keep the model here, or use the one that is.")
    ] = None,
    minutes: Annotated[float, Option(min=0, help="The most processor time to train for.")] = 45,
    limit: options.Limit = 200,
    tokens: Annotated[int, Option(min=200, max=4800, help="Of the prompt that is timed.")] = 4000,
    repeats: Annotated[int, Option(min=1)] = 9,
) -> Report:
    folder = keep or scratch / "model"
    if not (folder / "config.json").exists():
        lookup_task.train(options.one_of(lookup_task.KINDS, kind, "kind"), folder, minutes)
    with Target(str(folder), "cpu", "float32").runtime() as runtime:
        found, ttft_ms = scores(runtime, limit), times(runtime, tokens, repeats)
    ways = {
        way: {**own, "ttft_ms": ttft_ms[way], "speedup": ttft_ms["full"] / ttft_ms[way]}
        for way, own in found.items()
    }
    columns = {"": "{}"} | dict.fromkeys(("right", "keys", "latest", "reused"), "{:.1%}")
    columns |= {"KL": "{:.4f}", "TTFT ms": "{:.0f}", "speed-up": "{:.2f}x"}
    names = ("right", "keys", "latest", "reused", "kl", "ttft_ms", "speedup")
    rows = table(columns, [(way, *map(own.get, names)) for way, own in ways.items()])
    return report(
        runtime, f"{kind}, {limit} questions, timed at {tokens:,} tokens", {"kind": kind, "ways": ways}, rows
    )
