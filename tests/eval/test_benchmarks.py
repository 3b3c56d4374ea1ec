"""That the speed benchmarks run and count rightly. No test here judges a time."""

import json
from itertools import product
from pathlib import Path

import pytest

from helpers import QUESTION, A, B, counts
from qcfuse import Stats
from qcfuse.engines.embedded import engine
from qcfuse.models.spec import ModelSpec
from qcfuse_eval.bench.baselines import StockTransformers
from qcfuse_eval.bench.shapes import SHAPES, save_random_model
from qcfuse_eval.bench.ttft import describe

ONCE = ["--limit", 1, "--repeats", 1, "--dtype", "float32", "--ratio", 0.2]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _fusion_reports_250_ms(monkeypatch):
    monkeypatch.setattr(Stats, "ttft_ms", property(lambda _: 250.0, lambda *_: None), raising=False)


@pytest.mark.usefixtures("_fusion_reports_250_ms")
def test_ttft_times_both_sides_on_the_same_prompts_and_on_stored_kv(cli, tiny, tmp_path, monkeypatch):
    lengths, prefill = [], StockTransformers.ttft_ms

    def reports_a_second(stock, tokens):
        lengths.append(len(tokens))
        prefill(stock, tokens)
        return 1000.0

    monkeypatch.setattr(StockTransformers, "ttft_ms", reports_a_second)
    status, result, _ = cli("bench", "ttft", "--model", tiny(), *ONCE, "--limit", 2, "--cold", "--json")
    assert (status, [question["chunk_misses"] for question in result["questions"]]) == (0, [0, 0])
    assert lengths[-2:] == [question["prompt_tokens"] for question in result["questions"]]
    assert (result["stock_ms"], result["fused_ms"], result["speedup"]) == (1000, 250, 4)
    assert result["recomputed_tokens"] < result["rows"] < result["prompt_tokens"] / result["best_speedup"]
    # Every token's KV once, and the keys of one of the 4 layers again.
    assert result["bytes_read"] == pytest.approx(result["bytes_needed"] / 0.8 * (1 + 1 / 8), rel=0.01)
    assert list(tmp_path.iterdir()) == []


def test_ttft_tells_fusions_gain_from_the_kernels(cli, tiny, monkeypatch):
    prefilled, extend = [], engine.extend

    def noted(model, kv, tokens, *others):
        prefilled.append(len(tokens))
        return extend(model, kv, tokens, *others)

    monkeypatch.setattr(engine, "extend", noted)
    result = cli("bench", "ttft", "--model", tiny(), *ONCE, "--limit", 1, "--peers", "--json")[1]
    assert prefilled[-1] == result["prompt_tokens"], "no prefix cache helps the full prefill"
    assert min(result["own_ms"], result["products_ms"]) > 0
    assert f"same kernels, takes {result['own_ms']:,.0f} ms" in describe(result)


@pytest.mark.usefixtures("_fusion_reports_250_ms")
@pytest.mark.slow
def test_ttft_sweeps_a_random_shape_under_a_read_cap_with_a_plot_and_a_trace(cli):
    options = ["--shape", "tiny", "--layers", 6, "--ratio", "0.2,0.4", "--context-tokens", "300,900"]
    options += ["--read-rate", "balanced", "--plot", "plot.png", "--trace", "trace.json", "--json"]
    cases = cli("bench", "ttft", *ONCE, *options)[1]["cases"]
    assert [(case["prompt_tokens"] > 900, case["ratio"]) for case in cases] == [
        (long, ratio) for long in (False, True) for ratio in (0.2, 0.4)
    ]
    for case in cases:
        assert (case["compute_ms"], round(case["load_ms"])) == (250, 250)
        assert sum(case["phases_ms"].values()) > 225, "the real clock shows that the reads were held back"
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    names = {event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]}
    assert names > {"probe", "recompute", "layer 5", "read 5", "read keys 3"}


@pytest.mark.parametrize("tier", ["cpu", "device"])
def test_ttft_from_a_tier_reads_no_file(cli, tier):
    output = cli("bench", "ttft", "--shape", "tiny", *ONCE, "--context-tokens", 300, "--tier", tier)[1]
    assert "Median TTFT of 1 questions" in output
    assert "Read 0.0 MB" in output
    assert "another tier" not in output


@pytest.mark.slow
def test_ttft_takes_each_sides_peak_memory(cli):
    peaks = cli("bench", "ttft", "--shape", "tiny", *ONCE, "--memory", "--json")[1]["peak_memory_bytes"]
    assert min(peaks["fused"], peaks["stock"]) > 10**8


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_fusion_serves_every_shape(open_rag, shape, tmp_path, monkeypatch):
    # Attention keeps its whole size. The depth, the MLP and the vocabulary are cut.
    family, _, width, _, heads, kv_heads, _ = SHAPES[shape]
    monkeypatch.setitem(SHAPES, shape, (family, 2, width, 32, heads, kv_heads, 2000))
    rag = open_rag(save_random_model(tmp_path / "model", shape))
    options = {"passages": [A, B], "max_tokens": 1, "top_logprobs": 1}
    answers = [
        rag.ask(QUESTION, **options, **own) for own in ({"ratio": 0.3}, {"ratio": 1}, {"method": "full"})
    ]
    assert [(a.stats.method_used, counts(a)) for a in answers[:2]] == [("qcfuse", (0, 2)), ("qcfuse", (2, 0))]
    assert answers[0].stats.reused_tokens > answers[0].stats.recomputed_tokens > 0
    fused, exact, full = (max(answer.top_logprobs[0].values()) for answer in answers)
    assert fused != exact == pytest.approx(full, abs=1e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_is_accepted_at_its_full_size(shape, tmp_path, monkeypatch):
    monkeypatch.setattr("qcfuse_eval.bench.shapes._save_weights", lambda *_: None)  # Up to 16 GB.
    spec = ModelSpec.find(str(save_random_model(tmp_path, shape)))
    assert (spec.config.num_hidden_layers, spec.context_window) == (SHAPES[shape][1], 65536)


def test_host_counts_one_probe_one_recompute_and_no_work_for_each_passage(cli):
    options = ["bench", "host", "--context-tokens", "600,2400", "--repeats", 1, "--device", "cpu", "--json"]
    cases = cli(*options)[1]["cases"]
    assert [(case["tier"], case["tokens"]) for case in cases] == list(product(("device", "cpu"), (600, 2400)))
    short, long = ({name: own["operations"] for name, own in case["phases"].items()} for case in cases[:2])
    assert short == long and "prefix" not in short and 0 < short["probe"] < short["recompute"]
    assert all(sum(own["waits"] for own in case["phases"].values()) <= 2 for case in cases)


def test_drift_counts_the_hits_of_both_sides_that_find(cli, tiny):
    sides = cli("bench", "drift", "--model", tiny(), "--requests", 20, "--pause", 0, "--json")[1]
    assert [sides[side]["hit_rate"] is None for side in ("with pauses", "back to back", "finding off")] == [
        False,
        False,
        True,
    ]
    assert sides["back to back"]["requests_per_s"] > 0


def test_kernel_is_checked_against_its_peer(cli):
    options = ["--keys", "70,300", "--heads", 4, "--kv-heads", 2, "--head-size", 16, "--peers", "sdpa"]
    cases = cli("bench", "kernel", *options, "--json")[1]["cases"]
    assert [(case["rows"], list(case["ms"])) for case in cases] == [(n, ["qcfuse", "sdpa"]) for n in (21, 90)]


@pytest.mark.slow
def test_scale_keeps_anchors_within_their_budget(cli, tmp_path):
    embedder = save_random_model(tmp_path / "embedder", "tiny")
    options = ["--chunks", 6, "--largest", 100, "--limit", 3, "--embedder", embedder, "--json"]
    result = cli("bench", "scale", *options)[1]
    assert [store["chunks"] for store in result["stores"]] == [6, 60]
    assert all(0 < store["most_anchor_bytes"] <= result["anchor_budget"] for store in result["stores"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ttft", "--shape", "huge"], "no shape 'huge'"),
        (["ttft", "--ratio", "0.2,2"], "A ratio is 2"),
        (["ttft", "--read-rate", "fast"], "--read-rate"),
        (["ttft", "--tier", "tape"], "no tier 'tape'"),
        (["ttft", "--engine", "sglang", "--memory"], "only on the transformers engine"),
        (["ttft", "--trace", "nowhere/t.json"], "Cannot write nowhere"),
        (["ttft", "--shape", "tiny", "--gguf", "absent.gguf"], "llama.cpp"),
        (["kernel", "--heads", 5], "cannot share 8 KV heads"),
        (["kernel", "--peers", "flash"], "no peer 'flash'"),
    ],
)
def test_a_mistake_is_named(cli, arguments, message):
    status, _, errors = cli("bench", *arguments)
    assert status == 2
    assert message in errors
