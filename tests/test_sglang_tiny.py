"""SGLang on tiny models, each started with settings of its own."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from helpers import PLUGIN, QUESTION, A, B, C, assert_same_distribution
from qcfuse import EngineError, QCFuse, RequestError
from qcfuse.engines.sglang.support import check_arguments
from servers import assert_agrees, connected, eventually, sglang_worker

pytestmark = pytest.mark.slow

ASK = {"max_tokens": 6, "top_logprobs": 3}


def test_a_retracted_request_keeps_its_answer(open_rag, tiny, tmp_path):
    model, orders = tiny("mistral"), [[A, B, C], [C, B, A], [B, C, A]]
    # The system prompt spans several prefill chunks.
    options = {"max_tokens": 60, "top_logprobs": 3, "system": C * 3}
    arguments = ["--chunked-prefill-size", 32, "--enable-mixed-chunk", "--page-size", 16, "--enable-metrics"]
    retracting = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "11"}
    with (
        sglang_worker(tmp_path / "worker", *arguments, model=model, **retracting) as worker,
        connected(worker, tmp_path, model) as rag,
        ThreadPoolExecutor(3) as pool,
    ):
        answers = list(pool.map(lambda order: rag.ask(QUESTION, passages=order, **options), orders))
        metrics = httpx.get(f"{worker.url}/metrics", follow_redirects=True).text
        assert float(re.search(r"num_retracted_requests_total\{.*} (\S+)", metrics)[1]) > 0
        eventually(lambda: worker.slots_in_use() == 0)
    for answer, order in zip(answers, orders, strict=True):
        assert_agrees(answer, open_rag(model).ask(QUESTION, passages=order, **options))


def test_eval_gives_the_same_figures_on_both_engines(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    options = [
        "--model",
        tiny(),
        "--dtype",
        "float32",
        "--plugin",
        PLUGIN,
        "--methods",
        "qcfuse,cacheblend,shortest",
    ]
    options += ["--limit", 2, "--context-tokens", 300, "--max-tokens", 3, "--out", tmp_path, "--json"]
    ours, theirs = (
        cli("eval", "multi-value", *options, "--engine", e)[1]["multi-value"]
        for e in ("sglang", "transformers")
    )
    for name in ("kl", "same", "recomputed_tokens"):
        assert [line[name] for line in ours] == [pytest.approx(line[name], rel=1e-2) for line in theirs]


def test_a_worker_without_the_plugin_is_refused(tiny, tmp_path):
    with (
        sglang_worker(tmp_path / "bare", model=tiny(), SGLANG_PLUGINS="qcfuse-cpu") as bare,
        pytest.raises(EngineError, match="without the QCFuse plugin"),
    ):
        QCFuse(tiny(), tmp_path / "client", engine="sglang", sglang_url=bare.url)
    with pytest.raises(EngineError, match="does not answer"), connected(bare, tmp_path, tiny()):
        pass


@pytest.mark.parametrize("family", ["llama3", "qwen2-yarn", "qwen3"])
def test_each_family_agrees_in_an_sglang_that_we_start(open_rag, tiny, family, tmp_path, docs, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    stored = {"kv_dtype": "int8" if family == "qwen3" else "auto"}
    rag = open_rag(tiny(family), engine="sglang", cpu_budget="10MB", device_budget="10MB", **stored)
    reference = open_rag(tiny(family), store=tmp_path / "own", **stored)
    assert rag.add(docs).encoded == reference.add(docs).encoded == 3
    for options in ({}, {"passages": [A * 9, B * 9, C]}):
        assert_agrees(rag.ask(QUESTION, **ASK, **options), reference.ask(QUESTION, **ASK, **options))
    eventually(lambda: rag.ask(QUESTION, **ASK).stats.tier_hits == {"device": 3})
    assert_agrees(rag.ask(QUESTION, **ASK), reference.ask(QUESTION, **ASK))

    url = rag._runtime.engine._url
    httpx.post(f"{url}/update_weight_version", json={"new_version": "2"}).raise_for_status()
    assert "weights were updated" in rag.ask(QUESTION, **ASK).stats.fallback_reason
    rag.close()
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{url}/health")


@pytest.mark.parametrize(
    "argument",
    [
        ["--speculative-algorithm", "NGRAM"],
        ["--enable-lora"],
        ["--pp-size", "2"],
        ["--kv-cache-dtype", "fp8_e5m2"],
        ["--enable-hierarchical-cache"],
    ],
    ids=lambda argument: argument[0],
)
def test_other_features_are_refused_by_name(tiny, argument):
    from sglang.srt.server_args import prepare_server_args

    check_arguments(prepare_server_args(["--model-path", str(tiny())]))
    with pytest.raises(EngineError, match=argument[0]):
        check_arguments(prepare_server_args(["--model-path", str(tiny()), *argument]))


def test_saecache_evicts_under_pressure_and_answers_as_lru_does(tiny, tmp_path):
    def chat(policy):
        arguments = ["--radix-eviction-policy", policy, "--max-total-tokens", 1500, "--enable-metrics"]
        with (
            sglang_worker(tmp_path / policy, *arguments, model=tiny()) as worker,
            connected(worker, tmp_path / f"{policy}-client", tiny()) as rag,
        ):
            answers = []
            for number in range(4):  # One system prompt comes back, between scans larger than the pool.
                answers += [rag.ask(QUESTION, passages=[A, B], system=C * 3, **ASK) for _ in range(3)]
                answers += [rag.ask(f"{number} {n} {A * 3}", passages=[], **ASK) for n in range(24)]
            with pytest.raises(RequestError, match="only on the transformers engine"):
                rag.ask(QUESTION, passages=[A], kv_budget=100)
            eventually(lambda: worker.slots_in_use() == 0)
        return answers

    ours, lru = chat("saecache"), chat("lru")
    for answer, expected in zip(ours, lru, strict=True):
        assert_same_distribution(answer, expected, tolerance=5e-3)
    last_return = 3 * (3 + 24)
    assert lru[last_return].stats.cached_prefix_tokens < 16
    assert ours[last_return].stats.cached_prefix_tokens > 100
