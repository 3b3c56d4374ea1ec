"""`qcfuse serve` as a user starts it: a real model, the planner on, and misses left to the background."""

from dataclasses import replace

import httpx
import pytest

from helpers import SMALL_MODEL
from qcfuse_eval.bench.harness import documents, user_message
from qcfuse_eval.bench.servers import local_service
from qcfuse_eval.data.datasets import sample_examples
from servers import eventually


@pytest.mark.slow
def test_a_miss_is_prefilled_and_then_the_planner_fuses_it(store):
    example = replace(first := sample_examples()[0], passages=first.passages[:3])
    with local_service(["--store", store, "--model", SMALL_MODEL]) as url:

        def ask(order):
            body = {
                "messages": [user_message(example.question)],
                "documents": documents(example)[::order],
                "max_tokens": 1,
            }
            reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=120).raise_for_status().json()
            return reply["qcfuse"]["stats"]

        missed = ask(1)
        eventually(lambda: len(list(store.glob("kv/*/*.safetensors"))) == len(example.passages), 120)
        fused = ask(-1)
    assert (missed["method_used"], missed["chunk_misses"]) == ("full", len(example.passages))
    assert (fused["method_used"], fused["plan"]["loaded"]) == ("qcfuse", len(example.passages))
    assert fused["reused_tokens"] + fused["look_alike_tokens"] > 0.69 * fused["context_tokens"]
