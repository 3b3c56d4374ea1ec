"""Fusion beside SGLang's own features, on real SGLang."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from finding.test_applications import TEXTS, pasted, until_quiet
from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files
from qcfuse import EngineError, RequestError
from qcfuse.config import Settings
from qcfuse.engines.sglang.support import _ALLOWED, why_unfused
from servers import ALWAYS_FUSE, assert_agrees, connected, distance, eventually, sglang_worker

pytestmark = pytest.mark.sglang

ASK = {"passages": [A, B, C], "max_tokens": 6, "top_logprobs": 3}
FINDING = {"QCFUSE_FIND": "1", **ALWAYS_FUSE}


@pytest.mark.parametrize("kind", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_kv_is_fused_in_one_pass_or_several(open_rag, tiny, tmp_path, kind):
    options = {"passages": [A * 2, B * 2, C], "system": C, "max_tokens": 1, "top_logprobs": 1024}
    embedded = open_rag()
    arguments = ["--kv-cache-dtype", kind, "--chunked-prefill-size", 160]
    with (
        sglang_worker(tmp_path / "worker", *arguments, model=tiny()) as worker,
        connected(worker, tmp_path) as rag,
    ):
        exact = embedded.ask(QUESTION, method="full", **options)
        rounding = distance(rag.ask(QUESTION, method="full", tenant="other", **options), exact)
        for ratio in (1, 0.1, 0):  # From the second on, the prefix is read from the pool.
            answer, reference = (own.ask(QUESTION, ratio=ratio, **options) for own in (rag, embedded))
            assert (answer.stats.method_used, answer.stats.fallback_reason) == ("qcfuse", None)
            assert distance(answer, reference) < rounding
        assert distance(reference, exact) > 2 * rounding, "so wrong KV would show"

        if kind == "fp8_e5m2":  # Its rounding changes this model's first token, so the second ones differ.
            return
        # Decoding reads what fusion left in the pool.
        longer = options | {"max_tokens": 2, "ratio": 0}
        answer, reference = (own.ask(QUESTION, **longer) for own in (rag, embedded))
        assert answer.token_ids[0] == reference.token_ids[0]
        del answer.top_logprobs[0], reference.top_logprobs[0]
        assert distance(answer, reference) < 1.5 * rounding


def test_a_prefix_comes_back_from_the_hierarchical_cache_to_a_fused_request(open_rag, tiny, tmp_path):
    arguments = ["--enable-hierarchical-cache", "--hicache-io-backend", "direct", "--max-total-tokens", 800]
    arguments += ["--hicache-mem-layout", "layer_first", "--hicache-ratio", 8]
    options, reference = {"system": C * 3, **ASK}, open_rag()
    with (
        sglang_worker(
            tmp_path / "worker", *arguments, model=tiny(), SERVER_SETUP="stand_in_for_cuda"
        ) as worker,
        connected(worker, tmp_path) as rag,
    ):
        expected = reference.ask(QUESTION, **options)
        assert_agrees(rag.ask(QUESTION, **options), expected)
        for start in range(4):  # These leave no room on the device for anything before them.
            worker.generate(list(range(300 + start, 900 + start)), 1)
        answer = rag.ask(QUESTION, **options)
        assert answer.stats.cached_prefix_tokens > 100
        assert_agrees(answer, expected)
        full = rag.ask(QUESTION, method="full", **options)
        assert_same_distribution(full, reference.ask(QUESTION, method="full", **options), tolerance=5e-3)


def test_each_lora_adapter_has_kv_of_its_own(tiny, tmp_path):
    def save_adapter(name, seed):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), config)
        adapted.save_pretrained(tmp_path / name)
        adapted.merge_and_unload().save_pretrained(merged := tmp_path / f"merged-{seed}")
        for path in tiny().glob("*"):
            if not (merged / path.name).exists():
                (merged / path.name).write_bytes(path.read_bytes())
        return merged

    def first_logprobs(worker, passages, **more):
        body = {"text": pasted(passages), "return_logprob": True, "token_ids_logprob": list(range(300, 320))}
        meta = worker.generate(None, 1, **body, **more)["meta_info"]
        return meta["cached_tokens"], [row[0] for row in meta["output_token_ids_logprobs"][0]]

    def fused(worker, passages, **more):
        """Once its passages are learned and encoded."""
        for order in (passages, passages[::-1], passages[1:] + passages[:1]):
            first_logprobs(worker, order, **more)
            until_quiet(worker.store)
        cached, logprobs = first_logprobs(worker, passages[2:] + passages[:2], **more)
        assert cached > 300
        return logprobs

    passages, merged = TEXTS[:4], save_adapter("one", 1)
    variables = {**FINDING, "QCFUSE_RATIO": "0.2", "SERVER_SETUP": "stand_in_for_cuda"}
    with sglang_worker(tmp_path / "merged", model=merged, **variables) as worker:
        expected = fused(worker, passages)
    arguments = ["--lora-paths", f"one={tmp_path / 'one'}", "--lora-backend", "torch_native"]
    arguments += ["--admin-api-key", "admin"]
    with sglang_worker(tmp_path / "worker", *arguments, model=tiny(), **variables) as worker:
        base, entries = fused(worker, passages), len(kv_files(worker.store))
        assert fused(worker, passages, lora_path="one") == pytest.approx(expected, abs=5e-3)
        assert base != pytest.approx(expected, abs=0.1)
        assert len(kv_files(worker.store)) == 2 * entries

        save_adapter("one", 2)  # Other weights, under the same name and path.
        for route in ("unload_lora_adapter", "load_lora_adapter"):
            body = {"lora_name": "one", "lora_path": str(tmp_path / "one")}
            httpx.post(
                f"{worker.url}/{route}", json=body, headers={"Authorization": "Bearer admin"}
            ).raise_for_status()
        assert first_logprobs(worker, passages, lora_path="one")[0] == 0


def test_data_parallel_replicas_share_a_store_and_all_forget(open_rag, tiny, tmp_path):
    environment = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "OMP_NUM_THREADS": "1"}
    arguments, tiers = ["--dp-size", 2, "--load-balance-method", "round_robin"], Settings(cpu_budget=10**8)
    expected = open_rag().ask(QUESTION, **ASK)
    with (
        sglang_worker(tmp_path / "worker", *arguments, model=tiny(), settings=tiers, **environment) as worker,
        connected(worker, tmp_path) as rag,
    ):

        def on_both(**options):
            return [rag.ask(QUESTION, **ASK, **options) for _ in range(2)]

        assert rag.precompute([A, B, C]) == len(kv_files(worker.store)) == 3
        for answer in on_both():
            assert (counts(answer), answer.stats.cached_prefix_tokens) == ((3, 0), 0)
            assert_agrees(answer, expected)
        eventually(lambda: all(answer.stats.tier_hits == {"cpu": 3} for answer in on_both()))
        rag.forget([A])
        with ThreadPoolExecutor(2) as pool:
            answers = pool.map(lambda _: rag.ask(QUESTION, on_miss="background", **ASK), range(2))
        assert [counts(answer) for answer in answers] == [(2, 1)] * 2


def test_under_any_other_option_sglang_serves_unfused_and_says_why_once(open_rag, tiny, tmp_path):
    with open_rag(store=tmp_path / "worker") as earlier:
        earlier.precompute([A, B])
    with (
        sglang_worker(tmp_path / "worker", "--allow-auto-truncate", model=tiny(), **FINDING) as worker,
        connected(worker, tmp_path) as rag,
    ):
        assert worker.generate(None, text=pasted([A, B]))["meta_info"]["cached_tokens"] == 0
        answer = rag.ask(QUESTION, **ASK)
        assert (answer.stats.method_used, "--allow-auto-truncate" in answer.stats.fallback_reason) == (
            "full",
            True,
        )
        assert_same_distribution(answer, open_rag().ask(QUESTION, method="full", **ASK))
        assert (rag.precompute([C]), rag.forget([A]), len(kv_files(worker.store))) == (0, 1, 1)
        (line,) = [line for line in worker.log().splitlines() if "QCFuse" in line]
        assert "--allow-auto-truncate" in line


@pytest.mark.parametrize(
    "argument", ["--speculative-algorithm=NGRAM", "--pp-size=2", "--kv-cache-dtype=nvfp4"]
)
def test_an_option_that_is_left_is_named(tiny, argument):
    from sglang.srt.server_args import prepare_server_args

    assert why_unfused(usual := prepare_server_args(["--model-path", str(tiny())])) is None
    assert [name for name in _ALLOWED if not hasattr(usual, name)] == []
    assert argument.split("=")[0] in why_unfused(prepare_server_args(["--model-path", str(tiny()), argument]))


def test_a_worker_with_a_key_a_context_length_and_weights_that_are_slow_to_hash(tiny, tmp_path, monkeypatch):
    arguments = ["--api-key", "secret", "--context-length", 400]
    arguments += ["--watchdog-timeout", 3]
    with sglang_worker(tmp_path / "worker", *arguments, model=tiny(), SERVER_SETUP="late_and_slow") as worker:
        with pytest.raises(EngineError, match="QCFUSE_SGLANG_API_KEY"), connected(worker, tmp_path):
            pass
        monkeypatch.setenv("QCFUSE_SGLANG_API_KEY", "secret")
        with connected(worker, tmp_path) as rag:
            answer = rag.ask(QUESTION, passages=[A, B], max_tokens=500)
            assert (answer.stats.method_used, answer.finish_reason) == ("qcfuse", "length")
            assert 390 < len(answer.prompt_token_ids) + len(answer.token_ids) <= 400
            with pytest.raises(RequestError, match=r"context window .*(39.|400) tokens"):
                rag.ask(QUESTION, passages=[A, B] * 9)
