"""SGLang with settings of each test's own.

Starting it is most of the cost, so each start tries another family of model too.
"""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from helpers import (
    PLUGIN,
    QUESTION,
    SMALL_MODEL,
    A,
    B,
    C,
    assert_same_distribution,
    counts,
    fit_correction,
    flip_last_byte,
    kv_files,
)
from preloaded import preloaded
from qcfuse import EngineError, QCFuse, RequestError
from qcfuse.store.folder import Settings
from qcfuse_eval.data.datasets import sample_examples
from servers import assert_agrees, connected, eventually, sglang_worker

pytestmark = pytest.mark.sglang

ASK = {"max_tokens": 6, "top_logprobs": 3}


def test_a_real_model_selects_and_answers_as_on_the_embedded_engine(open_rag, tmp_path):
    reference = open_rag(SMALL_MODEL)
    with sglang_worker(tmp_path / "worker", model=SMALL_MODEL) as worker, connected(worker, tmp_path) as rag:
        for example in sample_examples()[:3]:
            options = {"passages": example.passages[:3], **ASK}
            assert_agrees(rag.ask(example.question, **options), reference.ask(example.question, **options))


def test_it_agrees_across_tensor_parallel_ranks(open_rag, tiny, tmp_path):
    model = tiny("qwen2-yarn")
    with open_rag(model, store=tmp_path / "ranks") as first:
        fit_correction(first._runtime, [[A, B, C]] * 9, ratio=0.2)
    for name in ("store", "client"):
        shutil.copytree(tmp_path / "ranks", tmp_path / name)
    reference, examples = open_rag(model), sample_examples()[:4]
    assert reference._runtime.profile.correction
    environment = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "OMP_NUM_THREADS": "1"}
    with (
        sglang_worker(tmp_path / "ranks", "--tp-size", 2, model=model, **environment) as ranks,
        connected(ranks, tmp_path) as rag,
    ):
        for example in examples:
            options = {"passages": example.passages, **ASK}
            assert_agrees(rag.ask(example.question, **options), reference.ask(example.question, **options))
        for example in examples:
            rag.forget(example.passages)
        assert kv_files(ranks.store) == []

        # One rank alone loses its shard, and then one finds its shard damaged in the middle of a pass.
        expected = rag.ask(QUESTION, passages=[A, B], **ASK)
        assert len(kv_files(ranks.store)) == 4
        for damage in (lambda path: path.unlink(), flip_last_byte):
            damage(kv_files(ranks.store)[0])
            answer = rag.ask(QUESTION, passages=[A, B], **ASK)
            assert counts(answer) == (1, 1)
            assert_agrees(answer, expected)


def test_a_retracted_request_keeps_its_answer(open_rag, tiny, tmp_path):
    model, orders = tiny("mistral"), [[A, B, C], [C, B, A], [B, C, A]]
    # The system prompt spans several prefill chunks.
    options = {"max_tokens": 60, "top_logprobs": 3, "system": C * 3}
    arguments = ["--chunked-prefill-size", 32, "--enable-mixed-chunk", "--page-size", 16, "--enable-metrics"]
    retracting = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "11"}
    with (
        sglang_worker(tmp_path / "worker", *arguments, model=model, **retracting) as worker,
        connected(worker, tmp_path) as rag,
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
    with preloaded():
        ours, theirs = (
            cli("eval", "multi-value", *options, "--engine", e)[1]["multi-value"]
            for e in ("sglang", "transformers")
        )
    for name in ("typical_kl", "median_kl", "same", "recomputed_tokens"):
        assert [line[name] for line in ours] == [pytest.approx(line[name], rel=1e-2) for line in theirs]


def test_a_worker_without_the_plugin_is_refused(tiny, tmp_path):
    with (
        sglang_worker(tmp_path / "bare", model=tiny(), SGLANG_PLUGINS="qcfuse-cpu") as bare,
        pytest.raises(EngineError, match="without the QCFuse plugin"),
    ):
        QCFuse(tiny(), tmp_path / "client", engine="sglang", sglang_url=bare.url)
    with pytest.raises(EngineError, match="does not answer"), connected(bare, tmp_path):
        pass


def test_an_sglang_that_we_start_takes_our_settings_and_ends_with_us(
    open_rag, tiny, tmp_path, docs, monkeypatch
):
    """The one start that is not a fork: every process begins as it does for a user."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    options = {"cpu_budget": "10MB", "device_budget": "10MB", "sglang_args": ["--admin-api-key", "admin"]}
    rag = open_rag(tiny("qwen3"), engine="sglang", kv_dtype="int4", **options)
    reference = open_rag(tiny("qwen3"), store=tmp_path / "own", kv_dtype="int4")
    assert rag.add(docs).encoded == reference.add(docs).encoded == 3
    for options in ({}, {"passages": [A * 9, B * 9, C]}):
        assert_agrees(rag.ask(QUESTION, **ASK, **options), reference.ask(QUESTION, **ASK, **options))
    eventually(lambda: rag.ask(QUESTION, **ASK).stats.tier_hits == {"device": 3})
    assert_agrees(rag.ask(QUESTION, **ASK), reference.ask(QUESTION, **ASK))

    url = rag._runtime.engine._url
    update = {"json": {"new_version": "2"}, "headers": {"Authorization": "Bearer admin"}}
    httpx.post(f"{url}/update_weight_version", **update).raise_for_status()
    assert "weights were updated" in rag.ask(QUESTION, **ASK).stats.fallback_reason
    rag.close()
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{url}/health")


def test_saecache_keeps_through_a_scan_what_lru_would_evict(open_rag, tiny, tmp_path):
    model, pool = tiny("llama3"), 1500
    reference = open_rag(model)
    tiers = Settings(cpu_budget=10**7, device_budget=10**7)
    arguments = ["--radix-eviction-policy", "saecache", "--max-total-tokens", pool, "--enable-metrics"]
    with (
        sglang_worker(tmp_path / "worker", *arguments, model=model, settings=tiers) as worker,
        connected(worker, tmp_path) as rag,
    ):

        def ask(question, **options):
            answer = rag.ask(question, **options, **ASK)
            assert_same_distribution(answer, reference.ask(question, **options, **ASK), tolerance=5e-3)
            return answer.stats

        options = {"passages": [A * 9, B * 9, C], **ASK}
        assert_agrees(rag.ask(QUESTION, **options), reference.ask(QUESTION, **options))
        for number in range(4):  # One system prompt comes back, between scans.
            returns = [ask(QUESTION, passages=[A, B], system=C * 3) for _ in range(3)]
            scan = [ask(f"{number} {n} {A * 3}", passages=[]) for n in range(24)]
            new = sum(stats.prompt_tokens - stats.cached_prefix_tokens for stats in scan)
            assert new > pool, "so LRU would keep nothing from before it"
        assert returns[0].cached_prefix_tokens > 100
        assert returns[-1].tier_hits == {"device": 2}
        with pytest.raises(RequestError, match="only on the transformers engine"):
            rag.ask(QUESTION, passages=[A], kv_budget=100)
        eventually(lambda: worker.slots_in_use() == 0)
