"""What shadow mode costs the callers of SGLang's own server, and whether it changes their answers."""

import json
import random
import time
from collections.abc import Sequence
from operator import eq
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import httpx
from typer import Option

from qcfuse import cli_options as options
from qcfuse.models.spec import choose_device
from qcfuse.monitoring import metrics
from qcfuse.prompt.messages import render_passage
from qcfuse_eval.bench.harness import Report, Target
from qcfuse_eval.bench.servers import PLUGIN_OFF, PLUGIN_ON, SGLangArguments, alternating_order, sglang_server
from qcfuse_eval.data.datasets import load_or_sample
from qcfuse_eval.machine import hardware

_PASSAGES, _PASSAGES_PER_PROMPT = 24, 5


def _stream(http: httpx.Client, text: str, max_tokens: int) -> tuple[float, list[int]]:
    """Stream one answer. Returns the time to its first token in ms, and its tokens."""
    body = {"text": text, "stream": True, "sampling_params": {"temperature": 0, "max_new_tokens": max_tokens}}
    started = time.perf_counter()
    with http.stream("POST", "/generate", json=body) as reply:
        lines = reply.raise_for_status().iter_lines()
        events = [(time.perf_counter(), line) for line in lines if line.startswith("data: {")]
    return 1000 * (events[0][0] - started), json.loads(events[-1][1].removeprefix("data: "))["output_ids"]


def _ask_all(
    http: httpx.Client, prompts: Sequence[str], max_tokens: int, pause_s: float
) -> list[tuple[float, list[int]]]:
    pauses, replies = random.Random(0), []
    for prompt in prompts:
        replies.append(_stream(http, prompt, max_tokens))
        time.sleep(2 * pause_s * pauses.random())
    return replies


def measure(
    target: Target,
    scratch: Path,
    sglang_args: SGLangArguments = None,
    data: options.Data = None,
    limit: options.Limit = 64,
    share: Annotated[float, Option(min=0.001, max=1, help="Of the requests, those to shadow.")] = 0.05,
    pause: Annotated[float, Option(min=0, help="The mean seconds between an answer and a request.")] = 0.4,
    rounds: Annotated[int, Option(min=1, help="Starts of SGLang for each side.")] = 2,
    max_tokens: options.MaxTokens = 8,
) -> Report:
    """Each start has an empty store, so its callers also bear the learning and encoding of the passages."""
    examples, draw = load_or_sample(data), random.Random(0)
    passages = list(dict.fromkeys(render_passage(p) for example in examples for p in example.passages))[
        :_PASSAGES
    ]
    prompts = [
        "".join(draw.sample(passages, min(len(passages), _PASSAGES_PER_PROMPT)))
        + draw.choice(examples).question
        for _ in range(limit)
    ]
    sides = {"plain": PLUGIN_OFF, "shadow": PLUGIN_ON | {"QCFUSE_SHADOW": str(share)}}
    replies: dict[str, list[tuple[float, list[int]]]] = {side: [] for side in sides}
    arguments, shadowed = ["--enable-metrics", *(sglang_args or ())], 0
    for number, side in alternating_order(list(sides), rounds):
        with sglang_server(target, scratch / f"{side}-{number}", sides[side], arguments) as http:
            replies[side] += _ask_all(http, prompts, max_tokens, pause)
            shadowed += metrics.summarise(http.get("/metrics").text)["shadowed"]
    ttft_ms = {side: median(ms for ms, _ in timed) for side, timed in replies.items()}
    late_ms = {
        side: median(ms for index, (ms, _) in enumerate(timed) if index % limit >= limit // 2)
        for side, timed in replies.items()
    }
    result: dict[str, Any] = {
        "model": target.model,
        "hardware": hardware(choose_device(target.device)),
        "answers": len(replies["plain"]),
        "same_answers": sum(map(eq, *([answer for _, answer in timed] for timed in replies.values()))),
        "shadowed": shadowed,
        "median_ttft_ms": ttft_ms,
        "ratio": ttft_ms["shadow"] / ttft_ms["plain"],
        "second_half_ratio": late_ms["shadow"] / late_ms["plain"],
    }
    return Report(
        result,
        f"{target.model} on {result['hardware']}\n\n"
        f"In shadow mode, {result['same_answers']} of {result['answers']} answers were those of plain "
        f"SGLang, and {shadowed} requests were shadowed.\nThe median TTFT was {ttft_ms['shadow']:,.0f} ms "
        f"against {ttft_ms['plain']:,.0f}, which is {result['ratio']:.3f} times as long. In the second "
        f"half of each run, with most passages learned, it was {result['second_half_ratio']:.3f} times.",
    )
