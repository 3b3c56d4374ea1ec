"""Drafting, a primer for each passage, correcting placed KV, and recomputing while decoding."""

from dataclasses import replace

import pytest
import torch

from fusion.test_method_api import ASK, seen_by
from helpers import QUESTION, ROOT, A, B, C, assert_same_distribution, stock_model
from qcfuse import QueryAttention, RequestError, Selector
from qcfuse.fusion.registry import from_file

FILES = ["draft_peaks", "read_twice", "centred_values", "follow_the_answer"]


class Plain(Selector):
    def score(self, context):
        return context.positions


def test_a_draft_is_the_answer_at_ratio_0_and_is_charged(rag):
    (draft, tokens), _ = seen_by(rag, lambda context: (context.draft(3), len(context.tokens)))
    assert draft.token_ids == rag.ask(QUESTION, method=Plain(), ratio=0, **ASK).token_ids
    assert (draft.attention.shape, draft.attention.sum(1).tolist()) == ((3, tokens), pytest.approx([1] * 3))
    generation = rag._generate(QUESTION, {"method": "draft-guided", **ASK})
    assert generation.prefill.selection_rows >= len(generation.request.prompt.question) + 3


def test_every_family_but_a_hybrid_drafts(open_rag, family_folder):
    rag = open_rag(family_folder)
    if rag._runtime.engine.stored_kv_spec.summary_bytes:
        with pytest.raises(RequestError, match="hybrid"):
            rag.ask(QUESTION, method="draft-guided", **ASK)
    else:
        draft, _ = seen_by(rag, lambda context: context.draft(3))
        assert draft.token_ids == rag.ask(QUESTION, method=Plain(), ratio=0, **ASK).token_ids


def test_with_all_that_stands_before_it_as_its_primer_a_passage_needs_no_recomputing(rag):
    tokens = rag.ask(QUESTION, method="full", **ASK).prompt_token_ids

    class Knowing(Plain):
        encoding = "bare"

        def primer_for(self, own):
            return next(tokens[:at] for at in range(len(tokens)) if tuple(tokens[at : at + len(own)]) == own)

    full = rag.ask(QUESTION, method="full", **ASK)
    assert_same_distribution(rag.ask(QUESTION, method=Knowing(), ratio=0, **ASK), full)


def test_kv_that_is_corrected_to_the_exact_gives_full_prefills_answer(rag, tiny):
    full = rag.ask(QUESTION, method="full", **ASK)
    cache = stock_model(tiny())(torch.tensor([full.prompt_token_ids])).past_key_values

    class Oracle(Plain):
        def correct_kv(self, context, layer, keys, values):
            exact = cache.layers[layer]
            return [half[0].transpose(0, 1)[context.positions] for half in (exact.keys, exact.values)]

    answer = rag.ask(QUESTION, method=Oracle(), ratio=0, **ASK)
    assert answer.stats.recomputed_tokens == 0
    assert_same_distribution(answer, full)


class AllAtOnce(Plain):
    def __init__(self):
        self._steps = []

    def recompute_while_decoding(self, step):
        self._steps.append((step.number, step.token, step.attention(1), step.positions, step.scores))
        return torch.arange(len(step.positions))


def test_what_is_recomputed_while_decoding_gets_full_prefills_kv_and_is_charged(rag):
    def kv_after(method):
        generation = rag._generate(QUESTION, {"method": method, "ratio": 0, **ASK})
        generation.finish()
        return generation, rag._runtime.engine._spare.keys[:, generation.request.prompt.context].clone()

    (generation, ours), (_, stale), (_, exact) = map(kv_after, (method := AllAtOnce(), Plain(), "full"))
    assert (torch.allclose(ours, exact, atol=1e-4), torch.allclose(stale, exact, atol=1e-4)) == (True, False)
    ((number, token, attention, positions, scores),) = method._steps
    assert (number, token, float(attention.sum())) == (0, generation.generated[0].token, pytest.approx(1))
    assert positions.tolist() == scores.tolist()
    assert len(positions) == len(attention) == generation.stats().reused_tokens
    assert len(positions) < generation.generated[-1].refreshed_rows < len(positions) + 1


def test_a_score_follows_what_is_recomputed_while_decoding(rag):
    (method,) = from_file(ROOT / "examples" / "follow_the_answer.py")
    generation = rag._generate(QUESTION, {"method": method, "ratio": 0.1, **ASK})
    answer = generation.finish()
    _, logprobs = rag._runtime.engine.score(replace(generation.request, scored=tuple(answer.token_ids)))
    for scored, decoded in zip(logprobs, answer.top_logprobs, strict=True):
        assert scored[list(decoded)].tolist() == pytest.approx(list(decoded.values()), abs=1e-4)


@pytest.mark.parametrize(
    ("hook", "returned", "message"),
    [
        ("primer_for", "text", "must return token ids"),
        ("primer_for", [-1], "must return token ids"),
        ("correct_kv", None, "must return keys and values"),
        ("recompute_while_decoding", [10**6], "must return indices"),
        ("recompute_while_decoding", 0.5, "must return indices"),
    ],
)
def test_a_wrong_result_is_named(rag, hook, returned, message):
    with pytest.raises(RequestError, match=message):
        rag.ask(QUESTION, method=type("Wrong", (Plain,), {hook: lambda *_: returned})(), **ASK)


@pytest.mark.parametrize("file", FILES)
def test_an_example_is_short_changes_the_answer_and_leaves_ratio_1_exact(rag, file):
    (method,) = from_file(path := ROOT / "examples" / f"{file}.py")
    assert len(path.read_text().splitlines()) < 40
    assert_same_distribution(*(rag.ask(QUESTION, method=own, ratio=1, **ASK) for own in (method, "full")))
    ours, usual = (rag.ask(QUESTION, method=own, ratio=0.3, **ASK) for own in (method, QueryAttention()))
    assert ours.top_logprobs != usual.top_logprobs


@pytest.mark.sglang
def test_the_examples_agree_on_both_engines(rag, tiny, tmp_path, monkeypatch):
    from servers import ALWAYS_FUSE, assert_agrees, connected, sglang_worker

    monkeypatch.setenv("QCFUSE_PLUGINS", ":".join(str(ROOT / "examples" / f"{file}.py") for file in FILES))
    with (
        sglang_worker(tmp_path / "worker", model=tiny(), **ALWAYS_FUSE) as worker,
        connected(worker, tmp_path) as far,
    ):
        for method in ("draft-peaks", "read-twice", "centred-values", "follow-the-answer", "draft-guided"):
            assert_agrees(*(own.ask(QUESTION, method=method, ratio=0.3, **ASK) for own in (far, rag)))


def test_a_score_has_stock_transformers_log_probabilities(rag, tiny):
    score = rag.score(QUESTION, "Ysolde Brackwater", passages=[A, B, C], ratio=1)
    prompt = rag.ask(QUESTION, **ASK).prompt_token_ids
    logits = stock_model(tiny())(torch.tensor([prompt + score.token_ids])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(score.token_ids)), score.token_ids]
    assert score.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert rag.score(QUESTION, "Ysolde Brackwater", passages=[A, B, C], ratio=0).logprobs != score.logprobs
    with pytest.raises(RequestError, match="empty"):
        rag.score(QUESTION, "", passages=[A])
