"""The layer pipeline against stock Transformers, tensor by tensor."""

from itertools import pairwise

import pytest
import torch

from helpers import GivenSource, stock_model, stock_prefill
from qcfuse.engines.embedded.model import TransformersModel
from qcfuse.fusion.attention import Repositioner
from qcfuse.fusion.encode import encode, prime
from qcfuse.fusion.interface import KV, CachedPrompt
from qcfuse.fusion.probe import BatchedProbe, attention_received, choose_anchors, high_norm, probe
from qcfuse.fusion.recompute import PrefillWindow, recompute
from qcfuse.fusion.select import make_plan
from qcfuse.models.spec import ModelSpec
from qcfuse.utils.trace import Trace

LENGTH = 150
CONTEXT = torch.arange(10, 140)


def load(folder):
    return TransformersModel.load(ModelSpec.find(str(folder)), torch.device("cpu"), torch.float32)


def random_tokens(count=LENGTH, seed=0):
    return torch.randint(5, 1000, (count,), generator=torch.Generator().manual_seed(seed))


def choose(share, seed=0):
    order = torch.randperm(len(CONTEXT), generator=torch.Generator().manual_seed(seed))
    return CONTEXT[order[: round(share * len(CONTEXT))]].sort().values


def poisoned_pool(model, slots=LENGTH):
    return KV(*(half.fill_(torch.nan) for half in model.kv_spec.empty(slots, model.device)))


def spoiled(kv, positions):
    return KV(*(half.index_fill(1, positions, torch.nan) for half in kv))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("share", [0, 0.05, 0.5, 0.9, 1])
def test_exact_kv_for_the_rest_and_garbage_for_the_selected_gives_full_prefill(family_folder, share):
    model, tokens, selected = load(family_folder), random_tokens(), choose(share, seed=int(share * 100))
    logits, exact = stock_prefill(stock_model(family_folder), tokens)
    pool, slots = poisoned_pool(model, 2 * LENGTH), torch.randperm(2 * LENGTH)[:LENGTH]
    source = GivenSource(spoiled(exact, selected), CONTEXT)
    fill = PrefillWindow(tokens, slots, range(LENGTH), make_plan(LENGTH, CONTEXT, selected), source)
    close(model.next_logits(recompute(model, pool.layer, [fill])), logits)
    close(pool.rows(slots), exact)


def test_recomputed_rows_do_not_see_later_tokens(tiny):
    model, tokens, selected = load(tiny()), random_tokens(), choose(0.3)
    plan, later = make_plan(LENGTH, CONTEXT, selected), int(selected[25])
    cached = KV(*torch.randn(2, 4, LENGTH, 2, 16))

    def hidden():
        fill = PrefillWindow(tokens, torch.arange(LENGTH), range(LENGTH), plan, GivenSource(cached, CONTEXT))
        return recompute(model, poisoned_pool(model).layer, [fill])

    before = hidden()
    tokens[later] += 1
    cached.values[:, later:] += 1
    after = hidden()
    assert torch.equal(before[plan < later], after[plan < later])
    assert (before[plan >= later] != after[plan >= later]).any(dim=1).all()


@pytest.mark.parametrize("warm", [10, 37], ids=["the system prompt", "half a chunk"])
def test_offsets_hold_after_a_prefix_hit(tiny, warm):
    model, tokens, selected = load(tiny()), random_tokens(), choose(0.5)
    logits, exact = stock_prefill(stock_model(tiny()), tokens)
    pool = poisoned_pool(model)
    pool.write(torch.arange(warm), exact.rows(slice(warm)))
    source = GivenSource(spoiled(exact, torch.cat([torch.arange(warm), selected])), CONTEXT)
    fill = PrefillWindow(
        tokens, torch.arange(LENGTH), range(warm, LENGTH), make_plan(LENGTH, CONTEXT, selected), source
    )
    close(model.next_logits(recompute(model, pool.layer, [fill])), logits)


def test_several_requests_fill_window_by_window(tiny):
    model, stock = load(tiny()), stock_model(tiny())
    prompts, selections = [random_tokens(seed=1), random_tokens(seed=2)], [choose(0.02), choose(0)]
    expected = [stock_prefill(stock, tokens)[1] for tokens in prompts]
    pool, tables = poisoned_pool(model, 2 * LENGTH), torch.randperm(2 * LENGTH).split(LENGTH)
    passes = []
    for start, end in pairwise(range(0, LENGTH + 1, 15)):
        fills = [
            PrefillWindow(
                tokens,
                slots[:end],
                range(start, end),
                make_plan(LENGTH, CONTEXT, selected),
                GivenSource(spoiled(exact, selected), CONTEXT),
            )
            for tokens, selected, exact, slots in zip(prompts, selections, expected, tables, strict=True)
        ]
        passes.append(recompute(model, pool.layer, fills))
    assert any(hidden is None for hidden in passes), "some window should have had no row to compute"
    for slots, exact in zip(tables, expected, strict=True):
        close(pool.rows(slots), exact)


@pytest.mark.parametrize(("origin", "start"), [(0, 3000), (40, 7), (40, 500)])
def test_moved_keys_equal_full_prefills_at_layer_0(family_folder, origin, start):
    model, tokens = load(family_folder), random_tokens(start + 30)
    primer = random_tokens(origin, seed=9).tolist()
    ((stored, _),) = encode(model, [tokens[start:].tolist()], prime(model, primer))
    _, exact = stock_prefill(stock_model(family_folder), tokens)
    moved = Repositioner(model, torch.full((30,), start - origin)).keys(0, stored.keys[0])
    torch.testing.assert_close(moved, exact.keys[0, start:], atol=2e-3, rtol=0)


def test_chunks_encoded_together_see_the_primer_and_not_each_other(tiny):
    model, stock = load(tiny()), stock_model(tiny())
    primer, *chunks = (random_tokens(count, seed=count).tolist() for count in (20, 1, 70, 9))
    encoded = encode(model, chunks, prime(model, primer))
    for chunk, (kv, _) in zip(chunks, encoded, strict=True):
        close(kv, stock_prefill(stock, torch.tensor(primer + chunk))[1].rows(slice(20, None)))


def cached_prompt(model, tokens, exact, cached, prefix, question_start):
    """All that stands between its prefix and its question is an anchor."""
    source, question = GivenSource(exact, torch.arange(prefix, question_start)), tokens[question_start:]
    slots = torch.arange(cached)
    return CachedPrompt(model, exact.layer, slots, prefix, tokens, question, question_start, source, Trace())


def test_prompts_that_share_a_probe_get_the_queries_of_a_full_prefill(tiny):
    model, tokens = load(tiny()), random_tokens()
    _, exact = stock_prefill(stock_model(tiny()), tokens)
    expected, passes, cuts = [], [], [(0, 30, 140), (20, 20, 100), (7, 9, 148)]
    window = PrefillWindow(tokens, torch.arange(len(tokens)), range(len(tokens)))
    pool = model.kv_spec.empty(len(tokens), model.device)
    recompute(model, pool.layer, [window], watch=lambda _, queries: expected.append(queries))
    model.module.model.layers[0].register_forward_pre_hook(lambda *_: passes.append(1))
    prober = BatchedProbe(prompts := [cached_prompt(model, tokens, exact, *own) for own in cuts], "high-norm")
    for prompt, (cached, prefix, start) in zip(prompts, cuts, strict=True):
        probed = prober(prompt, [2])
        close(probed.queries, [own[start:] for own in expected[:3]])
        assert probed.cost_in_rows == (prefix - cached + len(tokens) - start) * 2 / model.kv_spec.layers
    assert len(passes) == 1
    assert (len(prober(prompts[1], [3]).queries), len(passes)) == (4, 2)


def test_a_probe_over_exact_kv_gives_stock_attention_and_stops_at_its_layer(family_folder):
    model, stock, tokens = load(family_folder), stock_model(family_folder), random_tokens()
    _, exact = stock_prefill(stock, tokens)
    stock.set_attn_implementation("eager")
    weights = stock(tokens[None], output_attentions=True).attentions[2][0, :, 140:]
    ran = []
    for index, layer in enumerate(model.module.model.layers):
        layer.mlp.register_forward_hook(lambda *_, index=index: ran.append(index))
    queries = probe([cached_prompt(model, tokens, exact, 20, 20, 140)], [2], "high-norm")[0].queries
    scores = attention_received(queries[2], exact.keys[2], model.scale, causal=True, window=model.windows[2])
    torch.testing.assert_close(scores, weights.mean((0, 1)))
    assert ran == [0, 1]


def test_anchors_have_the_highest_key_norm_with_layers_weighed_equally(tiny):
    keys = torch.ones(2, 20, 2, 4)
    keys[0] *= 100
    keys[0, 3] *= 1.1  # The largest in absolute terms, but not for its layer.
    keys[1, [15, 7]] *= 2
    kv = KV(keys, torch.randn_like(keys))
    anchors = choose_anchors(high_norm(load(tiny()), kv), kv, 0.1)
    assert anchors.rows.tolist() == [7, 15]
    assert torch.equal(anchors.kv.values, kv.values[:, [7, 15]])
