"""The embedded engine's exact prefix cache."""

import pytest
import torch

from helpers import QUESTION, A, B, C, assert_same_distribution
from qcfuse import QueryAttention
from qcfuse.cache.eviction import make_policy
from qcfuse.engines.embedded.prefix_cache import PrefixCache, restore
from qcfuse.fusion.interface import KV
from qcfuse.prompt.builder import DEFAULT_SYSTEM
from qcfuse.prompt.tokens import Prompt
from qcfuse.utils.hashing import digest

ASK = {"max_tokens": 4, "top_logprobs": 3}


@pytest.fixture
def uncached(open_rag, tmp_path):
    return open_rag(store=tmp_path / "uncached", prefix_budget=0)


def numbered(count):
    """Stacked KV of 8 bytes a token, in which each token holds its position."""
    return KV(*torch.arange(count).float().repeat(2, 1).view(2, 1, count, 1, 1))


def publish(cache, tokens):
    kv = numbered(len(tokens))
    cache.publish("n", Prompt(tuple(tokens)), (), kv)
    kv.values.zero_()  # The engine uses its buffer again.


def hit(cache, tokens, namespace="n"):
    kv = KV(*torch.zeros(2, 1, len(tokens), 1, 1))
    count = restore(cache.find(namespace, tokens).blocks, kv)
    assert kv.values.flatten()[:count].tolist() == list(range(count))
    return count


def test_one_changed_token_breaks_the_chain_and_a_salt_the_whole_of_it():
    cache, tokens = PrefixCache(10**6, make_policy("lru")), list(range(50))
    publish(cache, tokens)
    assert [hit(cache, tokens), hit(cache, [*tokens, 7]), hit(cache, tokens[:40])] == [50, 50, 32]
    assert hit(cache, [*tokens[:20], 99, *tokens[21:]]) == 16
    assert [hit(cache, tokens[16:]), hit(cache, tokens, "other")] == [0, 0]


def test_a_chain_is_evicted_from_its_end():
    cache, first, second = PrefixCache(8 * 80, make_policy("lru")), list(range(64)), list(range(100, 148))
    for tokens in (first, second):
        publish(cache, tokens)
    assert (hit(cache, first), hit(cache, second), cache.bytes) == (32, 48, 8 * 80)
    publish(cache, range(200))
    assert (hit(cache, range(200)), hit(cache, second)) == (80, 0)


@pytest.mark.parametrize("policy", ["lru", "lfu", "saecache"])
def test_only_lru_lets_a_scan_push_out_a_shared_prefix(policy):
    cache, shared = PrefixCache(8 * 160, make_policy(policy)), list(range(64))
    for start in range(1000, 9000, 1000):
        publish(cache, [*shared, *range(start, start + 32)])
    for start in range(20_000, 21_400, 100):
        publish(cache, range(start, start + 15))
    assert hit(cache, shared) == (0 if policy == "lru" else 64)
    assert cache.bytes <= 8 * 160


@pytest.mark.parametrize(
    "options", [{}, {"method": "full"}, {"passages": []}], ids=["fused", "full", "plain"]
)
def test_the_tenth_turn_prefills_only_what_is_new(rag, uncached, options):
    rows, messages, options = [], [], {"passages": [A, B], "ratio": 1, **ASK, **options}
    layer = rag._runtime.engine.model.module.model.layers[0]
    layer.mlp.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    for turn in range(10):
        earlier = rag.ask(messages[:-1], **options) if turn == 9 else None
        messages += [{"role": "user", "content": f"{QUESTION} ({turn})"}, {"role": "assistant", "content": C}]
    rows.clear()
    answer = rag.ask(messages[:-1], **options)
    cached = answer.stats.cached_prefix_tokens
    assert cached >= (
        earlier.recomputed_positions[0] if options["passages"] else earlier.stats.prompt_tokens - 15
    )
    assert sum(rows) < answer.stats.prompt_tokens - cached + 60, "the probe and decoding take the rest"
    assert cached > 500
    assert_same_distribution(answer, uncached.ask(messages[:-1], **options))


def as_plain_chat(context):
    """The tokens of a request with passages, in a request without them."""
    return {"question": context, "system": DEFAULT_SYSTEM, "passages": [], **ASK}


@pytest.mark.parametrize("warm", ["the system prompt", "half a chunk"])
def test_offsets_hold_after_a_prefix_hit(rag, uncached, warm):
    system = C * 2
    rag.ask(A[:45] if warm == "half a chunk" else "Hello.", system=system, passages=[], max_tokens=1)
    for ratio, method in ((0.5, "qcfuse"), (1, "full")):
        answer = rag.ask(QUESTION, passages=[A, B], system=system, ratio=ratio, **ASK)
        assert answer.stats.cached_prefix_tokens >= 48
        expected = uncached.ask(QUESTION, passages=[A, B], system=system, ratio=ratio, method=method, **ASK)
        assert_same_distribution(answer, expected)


def test_fused_kv_never_enters_it(rag, uncached):
    fused = rag.ask(QUESTION, passages=[A, B, C], **ASK)
    runtime = rag._runtime
    namespace = digest(
        runtime.encode_params(QueryAttention(), "default", "").namespace, runtime.remover.epoch("default")
    )
    cached = runtime.engine.prefixes.find(namespace, fused.prompt_token_ids)
    start = uncached.ask(QUESTION, passages=[A, B, C], method="full", max_tokens=1).recomputed_positions[0]
    assert cached.length == start
    request = as_plain_chat(f"{A}\n\n{B}\n\n{C}\n\nQuestion: {QUESTION}")
    after = rag.ask(**request)
    assert after.prompt_token_ids == fused.prompt_token_ids
    assert_same_distribution(after, uncached.ask(**request))


def test_a_repeat_runs_its_last_tokens_only_and_another_tenant_runs_them_all(rag):
    request = as_plain_chat(A * 4)
    cold, warm, other = rag.ask(**request), rag.ask(**request), rag.ask(**request, tenant="other")
    assert 0 < warm.stats.prompt_tokens - warm.stats.cached_prefix_tokens <= 16
    assert cold.stats.cached_prefix_tokens == other.stats.cached_prefix_tokens == 0
    assert_same_distribution(warm, cold)
