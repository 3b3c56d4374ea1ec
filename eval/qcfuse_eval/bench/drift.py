"""Whether a server that is never idle fills its cache, while its passages come and go."""

import random
from collections import deque
from collections.abc import Iterator
from time import perf_counter, sleep
from typing import Annotated

from typer import Option

from qcfuse.prompt.messages import render_passage
from qcfuse.query import Query
from qcfuse.types import Passage
from qcfuse_eval.bench.harness import Json, Report, Target, model_report
from qcfuse_eval.bench.inputs import corpus_words, random_prose, random_question
from qcfuse_eval.tables import table

_LIVE_PASSAGES, _PASSAGES_PER_PROMPT, _NEW_EVERY = 12, 5, 4
_PASSAGE_CHARACTERS, _QUESTION_CHARACTERS = 600, 50
_PAUSE_EVERY = 20
_SIDES = {"with pauses": "find", "back to back": "find", "finding off": "none"}


def _prompts(count: int) -> Iterator[str]:
    words, draw = corpus_words(), random.Random(0)
    first = (Passage(random_prose(words, draw, _PASSAGE_CHARACTERS)) for _ in range(_LIVE_PASSAGES))
    current = deque(first, _LIVE_PASSAGES)
    for number in range(count):
        if number % _NEW_EVERY == 0:
            current.append(Passage(random_prose(words, draw, _PASSAGE_CHARACTERS)))
        question = random_question(words, draw, _QUESTION_CHARACTERS)
        passages = "".join(map(render_passage, draw.sample(current, _PASSAGES_PER_PROMPT)))
        yield f"{passages}Question: {question}?"


def measure(
    target: Target,
    requests: Annotated[int, Option(min=1, help="On each side.")] = 120,
    pause: Annotated[float, Option(min=0, help=f"Seconds of quiet after every {_PAUSE_EVERY} requests.")] = 3,
) -> Report:
    """Each side starts with an empty store, and learns the passages from the traffic."""
    sides: Json = {}
    for side, context in _SIDES.items():
        with target.runtime() as runtime:
            runtime.engine.warm_up()
            started, hits, misses = perf_counter(), 0, 0
            for number, text in enumerate(_prompts(requests), 1):
                query = Query.of(text, context=context, max_tokens=1, on_miss="background")
                stats = runtime.generate(query).finish().stats
                hits, misses = hits + stats.chunk_hits, misses + stats.chunk_misses
                sleep(pause * (side == "with pauses" and number % _PAUSE_EVERY == 0))
            rate = None if side == "with pauses" else requests / (perf_counter() - started)
            sides[side] = {
                "hit_rate": hits / (hits + misses) if hits + misses else None,
                "requests_per_s": rate,
            }
    columns = {"": "{}", "chunk hit rate": "{:.2f}", "requests a second": "{:.2f}"}
    rows = [(side, *figures.values()) for side, figures in sides.items()]
    return model_report(
        runtime, f"{requests} requests, with a new passage in every fourth", sides, table(columns, rows)
    )
