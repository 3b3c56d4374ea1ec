"""The plugin in real SGLang, against the embedded engine and against SGLang's own prefill."""

import json
import os
import re
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
import torch

from helpers import PLUGIN, QUESTION, ROOT, SMALL_MODEL, A, B, C, assert_same_distribution, counts, kv_files
from qcfuse import EngineError, QCFuse, QueryAttention, RequestError, Selector
from qcfuse._clock import Stopwatch
from qcfuse._passages import as_sources
from qcfuse._query import Query, as_messages
from qcfuse._registry import resolve_method
from qcfuse.engines.sglang.support import check_arguments
from qcfuse_eval.datasets import load_examples, sample_examples
from servers import eventually, router, service_with_keys, sglang_worker

pytestmark = pytest.mark.slow

HOTPOTQA = ROOT.parent / "shared" / "data" / "tune" / "hotpotqa.json"
ASK = {"max_tokens": 6, "top_logprobs": 3}
PLAIN = list(range(1000, 1040))


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    with QCFuse(SMALL_MODEL, tmp_path_factory.mktemp("embedded"), device="cpu", dtype="float32") as rag:
        yield rag


@pytest.fixture(scope="module")
def expected(embedded):
    """Ten questions of HotpotQA where it is at hand, or else of the sample corpus, with their answers."""
    examples = (load_examples(HOTPOTQA) if HOTPOTQA.exists() else sample_examples())[:10]
    return [(e, embedded.ask(e.question, passages=e.passages, **ASK)) for e in examples]


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, embedded, expected):
    """Prefill chunks smaller than a passage, mixed with decoding, in pages; on KV from the other engine."""
    store = shutil.copytree(embedded._runtime.folder.path, tmp_path_factory.mktemp("cramped") / "store")
    arguments = ["--chunked-prefill-size", 96, "--enable-mixed-chunk", "--page-size", 16]
    with sglang_worker(store, *arguments) as started:
        yield started


@contextmanager
def connected(worker, folder, model=SMALL_MODEL):
    with QCFuse(model, folder / "client", engine="sglang", sglang_url=worker.url) as rag:
        yield rag


@pytest.fixture
def rag(worker, tmp_path):
    with connected(worker, tmp_path) as opened:
        yield opened


@pytest.fixture
def tenant():
    """A tenant of the test's own, whose caches are cold."""
    return uuid.uuid4().hex


def assert_agrees(answer, reference):
    assert (answer.stats.method_used, answer.stats.fallback_reason) == (reference.stats.method_used, None)
    # Rounding may swap two tokens that tie for the last place.
    swapped = set(answer.recomputed_positions) ^ set(reference.recomputed_positions)
    assert len(answer.recomputed_positions) == len(reference.recomputed_positions)
    assert len(swapped) <= 2
    assert (answer.text, answer.finish_reason) == (reference.text, reference.finish_reason)
    if not swapped:
        assert_same_distribution(answer, reference, tolerance=5e-3)


def assert_all_agree(rag, expected, tenant):
    for example, reference in expected:
        assert_agrees(rag.ask(example.question, passages=example.passages, tenant=tenant, **ASK), reference)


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
        chunk = rag._runtime.prompts.chunk
        assert all(max(len(chunk(p, "").tokens) for p in example.passages) > 96 for example, _ in expected)
        plain = pool.submit(keep_asking)
        try:
            assert_all_agree(rag, expected, None)
        finally:
            done.set()
    assert len(plain.result()) > 3
    assert {tuple(reply["output_ids"]) for reply in plain.result()} == {tuple(alone["output_ids"])}
    eventually(lambda: cramped.slots_in_use() == 0)


def test_it_agrees_across_tensor_parallel_ranks(expected, tenant, tmp_path):
    environment = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1|0", "OMP_NUM_THREADS": "1"}
    with (
        sglang_worker(tmp_path / "ranks", "--tp-size", 3, **environment) as ranks,
        connected(ranks, tmp_path) as rag,
    ):
        assert_all_agree(rag, expected, tenant)
        for example, _ in expected:
            rag.forget(example.passages, tenant=tenant)
        assert kv_files(ranks.store) == []

        # One rank alone loses its shard, and then one finds its shard damaged in the middle of a pass.
        reference = rag.ask(QUESTION, passages=[A, B], tenant=tenant, **ASK)
        assert len(kv_files(ranks.store)) == 6
        for damage in (lambda path: path.unlink(), flip_last_byte):
            damage(kv_files(ranks.store)[0])
            answer = rag.ask(QUESTION, passages=[A, B], tenant=tenant, **ASK)
            assert counts(answer) == (1, 1)
            assert_agrees(answer, reference)


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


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


def test_plain_requests_keep_their_prompt_logprobs_in_a_fused_batch(rag, worker, tenant):
    options = {"return_logprob": True, "logprob_start_len": 0}
    alone = worker.generate(PLAIN, cache_salt="alone", **options)
    rag.precompute([A, B], tenant=tenant)
    # While the scheduler is paused both requests queue, and so they share its next batch.
    httpx.post(f"{worker.url}/pause_generation", json={"mode": "in_place"}).raise_for_status()
    with ThreadPoolExecutor(2) as pool:
        fused = pool.submit(rag.ask, QUESTION, passages=[A, B], tenant=tenant, **ASK)
        plain = pool.submit(worker.generate, PLAIN, cache_salt=tenant, **options)
        threading.Event().wait(2)
        httpx.post(f"{worker.url}/continue_generation", json={}).raise_for_status()
    assert fused.result().stats.method_used == "qcfuse"
    assert plain.result()["output_ids"] == alone["output_ids"]
    assert plain.result()["meta_info"].keys() == alone["meta_info"].keys()
    ours, theirs = (
        [row[0] for row in r["meta_info"]["input_token_logprobs"][1:]] for r in (plain.result(), alone)
    )
    assert ours == pytest.approx(theirs, abs=1e-3)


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


def test_a_method_object_reaches_the_worker_and_a_broken_one_does_not_stop_it(rag, embedded, tenant):
    options = {"passages": [A, B, C], **ASK}
    for method in (QueryAttention(critical_layers=(3, 20), anchor_share=0.3, encoding="bare"), "reuse"):
        answer = rag.ask(QUESTION, method=method, tenant=tenant, **options)
        assert_agrees(answer, embedded.ask(QUESTION, method=method, **options))
    stats = rag.ask(QUESTION, method=QueryAttention(critical_layers=(99,)), tenant=tenant, **options).stats
    assert (stats.method_used, "from 0 to 29" in stats.fallback_reason) == ("full", True)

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
        stream = engine._runtime.stream(query, Stopwatch())
        stream._finish()
        return stream._scored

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


def entry_of(rag, worker, passage, tenant):
    before = set(kv_files(worker.store))
    rag.precompute([passage], tenant=tenant)
    (path,) = set(kv_files(worker.store)) - before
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
    recipe = {"primer": [], "anchor_rule": "high-norm", "anchor_share": 0.1, "namespace": "n"}
    chunks = [[[10**9], "0" * 32], [[], "0" * 32], [[5], "../elsewhere"], [[5] * 9000, "0" * 32]]
    jobs = [json.dumps({"op": "precompute", "chunks": [chunk], "recipe": recipe}) for chunk in chunks]
    for job in [*jobs, "{", 7, '{"op": "generate"}', '{"op": "forget", "owners": [""]}']:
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
            tmp_path, "--engine", "sglang", "--model", SMALL_MODEL, "--sglang-url", routed
        ) as url,
    ):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="key-one", max_retries=0)

        def ask(salt, stream=False, **more):
            reply = client.chat.completions.create(
                model=SMALL_MODEL,
                messages=[{"role": "user", "content": QUESTION}],
                max_tokens=4,
                stream=stream,
                extra_body={"documents": [A, B, C], "cache_salt": salt, "on_miss": "inline", **more},
            )
            stats = (list(reply)[-1] if stream else reply).qcfuse["stats"]
            return stats["method_used"], stats["chunk_hits"], stats["cached_prefix_tokens"] > 0

        before = [len(kv_files(w.store)) for w in (worker, cramped)]
        # The router alternates, so each pair of requests reaches both workers.
        assert [ask(salts[0], stream) for stream in (False, True)] == [("qcfuse", 0, False)] * 2
        assert [ask(salts[0], stream) for stream in (True, False)] == [("qcfuse", 3, True)] * 2
        assert [ask(salts[1]) for _ in range(2)] == [("qcfuse", 0, False)] * 2
        assert all(
            len(kv_files(w.store)) >= was + 6 for w, was in zip((worker, cramped), before, strict=True)
        )
        client.post("/forget", body={"documents": [A]}, cast_to=object)
        assert [ask(salts[0]) for _ in range(2)] == [("qcfuse", 2, True)] * 2


def test_another_model_behind_the_url_is_refused(worker, tiny, tmp_path):
    with pytest.raises(EngineError, match="same model"), connected(worker, tmp_path, tiny()):
        pass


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
    rag, reference = open_rag(tiny(family), engine="sglang"), open_rag(tiny(family), store=tmp_path / "own")
    assert rag.add(docs).encoded == reference.add(docs).encoded == 3
    for options in ({}, {"passages": [A * 9, B * 9, C]}):
        assert_agrees(rag.ask(QUESTION, **ASK, **options), reference.ask(QUESTION, **ASK, **options))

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
