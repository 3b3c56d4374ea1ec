"""Each method against its description, with stock Transformers as the judge, and users' own selectors."""

import sys

import pytest
import torch

from helpers import PLUGIN, QUESTION, A, B, C, assert_same_distribution, counts, stock_model, stock_prefill
from qcfuse import QueryAttention, RequestError, Selector
from qcfuse.cache.entry import StoredEntry
from qcfuse.cache.transfer import READER_THREADS
from qcfuse.fusion import registry
from qcfuse.fusion.correction import quote_mask
from qcfuse.fusion.interface import KV
from qcfuse.fusion.registry import methods, resolve_method

ASK = {"passages": [A, B, C], "max_tokens": 4, "top_logprobs": 5, "ratio": 0.25}


class Stock:
    """The prompt's tokens, and what stock Transformers makes of them whole and chunk by chunk."""

    def __init__(self, rag, folder):
        full = rag.ask(QUESTION, method="full", **ASK)
        self.tokens, self.context = (
            torch.tensor(full.prompt_token_ids),
            torch.tensor(full.recomputed_positions),
        )
        sizes = [len(rag._runtime.prompts.text_tokens(f"{text}\n\n")) for text in (A, B, C)]
        self.chunks = self.context.split(sizes)
        self.model = stock_model(folder)
        self.model.set_attn_implementation("eager")
        self.bare = KV.join([stock_prefill(self.model, self.tokens[chunk])[1] for chunk in self.chunks])

    def top(self, scores):
        return sorted(self.context[scores.topk(round(0.25 * len(self.context))).indices].tolist())

    def attention(self, probe_sees):
        """[layers, tokens], when a chunk sees only itself and the question only `probe_sees` of them."""
        size, start, end = len(self.tokens), self.context[0], self.context[-1] + 1
        sees = torch.ones(size, size, dtype=torch.bool).tril()
        sees[start:end] = False
        for chunk in self.chunks:
            sees[chunk[:, None], chunk] = torch.ones(len(chunk), len(chunk), dtype=torch.bool).tril()
        sees[end:, start:end] = False
        sees[end:, probe_sees] = True
        # Hidden tokens get a weight too small to matter, from which their logits can still be read.
        mask = torch.where(sees, 0.0, -torch.inf)
        mask[end:, start:end] = mask[end:, start:end].clamp(min=-40)
        weights = self.model(
            self.tokens[None], attention_mask=mask[None, None], output_attentions=True
        ).attentions
        logits = torch.cat(weights)[:, :, end:, start:end].log() - mask[end:, start:end]
        return logits.softmax(-1).mean((1, 2))

    def anchors(self, scores):
        per_chunk = zip(self.chunks, scores.split([len(chunk) for chunk in self.chunks]), strict=True)
        return torch.cat([chunk[own.topk(-(-len(chunk) // 10)).indices] for chunk, own in per_chunk])

    def key_norms(self):
        norms = self.bare.keys.norm(dim=-1).mean(-1).split([len(chunk) for chunk in self.chunks], dim=1)
        return torch.cat([(own / own.mean(1, keepdim=True)).mean(0) for own in norms])

    def received(self):
        weights = (
            self.model(self.tokens[chunk][None], output_attentions=True).attentions for chunk in self.chunks
        )
        sums = [torch.cat(own).sum((0, 1, 2)) for own in weights]
        return torch.cat([own / torch.arange(len(own), 0, -1) for own in sums])


@pytest.fixture
def stock(rag, tiny):
    return Stock(rag, tiny())


def picks(rag, method):
    return rag.ask(QUESTION, method=method, **ASK).recomputed_positions


@pytest.mark.parametrize(
    ("method", "sees", "layers"),
    [
        ("qcfuse-paper", lambda stock: stock.anchors(stock.key_norms()), [2]),
        ("qclast", lambda stock: stock.anchors(stock.key_norms()), [3]),
        ("qcall", lambda stock: stock.anchors(stock.key_norms()), [0, 1, 2, 3]),
        ("fusionrag", lambda stock: [], [3]),
        ("prophetkv", lambda stock: stock.context, [0, 1, 2, 3]),
        ("qcfuse-paper:anchor_rule=low-norm", lambda stock: stock.anchors(-stock.key_norms()), [2]),
        ("qcfuse-paper:anchor_rule=attention", lambda stock: stock.anchors(stock.received()), [2]),
        ("qcfuse-paper:anchor_rule=none:critical_layers=1+2", lambda stock: [], [1, 2]),
    ],
)
def test_a_probing_method_picks_what_the_question_attends_to(rag, stock, method, sees, layers):
    assert picks(rag, method) == stock.top(stock.attention(sees(stock))[layers].mean(0))


def test_cacheblend_picks_the_largest_drift_and_keeps_two_exact_layers(rag, stock):
    exact = stock_prefill(stock.model, stock.tokens)[1].rows(stock.context)
    assert picks(rag, "cacheblend") == stock.top((exact.values - stock.bare.values)[1].square().sum((1, 2)))
    fused = rag._runtime.engine._spare.rows(stock.context)
    torch.testing.assert_close(fused.layer(slice(2)), exact.layer(slice(2)), atol=1e-3, rtol=0)
    assert not torch.allclose(fused.values[2], exact.values[2], atol=1e-2)


def test_epic_picks_the_starts_of_the_chunks_after_the_first(rag, stock):
    chosen = picks(rag, "epic")
    second, third = stock.chunks[1].tolist(), stock.chunks[2].tolist()
    assert chosen == second[: -(-len(chosen) // 2)] + third[: len(chosen) // 2]


def test_random_follows_its_seed(rag):
    assert picks(rag, "random") == picks(rag, "random:seed=0") != picks(rag, "random:seed=1")


def test_qcfuse_puts_the_lowest_key_norms_first(rag, stock):
    lowest = stock.top(-stock.bare.keys[3].norm(dim=-1).mean(-1))
    assert picks(rag, "qcfuse:encoding=bare:sink_share=0.25") == lowest
    assert (
        picks(rag, "qcfuse:encoding=bare:sink_share=0:quote_boost=1") == picks(rag, "qcfuse-paper") != lowest
    )


def test_a_quote_of_the_question_reaches_twelve_tokens_on():
    tokens, question = torch.arange(100, 140), torch.tensor([1, 105, 106, 107, 108, 2, 130, 131, 132])
    assert quote_mask(tokens, question).nonzero().flatten().tolist() == list(range(5, 21))
    assert quote_mask(tokens[:9], question).tolist() == [False] * 5 + [True] * 4
    assert not quote_mask(tokens[:3], question).any()


@pytest.mark.parametrize(("quotes", "boosted"), [(1, True), (30, False)])
def test_qcfuse_favours_a_quote_unless_it_is_everywhere(rag, quotes, boosted):
    options = {**ASK, "passages": [C, "It is the ferry that sails on Sunday. " * quotes, C * 3], "ratio": 0.1}
    plain, ours = (
        rag.ask(QUESTION, method=method, **options).recomputed_positions
        for method in ("qcfuse:quote_boost=1", "qcfuse")
    )
    assert (ours != plain) == boosted


def test_every_method_is_exact_at_ratio_1_and_the_published_ones_share_their_kv(rag):
    options = {**ASK, "ratio": 1}
    full = rag.ask(QUESTION, method="full", **options)
    rag.precompute([A, B, C], method="reuse")
    rag.precompute([A, B, C])
    for name in methods().keys() - {"full", "reuse"}:
        answer = rag.ask(QUESTION, method=name, **options)
        assert (answer.stats.method_used, counts(answer)) == (name, (3, 0))
        assert_same_distribution(answer, full)


def test_qcfuse_reads_the_critical_keys_and_then_each_layer_once(open_rag, monkeypatch):
    for place in READER_THREADS:  # Several threads may begin their reads in any order.
        monkeypatch.setitem(READER_THREADS, place, 1)
    rag = open_rag()
    rag.precompute([A])
    reads, read = [], StoredEntry.read
    monkeypatch.setattr(StoredEntry, "read", lambda *a: reads.append((a[1], len(a[2]))) or read(*a))
    rag.ask(QUESTION, passages=[A], max_tokens=1)
    assert reads == [(2, 1), (0, 2), (1, 2), (2, 2), (3, 2)]


def test_settings_follow_a_name():
    text = "qcfuse:critical_layers=14+20:anchor_share=0.3"
    assert resolve_method(text) == QueryAttention(name=text, critical_layers=(14, 20), anchor_share=0.3)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("qcfuse:layer=3", "no setting 'layer'.*critical_layers"),
        ("full:ratio=1", "no setting 'ratio'"),
        ("qcfuse:critical_layers=deep", "critical_layers cannot be"),
        ("qcfuse:anchor_rule=best", "no anchor_rule 'best'"),
        ("qcfuse:quote_boost=0", "quote_boost"),
        ("qcfuse:sink_share=nan", "sink_share"),
        (QueryAttention(critical_layers="deep"), "'last' or 'all'"),
        (QueryAttention, "instance of Selector"),
    ],
)
def test_a_bad_setting_is_named(method, message):
    with pytest.raises(RequestError, match=message):
        resolve_method(method)


def test_a_plugin_file_adds_its_methods_to_the_command(cli, tiny, store, docs):
    options = ["--store", store, "--docs", docs, "--model", tiny(), "--max-tokens", 1, "--json"]
    for method in ("every-nth", "every-nth:step=2", "shortest"):
        status, answer, _ = cli("ask", "Why?", "--plugin", PLUGIN, "--method", method, *options)
        assert (status, answer["stats"]["method_used"]) == (0, method)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "There is no plugin"),
        ("1 / 0", "ZeroDivisionError"),
        ("x = 1", "defines no subclass"),
        ("from qcfuse import QueryAttention\nmine = QueryAttention(name='epic')", "is taken"),
    ],
)
def test_a_bad_plugin_is_named(cli, tmp_path, docs, code, message):
    if code:
        (tmp_path / "mine.py").write_text(code)
    status, _, errors = cli("ask", "Why?", "--docs", docs, "--plugin", tmp_path / "mine.py")
    assert (status, message in errors, "mine.py" in errors) == (2, True, True)


def test_a_package_adds_methods_by_entry_point_and_a_broken_one_spoils_only_itself(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(PLUGIN.read_text())
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info" / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info" / "entry_points.txt").write_text(
        "[qcfuse.methods]\nevery-nth = theirs:EveryNth\nbroken = theirs:Missing\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "from_packages", registry.from_packages.__wrapped__)
    assert isinstance(resolve_method("every-nth"), Selector)
    assert "broken" not in methods()
    with pytest.raises(RequestError, match="Cannot load method 'broken'"):
        resolve_method("broken")
    del sys.modules["theirs"]
