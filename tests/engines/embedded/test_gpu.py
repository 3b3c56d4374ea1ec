"""The pipeline on CUDA, with no network. The kernel's own GPU cases are in test_kernels.py."""

import pytest
import torch

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, stock_model, stock_tokens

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
def test_the_host_never_waits_within_the_layer_loop(open_rag, tier):
    rag = open_rag(device="cuda", dtype="bfloat16", **tier)
    for _ in range(2):
        rag.ask(QUESTION, **ASK)
    model = rag._runtime.engine.model.module.model
    with (
        model.layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error")),
        model.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True),
    ):
        assert counts(rag.ask(QUESTION, **ASK)) == (9, 0)


def test_a_kv_budget_that_covers_everything_changes_nothing(open_rag):
    rag = open_rag(device="cuda")
    assert_same_distribution(rag.ask(QUESTION, kv_budget=10**6, **ASK), rag.ask(QUESTION, **ASK), 1e-2)
