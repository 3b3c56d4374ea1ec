"""Decoding within a KV budget."""

import gc
import weakref

import pytest
import torch

from helpers import QUESTION, A, B, C, assert_same_distribution, stock_model
from qcfuse import RequestError
from qcfuse.engines.embedded.decode import extend
from qcfuse.engines.embedded.engine import EmbeddedEngine
from qcfuse.engines.embedded.h2o import HeavyHitters

ASK = {"passages": [A, B, C], "max_tokens": 12, "top_logprobs": 3}


@pytest.mark.parametrize("method", ["qcfuse", "full"])
def test_a_budget_that_covers_everything_changes_nothing(open_rag, family_folder, method):
    rag = open_rag(family_folder)
    expected = rag.ask(QUESTION, method=method, **ASK)
    for budget in (expected.stats.prompt_tokens + 11, 10**9):
        answer = rag.ask(QUESTION, method=method, kv_budget=budget, **ASK)
        assert answer.token_ids == expected.token_ids
        assert_same_distribution(answer, expected)


def test_each_head_keeps_the_recent_and_the_most_attended(rag, tiny):
    model, tokens = rag._runtime.engine.model, list(range(3, 103))
    kv = model.kv_spec.empty(100, model.device)
    extend(model, kv, tokens, 0)
    kept = HeavyHitters(model, kv, tokens, 20)
    stock = stock_model(tiny())
    stock.set_attn_implementation("eager")
    for layer, weights in enumerate(stock(torch.tensor([tokens]), output_attentions=True).attentions):
        received = weights[0, :, -32:].unflatten(0, (model.kv_spec.kv_heads, -1)).sum((1, 2))
        for head, totals in enumerate(received):
            expected = [*sorted(totals[:90].topk(10).indices.tolist()), *range(90, 100)]
            assert kept._positions[layer, head].tolist() == expected
            assert torch.equal(kept.kv.keys[layer, :, head], kv.keys[layer, expected, head])

    for position in range(100, 130):
        before, totals = kept._positions[0, 0].clone(), kept._totals[0, 0].clone()
        kept.advance(5, position)
        (gone,) = set(before.tolist()) - set(kept._positions[0, 0].tolist())
        assert totals[before == gone] == totals[before <= position - 10].min()
    assert (kept._positions.sort().values[..., -10:] == torch.arange(120, 130)).all()
    assert kept.kv.keys.shape[1] == 20


def test_the_whole_kv_is_freed_and_the_prefix_cache_stays_exact(open_rag, tmp_path, monkeypatch):
    buffers, allocate = [], EmbeddedEngine._allocate

    def noting(engine, tokens):
        buffers.append(weakref.ref((kv := allocate(engine, tokens)).keys.untyped_storage()))
        return kv

    monkeypatch.setattr(EmbeddedEngine, "_allocate", noting)
    rag, plain = open_rag(), {**ASK, "passages": []}
    gc.disable()
    try:
        stream = rag.stream(A * 3, kv_budget=8, **plain)._generation
        stream.advance(), stream.advance()
        assert buffers[0]() is None
    finally:
        gc.enable()
    again = rag.ask(A * 3, **plain)
    assert again.stats.cached_prefix_tokens > 64
    assert stream.finish().top_logprobs[1:] != again.top_logprobs[1:]
    assert_same_distribution(again, open_rag(store=tmp_path / "other").ask(A * 3, **plain))


@pytest.mark.parametrize("budget", [0, 1, 0.2, "all"])
def test_a_budget_is_a_number_of_tokens(rag, budget):
    with pytest.raises(RequestError, match="kv_budget, in tokens"):
        rag.ask(QUESTION, kv_budget=budget, **ASK)


def test_the_benchmark_compares_budgets_with_stock(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--model", tiny(), "--limit", 1, "--max-tokens", 4, "--kv-budgets", "1,0.2", "--json"]
    cases = cli("bench", "decode", *options)[1]["cases"]
    assert list(cases) == ["no budget", "budget 1", "budget 0.2", "stock"]
    assert all(case["tokens_per_s"] > 0 for case in cases.values())
    assert cases["no budget"]["same"] == 100
