"""Models whose attention is not Llama's, against stock Transformers."""

from dataclasses import dataclass

import pytest
import torch

from helpers import QUESTION, A, B, C, kv_files, stock_model, stock_tokens
from qcfuse import QCFuse, QueryAttention, RequestError
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.attention import Repositioner
from qcfuse.fusion.interface import ForwardOptions
from qcfuse.models.spec import ModelSpec
from tiny import DESIGNS

ASK = {"passages": [A, B, C], "max_tokens": 6, "top_logprobs": 1024}


@dataclass(frozen=True)
class BehindB(QueryAttention):
    primer_text: str = B


@pytest.fixture(scope="module", params=DESIGNS)
def design(request):
    return request.param


@pytest.fixture(scope="module")
def stock(tiny, design):
    model = stock_model(tiny(design))
    model.set_attn_implementation("eager")  # SDPA leaves out a soft cap.
    return model


@pytest.fixture(scope="module")
def rag(tiny, design, tmp_path_factory):
    with QCFuse(tiny(design), tmp_path_factory.mktemp("store"), device="cpu", dtype="float32") as opened:
        yield opened


def errors(answer, stock):
    """For each token of the answer, the largest difference from stock's log-probabilities."""
    tokens = torch.tensor([answer.prompt_token_ids + answer.token_ids[:-1]])
    expected = stock(tokens).logits[0, -len(answer.token_ids) :].log_softmax(-1)
    ours = torch.tensor([[own[token] for token in range(1024)] for own in answer.top_logprobs])
    return (ours - expected).abs().amax(1)


@pytest.mark.parametrize(
    "way", [{"ratio": 1}, {"method": "cacheblend", "ratio": 1}, {"method": "full"}], ids=str
)
def test_an_exact_answer_has_stocks_logits_at_every_token(rag, stock, way):
    for _ in range(2):  # The second time it starts from the prefix cache.
        answer = rag.ask(QUESTION, **ASK, **way, system=A + B)
        assert errors(answer, stock).max() < 2e-3
    assert answer.stats.cached_prefix_tokens >= 64


def test_a_low_ratio_reuses_most_tokens_whatever_the_method(rag):
    for method in ("qcfuse", "cacheblend", "prophetkv", QueryAttention(anchor_rule="attention")):
        stats = rag.ask(QUESTION, **ASK, method=method, ratio=0.15).stats
        assert (stats.fallback_reason, stats.reused_tokens > stats.context_tokens / 2) == (None, True)


def test_a_passage_that_stands_where_it_was_encoded_is_exact_with_no_recomputing(rag, stock, monkeypatch):
    method = BehindB()
    rag.precompute([A], method=method)
    monkeypatch.setattr(rag._runtime.engine.planner, "enabled", False)
    answer = rag.ask(QUESTION, **ASK | {"passages": [B, A]}, method=method, ratio=0, on_miss="background")
    assert answer.stats.reused_tokens > 20
    assert errors(answer, stock).max() < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_moved_keys_are_those_computed_in_place(tiny, design, dtype):
    model = TransformersModel.load(ModelSpec.find(str(tiny(design))), torch.device("cpu"), dtype)
    found = []

    def attend(layer, queries, fresh):
        found.append(fresh.keys.float())
        return queries * 0

    model.run(
        torch.tensor([50, 50]),
        torch.tensor([5, 700]),
        attend,
        ForwardOptions(recur=lambda _, rows, __: rows * 0),
    )
    for layer, (here, there) in enumerate(found):
        moved = Repositioner(model, torch.tensor([695])).keys(layer, here[None])[0].float()
        assert (moved - there).norm() < there.norm() * (1e-3 if dtype == torch.float32 else 0.03)


def test_a_budget_for_decoding_keeps_the_cap_and_the_sinks_or_is_refused(rag, stock, design):
    if design in ("glm4", "glm4-moe", "gemma2", "gpt-oss"):
        assert errors(rag.ask(QUESTION, **ASK, method="full", kv_budget=999), stock).max() < 2e-3
    else:
        with pytest.raises(RequestError, match="kv_budget needs"):
            rag.ask(QUESTION, **ASK, kv_budget=999)


def test_a_latent_models_entry_is_hardly_larger_than_its_latent_cache(open_rag, tiny, store):
    rag = open_rag(tiny("deepseek"))
    answer = rag.ask(QUESTION, passages=[A * 4], ratio=1, max_tokens=8)
    assert answer.token_ids == stock_tokens(stock_model(tiny("deepseek")), answer.prompt_token_ids, 8)
    (file,) = kv_files(store)
    assert 1 < file.stat().st_size / (answer.stats.context_tokens * 4 * (32 + 16) * 4) < 1.25
