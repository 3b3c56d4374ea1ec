"""The methods through the public API, on every family."""

import threading

import pytest
import torch

from helpers import (
    QUESTION,
    A,
    B,
    C,
    assert_same_distribution,
    counts,
    stock_model,
    stock_prefill,
    stock_tokens,
)
from qcfuse import QueryAttention, RequestError, Selector
from qcfuse.cache.entry import StoredEntry
from qcfuse.fusion import probe

ASK = {"passages": [A, B, C], "max_tokens": 12, "top_logprobs": 5}


@pytest.mark.parametrize("method", ["full", "qcfuse", "qcfuse-paper"])
def test_full_and_ratio_1_give_stock_greedy_tokens(open_rag, family_folder, method):
    answer = open_rag(family_folder).ask(QUESTION, method=method, ratio=1, **ASK)
    assert answer.token_ids == stock_tokens(stock_model(family_folder), answer.prompt_token_ids, 12)
    assert answer.stats.method_used == method


def test_ratio_1_takes_no_shortcut(rag, monkeypatch):
    rag.precompute([A, B, C])
    layers, read = [], StoredEntry.read
    monkeypatch.setattr(
        StoredEntry, "read", lambda self, layer, into: layers.append(layer) or read(self, layer, into)
    )
    stats = rag.ask(QUESTION, ratio=1, **ASK).stats
    assert set(layers) == {0, 1, 2, 3}
    assert {"probe", "select", "recompute"} <= stats.phases_ms.keys()
    assert (stats.recomputed_tokens, stats.reused_tokens) == (stats.context_tokens, 0)


def test_every_method_sees_the_same_prompt_and_gives_its_own_result(rag):
    answers = [rag.ask(QUESTION, method=m, **ASK) for m in ("full", "reuse", "qcfuse-paper", "qcfuse")]
    assert len({tuple(answer.prompt_token_ids) for answer in answers}) == 1
    assert len({str(answer.top_logprobs[0]) for answer in answers}) == 4
    share = round(0.3 * answers[0].stats.context_tokens)
    assert [len(a.recomputed_positions) for a in answers] == [
        answers[0].stats.context_tokens,
        0,
        share,
        share,
    ]


def test_the_next_layer_is_read_before_this_one_has_been_computed(rag, monkeypatch):
    options = {"passages": [A, B, C], "method": "reuse", "max_tokens": 1}
    rag.ask(QUESTION, **options)
    begun, read, readers = [threading.Event() for _ in range(4)], StoredEntry.read, set()

    def announce(self, layer, into):
        readers.add(threading.current_thread())
        begun[layer].set()
        read(self, layer, into)

    monkeypatch.setattr(StoredEntry, "read", announce)
    # Each layer's MLP waits for the next layer's read to begin, so a read that came later would time out.
    overlapped = []
    for layer, after in zip(rag._runtime.engine.model.module.model.layers, begun[1:], strict=False):
        layer.mlp.register_forward_pre_hook(lambda *_, after=after: overlapped.append(after.wait(5)))
    rag.ask(QUESTION, **options)
    assert overlapped == [True, True, True]
    assert threading.current_thread() not in readers


def test_layers_are_read_during_the_probe_which_does_not_wait_for_them(rag, monkeypatch):
    rag.precompute([A, B, C], method="qcfuse-paper")
    begun, selected, read, score = (
        threading.Event(),
        threading.Event(),
        StoredEntry.read,
        QueryAttention.score,
    )
    order = []

    def stuck(self, layer, into):
        if len(into) == 2:
            begun.set()
            order.append(selected.wait(20))
        read(self, layer, into)

    def watched(self, context):
        scores = score(self, context)
        order.append(begun.wait(20))
        selected.set()
        return scores

    monkeypatch.setattr(StoredEntry, "read", stuck)
    monkeypatch.setattr(QueryAttention, "score", watched)
    rag.ask(QUESTION, method="qcfuse-paper", **ASK)
    assert order == [True] * (1 + 3 * 4), "one selection, and each layer of each chunk once"


def test_the_papers_selection_reads_only_the_critical_layers_keys(open_rag, monkeypatch):
    monkeypatch.setattr("qcfuse.cache.loader.STAGES_AHEAD", 0)
    open_rag().precompute([A, B, C], method="qcfuse-paper")
    tensors, read, score = [], StoredEntry._read, QueryAttention.score
    monkeypatch.setattr(
        StoredEntry, "_read", lambda self, names, *rest: tensors.extend(names) or read(self, names, *rest)
    )
    at_selection = []

    def watched(self, context):
        scores = score(self, context)
        at_selection.append(sorted(tensors))
        return scores

    monkeypatch.setattr(QueryAttention, "score", watched)
    rag = open_rag()
    for _ in range(2):
        tensors.clear()
        assert counts(rag.ask(QUESTION, method="qcfuse-paper", **ASK)) == (3, 0)
    assert set(at_selection[0]) == {"anchors.keys", "anchors.rows", "anchors.values", "layers.002.keys"}
    assert at_selection[1] == ["layers.002.keys"] * 3, "the anchors should now be in memory"


def test_at_layer_0_the_selection_is_that_of_stock_attention(rag, tiny):
    method = "qcfuse-paper:critical_layers=0"  # There, cached keys are exact once they have been moved.
    answer = rag.ask(QUESTION, method=method, ratio=0.25, **ASK)
    context = torch.tensor(rag.ask(QUESTION, method="full", **ASK).recomputed_positions)
    stock = stock_model(tiny())
    stock.set_attn_implementation("eager")
    attention = stock(torch.tensor([answer.prompt_token_ids]), output_attentions=True).attentions[0][0]
    weights = attention[:, context[-1] + 1 :, context]
    top = (weights / weights.sum(-1, keepdim=True)).mean((0, 1)).topk(round(0.25 * len(context))).indices
    assert answer.recomputed_positions == sorted(context[top].tolist())


def test_the_probe_sees_the_prefix_and_the_anchors_at_their_true_positions(rag, tiny, monkeypatch):
    seen, attend = [], probe.attention
    monkeypatch.setattr(probe, "attention", lambda *a: seen.append(a[3].rows(a[4].flat_slots)) or attend(*a))
    answer = rag.ask(QUESTION, method=QueryAttention(anchor_share=1), **ASK)
    _, exact = stock_prefill(stock_model(tiny()), torch.tensor(answer.prompt_token_ids))
    torch.testing.assert_close(seen[0], exact.layer(0), atol=1e-3, rtol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py runs the compiled kernel")
@pytest.mark.slow
def test_the_whole_pipeline_runs_through_the_triton_kernel(open_rag, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    from qcfuse_kernels.triton_attention import triton_attention

    expected = open_rag().ask(QUESTION, ratio=0.3, **ASK)
    launches = []
    monkeypatch.setattr(
        "qcfuse.fusion.attention.sparse_attention",
        lambda *a: launches.append(len(a[0])) or triton_attention(*a),
    )
    answer = open_rag(store=tmp_path / "other").ask(QUESTION, ratio=0.3, **ASK)
    probed = {rows - answer.stats.recomputed_tokens for rows in launches}
    assert probed.intersection(launches), "the question ran alone, and then with the selected tokens"
    assert answer.recomputed_positions == expected.recomputed_positions
    assert_same_distribution(answer, expected)


class Latest(Selector):
    name = "latest"

    def score(self, context):
        return context.positions.float()


def test_a_users_selector_chooses_the_tokens(rag):
    answer = rag.ask(QUESTION, method=Latest(), ratio=0.25, **ASK)
    context = rag.ask(QUESTION, method="full", **ASK).recomputed_positions
    assert answer.recomputed_positions == context[-round(0.25 * len(context)) :]
    assert answer.stats.method_used == "latest"


class Short(Selector):
    def score(self, context):
        return torch.zeros(3)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("cacheblnd", "no method 'cacheblnd'"),
        (Short(), "one number"),
        (QueryAttention(critical_layers=(4,)), "from 0 to 3"),
        (QueryAttention(encoding="zip"), "no encoding 'zip'"),
        (QueryAttention(anchor_share=2), "anchor_share"),
    ],
)
def test_a_bad_method_is_named(rag, method, message):
    with pytest.raises(RequestError, match=message):
        rag.ask(QUESTION, method=method, **ASK)


def test_a_probe_needs_no_anchors(rag):
    method = QueryAttention(anchor_share=0, critical_layers=(0, 3))
    first, second = (rag.ask(QUESTION, method=method, **ASK) for _ in range(2))
    assert (counts(first), counts(second)) == ((0, 3), (3, 0))
    assert first.recomputed_positions == second.recomputed_positions != []
