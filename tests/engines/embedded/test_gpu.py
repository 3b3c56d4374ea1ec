"""The pipeline on CUDA, with no network. The kernel's own GPU cases are in test_kernels.py."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, stock_model, stock_tokens
from qcfuse.models.spec import ModelSpec
from qcfuse.store.folder import StoreFolder
from qcfuse_eval.bench.shapes import save_random_calibration

pytestmark = pytest.mark.gpu

ASK = {"passages": [A, B, C] * 3, "max_tokens": 8, "top_logprobs": 3}


@pytest.mark.parametrize("method", ["full", "qcfuse"])
def test_ratio_1_gives_stock_greedy_tokens(open_rag, family_folder, method):
    answer = open_rag(family_folder, device="cuda").ask(QUESTION, method=method, ratio=1, **ASK)
    assert answer.token_ids == stock_tokens(stock_model(family_folder).cuda(), answer.prompt_token_ids, 8)


def test_cuda_selects_and_answers_as_the_cpu_does(open_rag, tmp_path):
    expected = open_rag(store=tmp_path / "cpu").ask(QUESTION, **ASK)
    answer = open_rag(device="cuda").ask(QUESTION, **ASK)
    assert answer.recomputed_positions == expected.recomputed_positions
    assert_same_distribution(answer, expected, tolerance=1e-2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_repeat_in_16_bits_hits_and_gives_the_same_answer(open_rag, dtype):
    rag = open_rag(device="cuda", dtype=dtype)
    rag.ask(QUESTION, **{**ASK, "passages": [A]})  # With the prefix cached, both multiply the same rows.
    first, second = (rag.ask(QUESTION, **ASK) for _ in range(2))
    assert counts(second) == (9, 0)
    assert_same_distribution(first, second)


@pytest.mark.parametrize("method", ["qcfuse", "cacheblend", "prophetkv", "qcall:anchor_rule=attention"])
@pytest.mark.parametrize("kv_dtype", ["auto", "int8", "int4"])
def test_every_tier_gives_the_same_answer(open_rag, method, kv_dtype):
    rag = open_rag(device="cuda", kv_dtype=kv_dtype, cpu_budget="10MB", device_budget="10MB")
    rag.ask(QUESTION, **{**ASK, "passages": [B]}, method=method)
    first, *later = (rag.ask(QUESTION, **ASK, method=method) for _ in range(4))
    assert later[-1].stats.tier_hits == {"device": 9}
    for answer in later:
        assert_same_distribution(answer, first)


@pytest.mark.parametrize("tier", [{}, {"cpu_budget": "10MB"}, {"device_budget": "10MB"}], ids=str)
@pytest.mark.parametrize("graphs", ["on", "off"])
def test_the_host_never_waits_within_the_layer_loop(open_rag, monkeypatch, tier, graphs):
    monkeypatch.setenv("QCFUSE_GRAPHS", graphs)
    rag = open_rag(device="cuda", dtype="bfloat16", **tier)
    for _ in range(2):
        rag.ask(QUESTION, **ASK)
    model = rag._runtime.engine.model

    def run(*arguments, run=model.run):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return run(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(model, "run", run)
    assert counts(rag.ask(QUESTION, **ASK)) == (9, 0)


def test_a_kv_budget_that_covers_everything_changes_nothing(open_rag):
    rag = open_rag(device="cuda")
    assert_same_distribution(rag.ask(QUESTION, kv_budget=10**6, **ASK), rag.ask(QUESTION, **ASK), 1e-2)


def test_graphs_give_the_answers_of_eager_passes(open_rag, family_folder, monkeypatch):
    graphed = open_rag(family_folder, device="cuda")
    monkeypatch.setenv("QCFUSE_GRAPHS", "off")
    eager = open_rag(family_folder, device="cuda")
    assert eager._runtime.engine.model.graphs is None
    answer, expected = (rag.ask(QUESTION, **ASK) for rag in (graphed, eager))
    assert answer.recomputed_positions == expected.recomputed_positions
    assert_same_distribution(answer, expected, tolerance=1e-2)


def test_a_request_replays_graphs_and_runs_no_module(open_rag):
    rag, ran = open_rag(device="cuda", dtype="bfloat16"), []
    rag._runtime.engine.model.module.model.layers[0].register_forward_pre_hook(lambda *_: ran.append(1))
    assert (rag.ask(QUESTION, **ASK).stats.method_used, ran) == ("qcfuse", [])


def test_a_model_that_waits_for_the_device_runs_eagerly_and_says_so(open_rag, tmp_path, monkeypatch, caplog):
    expected = open_rag(device="cuda", store=tmp_path / "other").ask(QUESTION, **ASK)
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, rows: (rows.sum().item(), forward(self, rows))[1])
    rag = open_rag(device="cuda")
    assert (rag._runtime.engine.model.graphs, "without CUDA graphs" in caplog.text) == (None, True)
    assert_same_distribution(rag.ask(QUESTION, **ASK), expected, tolerance=1e-2)


@pytest.mark.parametrize("kv_dtype", ["auto", "int4"])
def test_no_kernel_is_compiled_during_a_request(open_rag, store, tiny, monkeypatch, kv_dtype):
    from triton import knobs

    save_random_calibration(StoreFolder(store), ModelSpec.find(str(tiny())))
    rag, compiled = open_rag(device="cuda", dtype="bfloat16", kv_dtype=kv_dtype), []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"]))
    for passages in ([A, B, C], [C, A], [B], [B, C, A] * 5):
        for method in ("qcfuse", "cacheblend", "full"):
            rag.ask(QUESTION, passages=passages, method=method, max_tokens=2)
    assert compiled == []
