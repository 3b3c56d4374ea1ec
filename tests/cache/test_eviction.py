"""The eviction policies, the container that obeys them, and `qcfuse bench cache`."""

import json
import math
import random
from bisect import bisect
from collections import OrderedDict, defaultdict
from functools import partial
from heapq import nlargest
from itertools import count, groupby, takewhile

import pytest
import torch

from helpers import QUESTION, A, B, C
from qcfuse import RequestError
from qcfuse.cache.eviction import make_policy, policy
from qcfuse.cache.eviction.policy import BudgetedCache, Visit
from qcfuse.cache.eviction.predictor import GapDistribution, decay, fit_gamma
from qcfuse.cache.eviction.saecache import SAECache
from qcfuse.config import EVICTION_POLICIES
from qcfuse_eval.bench.eviction import SimulatedCache, compare, generate_traffic, read_trace


def visit(time, keys, kind="unknown", generated=0, hidden=None):
    return Visit(time, keys, [kind] * len(keys), len(keys) - generated, hidden)


@pytest.fixture(scope="module")
def traffic():
    return generate_traffic(700, seed=5)


def test_lru_agrees_with_a_plain_list(traffic):
    replay, order = SimulatedCache(make_policy("lru"), 300), OrderedDict()
    for seen in traffic:
        expected = next((n for n, key in enumerate(seen.keys) if key not in order), len(seen.keys))
        assert replay.hits(seen) == expected
        for key in reversed(seen.keys):
            order[key] = order.pop(key, None)
        while len(order) > 300:
            order.popitem(last=False)


@pytest.mark.parametrize("name", EVICTION_POLICIES)
def test_the_budget_holds_and_no_block_outlives_its_parent(name, traffic, monkeypatch):
    monkeypatch.setattr(policy, "_REMEMBERED_BLOCKS", 50)  # So it holds blocks that it has forgotten.
    replay, parents = SimulatedCache(make_policy(name), 120), {}
    for seen in traffic[:600]:
        parents |= dict(zip(seen.keys[1:], seen.keys, strict=False))
        replay.hits(seen)
        held = set(replay._cache)
        assert len(held) == replay._cache.used <= 120
        assert all(parents.get(key, key) in held for key in held)


@pytest.mark.parametrize("name", EVICTION_POLICIES)
def test_what_is_in_use_stays_and_can_go_later(name):
    busy = {"a"}
    cache = BudgetedCache(3, make_policy(name), busy.__contains__)
    for time, key in enumerate("abc"):
        cache.see(visit(time, [key]))
        cache.put(key, key, 1)
    assert cache.make_room(3) is None
    assert (cache.make_room(2), list(cache)) == (["b", "c"], ["a"])
    busy.clear()
    assert cache.make_room(3) == ["a"]


def test_hits_alone_do_not_make_the_lines_grow():
    replay = SimulatedCache(make_policy("lru"), 10)
    for time in range(500):
        replay.hits(visit(time, [1, 2]))
    assert sum(map(len, replay._cache._lines.values())) <= 5


def test_the_fits_recover_known_parameters():
    gaps, draw = GapDistribution(4.15, 0.97), random.Random(0)
    for _ in range(2000):
        gaps.add(draw.lognormvariate(2, 0.5))
    assert (gaps.mu, gaps.sigma) == pytest.approx((2, 0.5), abs=0.06)
    assert gaps.survival(math.exp(gaps.mu + gaps.sigma)) == pytest.approx(0.1587, abs=1e-3)
    assert fit_gamma({at / 8: 3 * decay(at / 8, 0.5) for at in range(8)}) == 0.5


def test_blocks_go_to_their_queues():
    sae = SAECache()
    sae.see(visit(0, [1, 2, 3, 4], generated=1))
    sae.see(visit(50, [1, 5, 6]))
    sae.see(visit(60, [7, 8], "tool"))
    assert [sae._blocks[key].queue for key in (1, 3, 4, 8)] == ["structural", "chat", "evict-first", "agent"]
    assert min((1, 3, 4, 6, 8), key=sae.priority) == 4
    sae.see(visit(70, [1, 2, 3, 9]))
    assert sae._blocks[9].turn.number == 2


def test_the_predictor_learns_from_the_hidden_state_which_first_turns_get_a_second():
    sae, ids, draw = SAECache(), count(), torch.Generator().manual_seed(1)
    topics, before = torch.randn(2, 200, generator=draw), torch.get_rng_state()
    with torch.inference_mode():  # As in an engine.
        for time in range(0, 60_000, 100):
            keys, topic = [next(ids)], time // 100 % 2
            sae.see(visit(time, keys, "user", hidden=topics[topic] + torch.randn(200, generator=draw)))
            if topic:
                sae.see(visit(time + 60, [*keys, next(ids)], "user"))
        for topic in topics:
            sae.see(visit(60_000, [next(ids)], "user", hidden=topic))
    ends, goes_on = (sae._predictor.chance(*sample) for sample in list(sae._predictor._samples)[-2:])
    assert ends < 0.2 < 0.8 < goes_on
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.slow
def test_saecache_beats_the_plain_policies_and_its_weights_follow_the_mix(traffic):
    result = compare(traffic, ["lru", "lfu", "saecache", "belady"], [400])
    rates = result["hit_rate"]
    assert max(rates["lru"], rates["lfu"]) < rates["saecache"] < rates["belady"]
    early, late = (min(result["learned"], key=lambda at: abs(at["time"] - time)) for time in (340, 690))
    assert late["types"]["tool"] > early["types"]["tool"]
    assert late["types"]["reasoning"] < 0.2 < 1 < late["types"]["system"]


def write_trace(path, *requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path


def plain_hit_rate(chains, capacity, worth):
    """Of a cache that keeps the blocks of most `worth`, which it works out afresh after each request."""
    held, hits = [], 0
    for now, chain in enumerate(chains):
        hits += len(list(takewhile(held.__contains__, chain)))
        held = nlargest(capacity, {*held, *chain}, key=partial(worth, now))
    return hits / sum(map(len, chains))


def test_lru_and_belady_give_the_rates_of_plain_versions_on_a_trace_file(traffic, tmp_path):
    chains, uses = [list(seen.keys) for seen in traffic[:400]], defaultdict(list)
    depth = {key: place for chain in chains for place, key in enumerate(chain)}
    for number, chain in enumerate(chains):
        for key in chain:
            uses[key].append(number)

    def last_use(now, key):
        return uses[key][bisect(uses[key], now) - 1], -depth[key]

    def next_use(now, key):
        return -next((use for use in uses[key] if use > now), math.inf), -depth[key]

    requests = [
        {"timestamp": number, "input_length": 512 * len(chain) - 9, "output_length": 7, "hash_ids": chain}
        for number, chain in enumerate(chains)
    ]
    visits = read_trace(write_trace(tmp_path / "trace.jsonl", *reversed(requests)), 512)
    expected = {"lru": plain_hit_rate(chains, 150, last_use), "belady": plain_hit_rate(chains, 150, next_use)}
    assert compare(visits, ["lru", "belady"], [150])["hit_rate"] == expected
    assert 0 < expected["lru"] < expected["belady"]


def test_the_command_counts_leading_hits_over_all_blocks(cli, tmp_path):
    chains = [[0, 1], [0, 2], [], [0, 1, 3]]
    trace = write_trace(tmp_path / "t", *({"timestamp": 0, "hash_ids": keys} for keys in chains))
    status, result, _ = cli("bench", "cache", trace, "--capacity", "2,9", "--plot", tmp_path / "p", "--json")
    assert status == 0
    assert (result["hit_rate"]["lru"], result["hit_rate"]["belady"]) == (2 / 7, 3 / 7)
    assert set(result["capacities"][1]["hit_rate"].values()) == {3 / 7}
    assert (tmp_path / "p").read_bytes().startswith(b"\x89PNG")


def test_generated_traffic_is_labelled(cli):
    output = cli(
        "bench", "cache", "generated", "--sessions", 20, "--capacity", 50, "--policies", "ablations"
    )[1]
    assert output.startswith("Generated")
    assert "saecache-no-predictor" in output


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"timestamp": 1}, [], "line 2: hash_ids is wrong"),
        ({"timestamp": "soon", "hash_ids": [1]}, [], "line 2: timestamp is wrong"),
        (7, [], "line 2: the record is wrong"),
        ({"timestamp": 1, "hash_ids": [2, 1]}, [], "line 2: block 2 follows another"),
        (None, ["--policies", "mru"], "no policy 'mru'"),
        (None, ["--capacity", "0"], "--capacity is '0'"),
        (None, ["--plot", "nowhere/p.png"], "Cannot write nowhere"),
    ],
)
def test_a_mistake_is_named(cli, tmp_path, second, options, message):
    trace = write_trace(tmp_path / "t", {"timestamp": 0, "hash_ids": [1, 2]}, second)
    status, _, errors = cli("bench", "cache", trace, *options)
    assert status == 2
    assert message in errors


def test_lpc_drops_first_what_a_conversation_has_left_behind():
    cache = BudgetedCache(5, make_policy("lpc"))
    for time, keys in ((0, ["x", "y"]), (1, ["a", "b", "old"]), (2, ["a", "b", "new"])):
        cache.see(visit(time, keys, "user"))
        for parent, key in zip([None, *keys], keys, strict=False):
            if not cache.peek(key):
                cache.put(key, key, 1, parent)
    assert (cache.make_room(), cache.make_room(1)) == (["old"], ["y"])


def test_lpc_keeps_a_long_conversation_over_a_newer_one_until_it_has_been_idle_too_long():
    def order(idle):
        lpc = make_policy("lpc")
        for turn in range(1, 6):
            lpc.see(visit(60 * turn, list(range(turn)), "user"))
        lpc.see(visit(300 + idle, ["new"], "user"))
        return sorted([4, "new"], key=lpc.priority)

    assert (order(10), order(1000)) == (["new", 4], [4, "new"])


def test_lpc_beats_lru_by_learning_which_conversations_go_on(traffic):
    rates = compare(traffic, ["lru", "lpc"], [1500])["hit_rate"]
    assert rates["lpc"] > rates["lru"]


def test_lpc_sees_an_embedding_of_the_users_messages_alone(open_rag):
    rag = open_rag(eviction="lpc")
    for system, question in ((A, QUESTION), (B, QUESTION), (A, C)):
        rag.ask(question, system=system, passages=[], max_tokens=1)
    same, again, other = (
        own[1:] for _, own in rag._runtime.engine.prefixes._blocks._policy._predictor._samples
    )
    assert math.dist(same, again) < math.dist(same, other) / 4


def test_the_store_remembers_its_policy_and_refuses_an_unknown_one(open_rag):
    with pytest.raises(RequestError, match="no eviction policy 'mru'"):
        open_rag(eviction="mru")
    open_rag(eviction="lfu")
    assert type(open_rag()._runtime.engine.prefixes._blocks._policy) is policy.LFU


def test_the_engine_tells_the_policy_of_roles_and_of_the_hidden_state(rag):
    turns = [("system", C), ("user", A), ("assistant", B), ("user", QUESTION)]
    rag.ask([{"role": role, "content": text} for role, text in turns], passages=[], max_tokens=40)
    sae = rag._runtime.engine.prefixes._blocks._policy
    blocks = list(reversed(sae._blocks.values()))
    assert [kind for kind, _ in groupby(block.kind for block in blocks)] == [
        *(r for r, _ in turns),
        "assistant",
    ]
    assert (blocks[0].queue, blocks[-1].queue) == ("chat", "evict-first")
    assert sum(sae._predictor._samples[0][1][-64:] != 0) > 16
