"""What a researcher's own method can read and decide."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

from helpers import QUESTION, ROOT, A, B, C, assert_same_distribution, counts, stock_model, stock_prefill
from preloaded import preloaded
from qcfuse import QueryAttention, RequestError, Selector
from qcfuse.fusion.registry import resolve_method
from qcfuse.model_profile import ModelProfile
from servers import served

ASK = {"passages": [A, B, C], "max_tokens": 3, "top_logprobs": 3}
EXAMPLES = [part for file in sorted((ROOT / "examples").glob("*.py")) for part in ("--plugin", file)]


def seen_by(rag, look):
    """What `look` makes of a request's context, and the answer."""

    class Looking(Selector):
        def score(self, context):
            found.append(look(context))
            return context.positions

    found = []
    answer = rag.ask(QUESTION, method=Looking(), **ASK)
    return found[0], answer


def test_at_layer_0_a_method_reads_what_stock_transformers_computes(rag, tiny):
    (positions, question, kv, norms, heads, mean), answer = seen_by(
        rag,
        lambda c: (
            c.positions,
            c.question,
            c.kv(0),
            c.key_norms(0),
            c.attention_by_head(0),
            c.attention([0]),
        ),
    )
    stock, tokens = stock_model(tiny()), torch.tensor(answer.prompt_token_ids)
    exact = stock_prefill(stock, tokens)[1].layer(0).rows(positions)
    stock.set_attn_implementation("eager")
    weights = stock(tokens[None], output_attentions=True).attentions[0][0][:, positions[-1] + 1 :, positions]
    expected = (weights / weights.sum(-1, keepdim=True)).mean(1)
    assert question.tolist() == answer.prompt_token_ids[positions[-1] + 1 :]
    torch.testing.assert_close(
        (*kv, norms, heads, mean[0]),
        (*exact, exact.keys.norm(dim=-1).mean(-1), expected, expected.mean(0)),
        atol=1e-3,
        rtol=0,
    )


def test_a_probe_is_run_once_for_all_the_layers_that_it_reached(rag):
    passes = []
    rag.precompute([A, B, C])
    rag.ask(QUESTION, **ASK)
    rag._runtime.engine.model.module.model.embed_tokens.register_forward_hook(lambda *_: passes.append(1))
    before, _ = seen_by(
        rag, lambda c: (c.attention([2]), c.attention_by_head(1), c.attention([0]), len(passes))
    )
    assert before[-1] == 1


def test_the_default_method_within_another_uses_the_profiles_layer(rag):
    class Wrapped(Selector):
        def score(self, context):
            return QueryAttention().score(context)

    rag._runtime.profile = ModelProfile((3,))
    wrapped, third, middle = (
        rag.ask(QUESTION, method=method, **ASK).recomputed_positions
        for method in (Wrapped(), "qcfuse:critical_layers=3", "qcfuse:critical_layers=2")
    )
    assert wrapped == third != middle


@dataclass(frozen=True)
class Fixed(Selector):
    share: float = 0.5

    def score(self, context):
        return context.positions

    def choose_ratio(self, context, scores, ratio):
        return self.share


@pytest.mark.parametrize(("asked", "given"), [(0.1, 0.5), (0.9, 0.5), (0, 0), (1, 1)])
def test_a_method_chooses_its_budget_unless_the_request_asks_for_none_or_all(rag, asked, given):
    stats = rag.ask(QUESTION, method=Fixed(), ratio=asked, **ASK).stats
    assert stats.recomputed_tokens == round(given * stats.context_tokens)


@dataclass(frozen=True, kw_only=True)
class Scaled(QueryAttention):
    gain: float = 1.0

    def transform_kv(self, keys, values):
        return keys, values * self.gain


def test_a_transform_shapes_the_stored_kv_and_has_entries_of_its_own(rag):
    plain, same, halved, again = (
        rag.ask(QUESTION, method=method, **ASK)
        for method in ("qcfuse", Scaled(), Scaled(gain=0.5), Scaled(gain=0.5, name="renamed"))
    )
    assert [counts(answer) for answer in (same, halved, again)] == [(0, 3), (0, 3), (3, 0)]
    assert_same_distribution(same, plain, tolerance=0)
    assert_same_distribution(again, halved, tolerance=0)
    assert halved.top_logprobs[0] != pytest.approx(plain.top_logprobs[0], abs=1e-2)


def test_a_methods_own_anchor_rule_decides_what_the_probe_sees(rag):
    class Shortest(QueryAttention):
        def score_anchors(self, keys, values):
            norms = keys.norm(dim=-1).mean(-1)
            return -(norms / norms.mean(1, keepdim=True)).mean(0)

    own, low, high = (
        rag.ask(QUESTION, method=method, **ASK).recomputed_positions
        for method in (Shortest(), "qcfuse:anchor_rule=low-norm", "qcfuse")
    )
    assert own == low != high


def test_a_chunk_is_encoded_behind_a_methods_own_primer(rag):
    class AfterA(QueryAttention):
        primer_text = A

    # B then has the company that it was encoded in, so its cached KV is exact.
    rag.precompute([B], method=AfterA())
    options = {**ASK, "passages": [A, B]}
    answer = rag.ask(QUESTION, method=AfterA(), ratio=0, **options)
    assert counts(answer) == (1, 1)

    class OnlyA(AfterA):
        def score(self, context):
            return -context.positions

    share = len(rag._runtime.prompts.text_tokens(f"{A}\n\n")) / answer.stats.context_tokens
    assert_same_distribution(
        rag.ask(QUESTION, method=OnlyA(), ratio=share, **options), rag.ask(QUESTION, method="full", **options)
    )


@dataclass(frozen=True, kw_only=True)
class Trained(QueryAttention):
    weights: Path = Path("gain.txt")

    def transform_kv(self, keys, values):
        file = self.weights / "gain.txt" if self.weights.is_dir() else self.weights
        return keys, values * float(file.read_text())


@pytest.mark.parametrize("name", ["gain.txt", "."], ids=["file", "folder"])
def test_changed_weights_get_new_kv_and_moved_ones_keep_theirs(rag, tmp_path, name):
    def ask(folder, gain):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "gain.txt").write_text(gain)
        return rag.ask(QUESTION, method=Trained(weights=tmp_path / folder / name), **ASK)

    first, changed, moved = ask("one", "1.0"), ask("one", "0.5"), ask("two", "0.5")
    assert [counts(answer) for answer in (first, changed, moved)] == [(0, 3), (0, 3), (3, 0)]
    assert_same_distribution(changed, rag.ask(QUESTION, method=Scaled(gain=0.5), **ASK), tolerance=0)


def test_a_client_cannot_point_a_method_at_a_file(tiny, store, monkeypatch):
    monkeypatch.setattr("qcfuse.fusion.registry.from_packages", lambda: {"trained": Trained(name="trained")})
    assert resolve_method("trained:weights=other.txt").weights == Path("other.txt")
    with served(tiny(), store) as own:
        for send in (own.chat, partial(own.post, "/v1/precompute")):
            reply = send(documents=[A], method="trained:weights=other.txt")
            assert (reply.status_code, "is a path" in reply.text) == (400, True)


@pytest.mark.parametrize(
    ("hook", "returned"),
    [
        *(("score", own) for own in (None, "high", {}, [None])),
        *(("choose_ratio", own) for own in (None, "half", math.nan, torch.ones(2))),
        *(("layers_to_probe", own) for own in (2, [1.5], [99], "all")),
        *(("transform_kv", own) for own in (None, (None, None), torch.ones(3))),
        ("score_anchors", "first"),
    ],
    ids=str,
)
def test_whatever_a_method_returns_wrongly_its_name_is_in_the_error(rag, hook, returned):
    method = type("Mine", (Fixed,), {"name": "mine", hook: lambda *_: returned})()
    with pytest.raises(RequestError, match="'mine'"):
        rag.ask(QUESTION, method=method, **ASK)


class NotFinite(QueryAttention):
    def transform_kv(self, keys, values):
        return keys, values / 0


class Misshapen(QueryAttention):
    def transform_kv(self, keys, values):
        return keys[:, 1:], values


class FewAnchorScores(QueryAttention):
    def score_anchors(self, keys, values):
        return torch.zeros(2)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Fixed(1.5), "chose the ratio 1.5"),
        (Misshapen(), "keep the shape"),
        (FewAnchorScores(), "one number"),
        (NotFinite(), "not finite"),
    ],
)
def test_a_wrong_result_of_a_method_is_named(rag, method, message):
    with pytest.raises(RequestError, match=message):
        rag.ask(QUESTION, method=method, **ASK)


@pytest.mark.parametrize("statement", ["import {}", "from pk import {}", "from . import {}"])
def test_a_plugin_imports_its_neighbour_and_takes_the_settings_that_it_inherits(
    tmp_path, monkeypatch, statement
):
    neighbour = f"near_{len(statement)}"
    (folder := tmp_path / "pk").mkdir()
    (folder / f"{neighbour}.py").write_text("LAYER = 2")
    (folder / "m.py").write_text(
        f"""{statement.format(neighbour)}
import dataclasses, qcfuse

@dataclasses.dataclass(frozen=True)
class Early(qcfuse.Selector):
    name: str = "early"
    layer: int = {neighbour}.LAYER

    def score(self, context):
        return context.attention([self.layer])[0]
"""
    )
    monkeypatch.setenv("QCFUSE_PLUGINS", str(folder / "m.py"))
    monkeypatch.syspath_prepend(tmp_path / "nowhere")  # So that the path is put back afterwards.
    method = resolve_method("early:encoding=bare:anchor_share=0.5")
    assert (method.layer, method.encoding, method.anchor_share) == (2, "bare", 0.5)
    assert resolve_method("early").encoding == "primed"


@pytest.mark.parametrize("engine", ["transformers", "sglang"])
@pytest.mark.sglang
def test_the_examples_run_in_eval(cli, tiny, tmp_path, monkeypatch, engine):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    options = ["--model", tiny(), "--dtype", "float32", "--limit", 1, "--context-tokens", 300, *EXAMPLES]
    options += ["--ratios", 0.3]
    options += [
        "--methods",
        "enough-attention,quiet-starts,quiet-starts:gain=1,qcfuse:encoding=bare",
    ]
    options += ["--max-tokens", 2, "--engine", engine, "--out", tmp_path, "--json"]
    with preloaded():
        status, result, errors = cli("eval", "multi-key", *options)
    assert status == 0, errors
    _, enough, quiet, unchanged, bare = result["multi-key"]
    assert enough["recomputed_tokens"] != bare["recomputed_tokens"] == quiet["recomputed_tokens"]
    assert quiet["kl"] != unchanged["kl"] == bare["kl"]
