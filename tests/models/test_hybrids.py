"""What is particular to a model with recurrent layers: its summaries, and all that handles them."""

from dataclasses import dataclass

import pytest
import torch
from safetensors import safe_open

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files
from qcfuse import QueryAttention, RequestError
from qcfuse.fusion.hybrid import select_whole_spans

ASK = {"passages": [A, B, C], "max_tokens": 3, "top_logprobs": 3, "ratio": 0.3}


@pytest.fixture(params=["qwen3.5", "granite-h"])
def hybrid(request, tiny):
    return tiny(request.param)


def test_the_summary_comes_back_from_the_disk_and_from_each_tier(open_rag, hybrid):
    rag = open_rag(hybrid, cpu_budget="1GB", device_budget="1GB")
    first, *later = (rag.ask(QUESTION, **ASK) for _ in range(4))
    assert [answer.stats.tier_hits for answer in later] == [{"disk": 3}, {"cpu": 3}, {"device": 3}]
    for answer in later:
        assert_same_distribution(answer, first)


def test_a_damaged_summary_is_encoded_again(open_rag, hybrid, store):
    with open_rag(hybrid) as rag:
        expected = rag.ask(QUESTION, **ASK)
    with safe_open(file := kv_files(store)[0], "pt") as tensors:
        summary = tensors.get_tensor("summary").numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(summary, summary[::-1]))
    answer = open_rag(hybrid).ask(QUESTION, **ASK)
    assert counts(answer) == (2, 1)
    assert_same_distribution(answer, expected)


def test_a_passage_that_has_lost_its_end_is_computed_since_its_summary_holds_that(open_rag, hybrid):
    rag = open_rag(hybrid)
    rag.precompute([A + " " + B, C + " " + A.upper()])

    def reused(text):
        return rag.ask(f"Read this.\n{text}\n{QUESTION}", context="find", ratio=0, max_tokens=1).stats

    whole, cut = reused(f"{A} {B}"), reused(f"{A} {B[:40]}")
    assert whole.reused_tokens > whole.found_tokens / 2
    assert (cut.found_tokens > 20, cut.reused_tokens) == (True, 0)
    assert cut.fallback_reason == "no whole passage was cached"


def test_a_layer_budget_is_refused(open_rag, hybrid):
    @dataclass(frozen=True)
    class Tapering(QueryAttention):
        def layer_budget(self, context):
            return torch.linspace(1, 0.5, context.layers)

    with pytest.raises(RequestError, match="a hybrid cannot follow"):
        open_rag(hybrid).ask(QUESTION, **ASK, method=Tapering())


def test_the_best_tokens_choose_whole_bodies_and_a_needed_one_is_on_top():
    cached_spans = [range(0, 10), range(20, 30), range(40, 50), range(60, 70)]
    chosen = select_whole_spans(cached_spans, torch.tensor([45, *range(1, 10)]), torch.tensor([15, 61]))
    assert sorted(chosen.tolist()) == [*cached_spans[2], *cached_spans[3]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["latent", "delta-rule", "mamba"])
def test_bench_lookup_makes_a_model_and_fuses_it(cli, kind):
    options = ["--minutes", 0.005, "--limit", 2, "--tokens", 800, "--repeats", 1, "--json"]
    ways = cli("bench", "lookup", kind, *options)[1]["ways"]
    assert (ways["full"]["kl"], ways["full"]["reused"]) == (0, 0)
    assert 0.4 < ways["default"]["reused"] < ways["ratio 0"]["reused"]
