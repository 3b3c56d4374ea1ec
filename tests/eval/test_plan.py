"""`qcfuse plan` and `qcfuse bench prefix`. What they predict or measure in time is left to benchmarks."""

import json

import pytest

from helpers import QUESTION, A, B, C, fit_correction, kv_files, stock_model
from tiny import save_model

GIVEN = ["--tflops", 150, "--read-rate", "2GB/s", "--copy-rate", "20GB", "--json"]


@pytest.fixture
def llama_8b(tmp_path):
    """A config, and nothing else."""
    shape = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **shape, **heads}))
    return ["plan", "--model", tmp_path, "--dtype", "bfloat16", "--tokens", 8192]


def test_sizes_come_from_the_config_alone(cli, llama_8b):
    _, plan, _ = cli(*llama_8b, "--memory", "80GB", *GIVEN)
    assert (plan["kv_bytes_per_token"], plan["kv_bytes"]) == (128 << 10, 1 << 30)
    assert (plan["weight_bytes"], plan["requests_that_fit"]) == (pytest.approx(16.06e9, rel=1e-3), 59)
    assert cli(*llama_8b, "--kv-dtype", "int8", *GIVEN)[1]["kv_bytes"] == (1 << 30) * 17 // 32


def test_all_experts_take_memory_and_only_a_rows_own_take_time(cli, llama_8b, tmp_path):
    dense = cli(*llama_8b, *GIVEN)[1]
    config = json.loads((tmp_path / "config.json").read_text())

    def plan(**changes):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return cli(*llama_8b, *GIVEN)[1]

    assert plan(model_type="mixtral", vocab_size=32000)["weight_bytes"] == pytest.approx(2 * 46.7e9, rel=1e-3)
    halves = plan(model_type="mixtral", intermediate_size=14336 // 2)
    assert halves["full_ms"] == pytest.approx(dense["full_ms"], rel=1e-3)
    # Of 8,192 rows, the first half see 2,048 keys on average, and the rest 4,096 rather than 6,144.
    saved_ms = dense["full_ms"] - plan(model_type="mistral", sliding_window=4096)["full_ms"]
    assert saved_ms == pytest.approx(32 * 4096 * 2048 * 4 * 4096 / 150e9, rel=0.03)


def test_no_device_is_quick_enough_to_beat_the_hosts_floor(cli, llama_8b):
    plan = cli(*llama_8b, *GIVEN, "--tflops", 1e9)[1]
    on_device = [row for row in plan["fused"] if row["tier"] == "device"]
    assert [row["ttft_ms"] for row in on_device] == [pytest.approx(plan["host_ms"], rel=0.01)] * 3
    assert not any(row["pays"] for row in on_device)


def test_it_says_when_a_slow_tier_or_a_high_ratio_does_not_pay(cli, llama_8b):
    options = [*llama_8b, "--ratios", "0.2,1", *GIVEN[:-1], "--read-rate", "500MB"]
    rows = {(row["ratio"], row["tier"]): row for row in cli(*options, "--json")[1]["fused"]}
    assert [key for key, row in rows.items() if row["pays"]] == [(0.2, "cpu"), (0.2, "device")]
    assert (rows[0.2, "disk"]["bound_by"], rows[0.2, "cpu"]["bound_by"]) == ("reads", "compute")
    assert rows[0.2, "disk"]["ttft_ms"] == pytest.approx(1000 * 2**30 / 500e6, rel=0.05)
    assert cli(*options)[1].count("does not pay") == 4


@pytest.mark.parametrize(
    ("family", "kv_dtype"),
    [
        *(("llama", kv_dtype) for kv_dtype in ("float32", "float16", "int8", "int4")),
        *((design, "auto") for design in ("deepseek", "qwen3.5", "granite-h", "gemma4")),
    ],
)
def test_its_bytes_match_a_real_store(cli, open_rag, tiny, store, family, kv_dtype):
    rag = open_rag(tiny(family), kv_dtype=kv_dtype)
    passages = [text * times for text in (A, B, C) for times in (3, 5, 8)]
    tokens = rag.ask(QUESTION, passages=passages, ratio=0.3, max_tokens=1).stats.context_tokens
    _, plan, _ = cli(
        "plan", "--store", store, "--corpus-tokens", tokens, "--chunk-tokens", tokens // 9, *GIVEN
    )
    assert plan["store_bytes"] == pytest.approx(
        sum(path.stat().st_size for path in kv_files(store)), rel=0.05
    )
    assert plan["anchor_bytes"] == pytest.approx(rag._runtime.engine.chunks.cache.anchor_bytes, rel=0.05)
    assert plan["weight_bytes"] == pytest.approx(4 * stock_model(tiny(family)).num_parameters(), rel=0.01)


def test_it_counts_the_anchors_of_a_ranker_that_reads_past_the_critical_layer(cli, open_rag, tmp_path, store):
    rag = open_rag(model := save_model(tmp_path / "deep", num_hidden_layers=14))
    fit_correction(rag._runtime, [[A, B], [B, C]], ratio=0.125)
    rag.close()
    rag, passages = open_rag(model), [text * 5 for text in (A, B, C)]
    tokens = rag.ask(QUESTION, passages=passages, max_tokens=1).stats.context_tokens
    _, plan, _ = cli(
        "plan", "--store", store, "--corpus-tokens", tokens, "--chunk-tokens", tokens // 3, *GIVEN
    )
    assert (plan["critical_layer"], plan["probe_depth"]) == (7, 8)
    assert plan["anchor_bytes"] == pytest.approx(rag._runtime.engine.chunks.cache.anchor_bytes, rel=0.05)


@pytest.mark.parametrize("family", ["qwen3-moe", "gemma3"])
def test_it_measures_what_is_not_given_and_leaves_no_file(cli, tiny, tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    status, plan, _ = cli("plan", "--model", tiny(family), "--kv-dtype", "int8", "--json")
    assert (status, plan["measured"], list(tmp_path.iterdir())) == (0, "compute, disk, cpu", [])
    assert all(row["ttft_ms"] > 0 for row in plan["fused"])


@pytest.mark.parametrize(
    "mistake",
    [
        ["plan", "--read-rate", "0"],
        ["plan", "--memory", "lots"],
        ["plan", "--tflops", "0"],
        ["bench", "prefix", "--lengths", "512"],
    ],
)
def test_a_mistake_is_named(cli, mistake):
    status, _, errors = cli(*mistake)
    assert (status, mistake[-2] in errors) == (2, True)


def test_bench_prefix_hits_the_cache_only_in_the_same_order(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["bench", "prefix", "--model", tiny(), "--lengths", "600,1200", "--repeats", 1]
    _, result, _ = cli(*options, "--json")
    assert len(result["ms_per_token"]) == 4
    for row in result["lengths"]:
        cold, same, reordered, _ = row["cached_prefix_tokens"].values()
        assert (cold, same > row["prompt_tokens"] - 60, reordered < 80) == (0, True, True)
    assert "ms a token" in cli(*options)[1]
