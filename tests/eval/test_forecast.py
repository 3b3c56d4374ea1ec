"""Forecasts of time on a GPU that is not at hand."""

import json

import numpy as np
import pytest
from transformers import LlamaConfig

from eval.test_estimate import traffic
from qcfuse_eval.bench.rate import LoadResult, highest_rate
from qcfuse_eval.estimating.forecast import Queue


@pytest.fixture
def llama_8b(tmp_path):
    """Only its config."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    config = LlamaConfig(**sizes, max_position_embeddings=131072, architectures=["LlamaForCausalLM"])
    config.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.mark.parametrize(("tokens", "full_ms", "fused_ms"), [(3000, 93.1, 41.6), (10_000, 336.8, 91.3)])
def test_a_plan_for_an_h100_is_near_what_was_measured_on_one(cli, llama_8b, tokens, full_ms, fused_ms):
    plan = cli("plan", "--model", llama_8b, "--gpu", "H100", "--tokens", tokens, "--ratios", 0.1, "--json")[1]
    (on_device,) = (row["ttft_ms"] for row in plan["fused"] if row["tier"] == "device")
    assert (plan["full_ms"], on_device) == pytest.approx((full_ms, fused_ms), rel=0.3)
    assert (plan["dtype"], plan["measured"], plan["host_ms"] > 0) == ("bfloat16", "", True)


def test_a_plan_for_a_card_has_the_ratio_that_would_be_served(cli, llama_8b):
    plans = [
        cli("plan", "--model", llama_8b, "--gpu", card, "--json")[1] for card in ("h200", "h100", "a100")
    ]
    assert {row["ratio"] for plan in plans for row in plan["fused"]} == {0.3}
    assert plans[0]["full_ms"] < plans[1]["full_ms"] < plans[2]["full_ms"]
    assert "a forecast for one L40S" in cli("plan", "--model", llama_8b, "--gpu", "l40s")[1]
    assert "There is no GPU 'tpu'" in cli("plan", "--model", llama_8b, "--gpu", "tpu")[2]


def test_a_request_waits_for_those_before_it():
    arrivals, seconds, rows = np.array([0.0, 1, 1.5, 10]), np.array([2.0, 1, 1, 1]), np.full(4, 10.0)
    assert Queue(seconds, rows, batch_rows=10).ttft_s(arrivals).tolist() == [2, 2, 2.5, 1]
    assert Queue(seconds, rows, batch_rows=20).ttft_s(arrivals).tolist() == [2, 3, 2.5, 1]
    assert Queue(seconds, rows, batch_rows=15).ttft_s(arrivals).tolist() == [2, 2.5, 2.5, 1]


def test_the_highest_rate_is_that_of_queueing_theory():
    """With random service, 99% are done within ln(100) / (capacity - rate)."""
    prefills = np.random.default_rng(1).exponential(0.1, 50_000)
    queue = Queue(prefills, np.ones(50_000), batch_rows=1)
    assert queue.max_rate(0 * prefills, 1.0) == pytest.approx(10 - np.log(100), rel=0.1)
    assert queue.max_rate(0 * prefills, 0.01) == 0


@pytest.mark.parametrize("first", [1, 8])
def test_the_load_test_finds_the_rate_at_the_bound_from_either_side(first):
    highest, loads = highest_rate(lambda rate: LoadResult(rate, rate, rate / 4, rate / 2), first, bound_s=1.5)
    assert (highest, len(loads)) == (pytest.approx(3), 6 if first == 1 else 5)


def test_the_load_test_counts_only_what_a_server_completes():
    assert highest_rate(lambda rate: LoadResult(rate, min(rate, 2), 0.1, 0.2), 2, bound_s=1)[0] == 2
    assert highest_rate(lambda rate: LoadResult(rate, rate, 5, 9), 2, bound_s=1)[0] == 0


def test_an_estimate_forecasts_both_sides(cli, tiny, tmp_path):
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, traffic(20))))
    command = ["estimate", log, "--model", tiny(), "--gpu", "a100"]
    found = cli(*command, "--json")[1]["forecast"]
    for side in (found["prefix"], found["fused"]):
        assert 0 < side["median_ttft_ms"] <= side["p99_ttft_ms"] < found["ttft_bound_ms"]
        assert side["most_requests_per_s"] > 1
    assert "This is a forecast for one A100" in cli(*command)[1]


def test_fewer_tokens_do_not_pay_on_a_card_that_is_no_sooner_for_it(cli, tiny, tmp_path):
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, traffic(100))))
    command = ["estimate", log, "--model", tiny(), "--json"]
    in_tokens, on_a_card = cli(*command)[1], cli(*command, "--gpu", "h100")[1]
    assert (in_tokens["pays"], on_a_card["pays"]) == (True, False)
    assert on_a_card["forecast"]["time_gain"] == pytest.approx(1, abs=0.05)
    assert on_a_card["verdict"].startswith("Fusion will not pay on one H100")
