"""The plugin in real SGLang, against the embedded engine and against SGLang's own prefill."""

import json
import os
import shutil
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import openai
import pytest
import torch

from helpers import PLUGIN, QUESTION, A, B, C, assert_same_distribution, counts, flip_last_byte, kv_files_of
from qcfuse import EngineError, QCFuse, QueryAttention, RequestError, Selector
from qcfuse.fusion.registry import resolve_method
from qcfuse.prompt.messages import as_sources
from qcfuse.query import Query, as_messages
from qcfuse_eval.data.datasets import sample_examples
from servers import assert_agrees, connected, eventually, router, service_with_keys, sglang_worker

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("worker")]

ASK = {"max_tokens": 6, "top_logprobs": 3}
FUSE = {**ASK, "ratio": 0.3}
"""The sample corpus has look-alikes, which a request with no ratio would prefill."""
PLAIN = list(range(500, 540))


@pytest.fixture(scope="module")
def embedded_store(tmp_path_factory):
    return tmp_path_factory.mktemp("embedded")


@pytest.fixture(scope="module")
def embedded(tiny, embedded_store):
    with QCFuse(tiny(), embedded_store, device="cpu", dtype="float32") as rag:
        yield rag


@pytest.fixture(scope="module")
def expected(embedded):
    """Ten questions of the sample corpus, with the embedded engine's answers."""
    return [(e, embedded.ask(e.question, passages=e.passages, **FUSE)) for e in sample_examples()[:10]]


@pytest.fixture(scope="module")
def cramped(tiny, tmp_path_factory, embedded_store, expected):
    """Prefill chunks smaller than a passage, mixed with decoding, in pages; on KV from the other engine."""
    store = shutil.copytree(embedded_store, tmp_path_factory.mktemp("cramped") / "store")
    arguments = ["--chunked-prefill-size", 96, "--enable-mixed-chunk", "--page-size", 16]
    with sglang_worker(store, *arguments, model=tiny()) as started:
        yield started


@pytest.fixture
def rag(worker, tmp_path):
    with connected(worker, tmp_path) as opened:
        yield opened


@pytest.fixture
def tenant():
    """A tenant of the test's own, whose caches are cold."""
    return uuid.uuid4().hex


def assert_all_agree(rag, expected, tenant):
    for example, reference in expected:
        assert_agrees(rag.ask(example.question, passages=example.passages, tenant=tenant, **FUSE), reference)


def test_it_selects_and_answers_as_the_embedded_engine_does(rag, expected, tenant):
    assert_all_agree(rag, expected, tenant)


def test_it_agrees_in_small_chunks_among_plain_requests(cramped, worker, expected, tmp_path):
    alone, done = worker.generate(PLAIN, 16), threading.Event()

    def keep_asking():
        replies = []
        while not done.is_set():
            replies.append(cramped.generate(PLAIN, 16))
        return replies

    with connected(cramped, tmp_path) as rag, ThreadPoolExecutor(1) as pool:
        assert all(answer.stats.context_tokens > 96 * len(answer.sources) for _, answer in expected)
        plain = pool.submit(keep_asking)
        try:
            # SGLang mixes no request that wants log-probabilities with decoding, so these want none.
            cramped.batches.clear()
            for example, reference in expected:
                answer = rag.ask(example.question, passages=example.passages, max_tokens=6, ratio=0.3)
                assert answer.recomputed_positions == reference.recomputed_positions
                assert (answer.token_ids, answer.stats.chunk_misses) == (reference.token_ids, 0)
            batches = cramped.batches.prefills()
            assert_all_agree(rag, expected, None)
        finally:
            done.set()
    assert {batch.mode for batch in batches if batch.fused} == {"EXTEND"}, "no decoding row is in our pass"
    assert {tuple(reply["output_ids"]) for reply in plain.result()} == {tuple(alone["output_ids"])}
    eventually(lambda: cramped.slots_in_use() == 0)


def test_fused_requests_share_a_batch_only_with_each_other(rag, worker, tenant):
    options = {"return_logprob": True, "logprob_start_len": 0}
    alone = worker.generate(PLAIN, cache_salt="alone", **options)
    rag.precompute([A, B], tenant=tenant)
    ask = partial(rag.ask, QUESTION, tenant=tenant, on_miss="background", **ASK)
    worker.batches.clear()
    with ThreadPoolExecutor(6) as pool, worker.batches.held():
        pool.submit(worker.generate, PLAIN, 1)
        eventually(worker.batches.prefills)
        queued = []
        for work in (
            partial(ask, passages=[A, B]),
            partial(ask, passages=[B, A]),
            partial(ask, passages=[C]),  # It asks for fusion, but nothing of it is cached.
            partial(worker.generate, PLAIN, cache_salt=tenant, **options),
            partial(ask, passages=[A]),
        ):
            queued.append(pool.submit(work))
            time.sleep(0.4)
    *answers, plain, last = (own.result() for own in queued)
    assert [answer.stats.method_used for answer in (*answers, last)] == ["qcfuse", "qcfuse", "full", "qcfuse"]
    seen = [(batch.requests, batch.fused) for batch in worker.batches.prefills()]
    assert seen[1:4] == [(2, True), (2, False), (1, True)]
    assert (plain["output_ids"], plain["meta_info"].keys()) == (
        alone["output_ids"],
        alone["meta_info"].keys(),
    )
    ours, theirs = ([row[0] for row in r["meta_info"]["input_token_logprobs"][1:]] for r in (plain, alone))
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_a_prompt_is_budgeted_by_its_rows_and_is_exact_if_its_fusion_then_fails(
    cramped, embedded, tenant, tmp_path, monkeypatch
):
    options = {"passages": [A * 4, B * 4, C * 4], "ratio": 0.02, **ASK}
    with connected(cramped, tmp_path) as rag:
        rag.ask(QUESTION, tenant=tenant, **options)
        cramped.batches.clear()
        answer = rag.ask(QUESTION, tenant=tenant, **options)
        assert answer.stats.context_tokens > 3 * 96
        assert [batch.fused for batch in cramped.batches.prefills()] == [True]
        assert_agrees(answer, embedded.ask(QUESTION, **options))

        monkeypatch.setattr("qcfuse.runtime.check_depth", lambda *_: None)  # So that it fails in the worker.
        failed = rag.ask(QUESTION, tenant=tenant, method=QueryAttention(critical_layers=(99,)), **options)
    full = embedded.ask(QUESTION, method="full", **options)
    assert (failed.stats.method_used, failed.token_ids) == ("full", full.token_ids)
    assert_same_distribution(failed, full, tolerance=5e-3)


def test_fused_kv_never_enters_the_radix_cache(rag, embedded, tenant):
    fused = rag.ask(QUESTION, passages=[A, B, C], tenant=tenant, **ASK)
    after = rag.ask(QUESTION, passages=[A, B, C], tenant=tenant, method="full", **ASK)
    assert after.stats.cached_prefix_tokens == after.recomputed_positions[0] > 0
    assert after.stats.reused_tokens == 0
    assert_same_distribution(after, embedded.ask(QUESTION, passages=[A, B, C], method="full", **ASK))
    assert fused.top_logprobs[0] != pytest.approx(after.top_logprobs[0], abs=1e-2)


def test_a_chat_that_is_always_fused_still_caches_its_history(rag, embedded, tenant):
    messages, cached = [], []
    for turn, passages in enumerate(([A, B], [B, C], [C, A], [A, C])):
        messages.append({"role": "user", "content": f"{QUESTION} ({turn})"})
        answer = rag.ask(messages, passages=passages, tenant=tenant, **ASK)
        assert_agrees(answer, embedded.ask(messages, passages=passages, **ASK))
        messages.append({"role": "assistant", "content": answer.text})
        start = embedded.ask(
            messages[:-1], passages=passages, method="full", max_tokens=1
        ).recomputed_positions[0]
        cached.append((answer.stats.cached_prefix_tokens, start))
    assert [hit for hit, _ in cached] == [0, *(start for _, start in cached[:-1])]


def test_offsets_hold_when_the_radix_cache_has_half_a_chunk(rag, embedded, tenant):
    rag.ask(QUESTION, passages=[A[:45]], tenant=tenant, method="full", max_tokens=1)
    answer = rag.ask(QUESTION, passages=[A, B], tenant=tenant, ratio=1, **ASK)
    assert answer.stats.method_used == "qcfuse"
    assert 0 < answer.stats.reused_tokens < 15
    assert_same_distribution(answer, embedded.ask(QUESTION, passages=[A, B], method="full", **ASK))


def test_a_method_object_reaches_the_worker_and_a_broken_one_does_not_stop_it(
    rag, embedded, tenant, monkeypatch
):
    options = {"passages": [A, B, C], **ASK}
    for method in (QueryAttention(critical_layers=(1, 3), anchor_share=0.3, encoding="bare"), "reuse"):
        answer = rag.ask(QUESTION, method=method, tenant=tenant, **options)
        assert_agrees(answer, embedded.ask(QUESTION, method=method, **options))
    with pytest.raises(RequestError, match="from 0 to 3"):
        rag.ask(QUESTION, method=QueryAttention(critical_layers=(99,)), tenant=tenant, **options)
    monkeypatch.setattr("qcfuse.runtime.check_depth", lambda *_: None)  # So that it fails in the worker.
    stats = rag.ask(QUESTION, method=QueryAttention(critical_layers=(99,)), tenant=tenant, **options).stats
    assert (stats.method_used, "from 0 to 3" in stats.fallback_reason) == ("full", True)

    class Mine(Selector):
        def score(self, context):
            return context.positions

    with pytest.raises(RequestError, match=r"no selector class called .*Mine.*--plugin"):
        rag.ask(QUESTION, method=Mine(), **options)


def test_the_baselines_and_a_plugin_agree_across_windows(rag, cramped, embedded, tmp_path, monkeypatch):
    monkeypatch.setenv("QCFUSE_PLUGINS", str(PLUGIN))
    options = {"passages": [A * 2, B * 2, C * 2], **ASK, "max_tokens": 2}
    with connected(cramped, tmp_path / "windows") as windows:
        runs = [(windows, m) for m in ("cacheblend", "prophetkv", "fusionrag", "epic", "random")]
        runs += [(rag, m) for m in ("qcall:anchor_rule=attention", "every-nth:step=2")]
        for engine, method in [*runs, (rag, type(resolve_method("shortest"))(sign=1))]:
            assert_agrees(
                engine.ask(QUESTION, method=method, **options),
                embedded.ask(QUESTION, method=method, **options),
            )


def test_both_engines_score_a_gold_answer_alike(rag, cramped, embedded, tenant, tmp_path):
    def scored(engine, method, gold):
        passages = as_sources([A * 2, B * 2, C])
        query = Query(
            messages=as_messages(QUESTION, None),
            passages=passages,
            method=method,
            max_tokens=1,
            scored=gold,
            tenant=tenant,
        )
        stream = engine._runtime.generate(query)
        stream.finish()
        return stream.scored

    with connected(cramped, tmp_path / "windows") as windows:
        # The long answer runs on into windows of its own.
        for engine, method, gold in (
            (rag, "qcfuse", (900,)),
            (rag, "full", (900, 41, 7)),
            (windows, "qcfuse", tuple(range(900, 960))),
        ):
            torch.testing.assert_close(
                scored(engine, method, gold), scored(embedded, method, gold), atol=2e-2, rtol=0
            )


def entry_of(rag, worker, passage, tenant):
    rag.precompute([passage], tenant=tenant)
    (path,) = kv_files_of(worker.store, [passage], tenant)
    return path


def test_damage_is_repaired_within_the_request(rag, worker, embedded, tenant):
    flip_last_byte(entry_of(rag, worker, A, tenant))
    answer = rag.ask(QUESTION, passages=[A], tenant=tenant, **ASK)
    assert counts(answer) == (0, 1)
    assert_agrees(answer, embedded.ask(QUESTION, passages=[A], **ASK))
    assert counts(rag.ask(QUESTION, passages=[A], tenant=tenant, **ASK)) == (1, 0)


def test_a_disk_that_hangs_meets_the_deadline_and_the_request_falls_back(rag, worker, embedded, tenant):
    path = entry_of(rag, worker, A, tenant)
    path.unlink()
    os.mkfifo(path)  # Opening it blocks, as on a dead mount.
    try:
        answer = rag.ask(QUESTION, passages=[A], tenant=tenant, **ASK)
    finally:
        os.close(os.open(path, os.O_WRONLY))
    assert (answer.stats.method_used, "deadline" in answer.stats.fallback_reason) == ("full", True)
    assert_same_distribution(answer, embedded.ask(QUESTION, passages=[A], method="full", **ASK))
    assert rag.ask(QUESTION, passages=[B, C], tenant=tenant, **ASK).stats.method_used == "qcfuse"


def test_malformed_jobs_are_refused_before_the_scheduler(worker):
    encode_params = {"primer": [], "anchor_rule": "high-norm", "anchor_share": 0.1, "namespace": "n"}
    chunks = [[[10**9], "0" * 32], [[], "0" * 32], [[5], "../elsewhere"], [[5] * 9000, "0" * 32]]
    jobs = [
        json.dumps({"op": "precompute", "chunks": [chunk], "encode_params": encode_params})
        for chunk in chunks
    ]
    for job in [*jobs, "{", 7, '{"op": "generate"}', '{"op": "forget", "passage_ids": [""]}']:
        body = {"model": "default", "prompt": "x", "custom_params": {"qcfuse": job}}
        assert httpx.post(f"{worker.url}/v1/completions", json=body).status_code == 400, job
    body = {"input_ids": [1], "sampling_params": {"custom_params": {"qcfuse": jobs[0]}}}
    assert httpx.post(f"{worker.url}/generate", json=body).status_code == 400
    assert len(worker.generate(PLAIN)["output_ids"]) == 4


def test_through_the_router_each_worker_fills_its_own_store_and_salts_stay_apart(worker, cramped, tmp_path):
    salts = [uuid.uuid4().hex for _ in range(2)]
    with (
        router(worker, cramped) as routed,
        service_with_keys(
            tmp_path, "--engine", "sglang", "--model", worker.model, "--sglang-url", routed
        ) as url,
    ):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="key-one", max_retries=0)

        def ask(salt, stream=False, **more):
            reply = client.chat.completions.create(
                model=worker.model,
                messages=[{"role": "user", "content": QUESTION}],
                max_tokens=4,
                stream=stream,
                extra_body={"documents": [A, B, C], "cache_salt": salt, "on_miss": "inline", **more},
            )
            stats = (list(reply)[-1] if stream else reply).qcfuse["stats"]
            return stats["method_used"], stats["chunk_hits"], stats["cached_prefix_tokens"] > 0

        def stored(own):
            return len(kv_files_of(own.store, [A, B, C], "one"))

        before = [stored(w) for w in (worker, cramped)]
        # The router alternates, so each pair of requests reaches both workers.
        assert [ask(salts[0], stream) for stream in (False, True)] == [("qcfuse", 0, False)] * 2
        assert [ask(salts[0], stream) for stream in (True, False)] == [("qcfuse", 3, True)] * 2
        assert [ask(salts[1]) for _ in range(2)] == [("qcfuse", 0, False)] * 2
        eventually(lambda: stored(worker) >= before[0] + 6 and stored(cramped) >= before[1] + 6)
        client.post("/forget", body={"documents": [A]}, cast_to=object)
        # A removal also puts the tenant's cached prefixes out of reach.
        assert [ask(salts[0]) for _ in range(2)] == [("qcfuse", 2, False)] * 2


def test_another_model_behind_the_url_is_refused(worker, tiny, tmp_path):
    with pytest.raises(EngineError, match="same model"), connected(worker, tmp_path, tiny("qwen3")):
        pass
