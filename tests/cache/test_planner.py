"""What the planner decides at given rates. How well its rates match real time is left to a benchmark."""

import pytest

from helpers import QUESTION, A, B, C, assert_same_distribution
from qcfuse.cache.costs import ComputeRates, CostModel, PrefillSize
from qcfuse.cache.loader import PlacedEntry
from qcfuse.store.kv_files import DISK, PAGE_CACHE

PASSAGES = [f"{number} {text * 3}" for number, text in enumerate([A, B, C] * 2)]
ASK = {"passages": PASSAGES, "max_tokens": 1, "top_logprobs": 3, "ratio": 0.2}


@pytest.fixture
def ask(open_rag, monkeypatch):
    """Asks with reads that take `slowdown` times as long as a full prefill, on a slow imagined machine."""
    monkeypatch.setattr("qcfuse.cache.costs.STAGES_AHEAD", 0)  # Else no read of so few layers overlaps.
    rag = open_rag(cpu_budget="10MB")
    engine = rag._runtime.engine
    planner, cache = engine.planner, engine.chunks.cache
    tiers, cache.tiers = cache.tiers, None
    planner.costs = CostModel(planner._sizes, ComputeRates(flops_per_s=1e6))
    monkeypatch.setattr(planner.cost_history, "learn", lambda *_: None)
    rag.precompute(PASSAGES)
    stats = rag.ask(QUESTION, on_miss="background", **ASK).stats
    even = stats.context_tokens * engine.stored_kv_spec.token_bytes / (stats.plan.full_ms / 1000)

    def ask(slowdown, in_memory=(), **options):
        monkeypatch.setattr(cache.readers, "rate", lambda _: even / slowdown)
        if in_memory:
            cache.flush().result()  # Else the hits of earlier requests might move up too.
            cache.tiers = tiers
            rag.ask(QUESTION, passages=in_memory, max_tokens=1)
            cache.flush().result()
        return rag.ask(QUESTION, **{"on_miss": "background", **ASK, **options})

    return ask


def test_the_slower_the_reads_the_more_is_computed_until_nothing_is_fused(ask):
    answers = [ask(slowdown) for slowdown in (0.01, 0.6, 1, 3, 20)]
    loaded = [answer.stats.plan.loaded for answer in answers]
    assert loaded == sorted(loaded, reverse=True)
    assert (loaded[0], 0 < loaded[2] < loaded[1] < 6, loaded[-1]) == (6, True, 0)
    for answer in answers:
        stats, plan = answer.stats, answer.stats.plan
        assert (plan.loaded + plan.computed, stats.chunk_hits) == (6, 6)
        assert (stats.method_used == "qcfuse") == bool(plan.loaded) == (not stats.fallback_reason)
        assert plan.fused_ms < plan.full_ms or not plan.loaded
    assert "no bottleneck" in answers[0].stats.plan.reason
    assert "fusion would lose" in answers[-1].stats.fallback_reason
    assert_same_distribution(answers[-1], ask(1, method="full"))


def test_the_earliest_passages_are_the_ones_that_are_computed(ask):
    context, answer = ask(1, method="full").recomputed_positions, ask(1, ratio=0)
    assert 0 < answer.stats.plan.computed < 6
    assert answer.recomputed_positions == context[: answer.stats.recomputed_tokens]


def test_what_is_in_memory_is_loaded_however_slow_the_disk(ask):
    context = ask(1, method="full").recomputed_positions
    answer = ask(100, in_memory=PASSAGES[:3], ratio=0)
    assert (answer.stats.plan.loaded, answer.stats.tier_hits) == (3, {"cpu": 3, "disk": 3})
    assert answer.recomputed_positions == context[-answer.stats.recomputed_tokens :]


def test_the_python_default_fuses_whatever_the_rates(ask):
    slow, fast = (ask(slowdown, on_miss="inline") for slowdown in (1000, 0.01))
    assert (slow.stats.method_used, slow.stats.plan) == ("qcfuse", None)
    assert_same_distribution(slow, fast, tolerance=0)


def test_with_next_to_nothing_cached_it_prefills_in_the_ordinary_way_unless_it_is_off(open_rag, monkeypatch):
    options = {"passages": ["Yes.", A], "on_miss": "background", "max_tokens": 1}
    open_rag().precompute(["Yes."])
    stats = open_rag().ask(QUESTION, **options).stats
    assert (stats.method_used, stats.chunk_hits, stats.reused_tokens) == ("full", 1, 0)
    assert "would lose" in stats.fallback_reason
    monkeypatch.setenv("QCFUSE_PLANNER", "off")
    stats = open_rag().ask(QUESTION, **options).stats
    assert (stats.method_used, stats.plan) == ("qcfuse", None)


def test_it_notices_a_slow_disk_and_then_that_it_has_recovered(rag):
    engine = rag._runtime.engine
    readers = engine.chunks.cache.readers
    engine.planner.costs = CostModel(engine.planner._sizes, ComputeRates(flops_per_s=5e9))
    engine.planner.cost_history.learn = lambda *_: None
    rag.precompute(PASSAGES)

    def loaded():
        plan = rag.ask(QUESTION, on_miss="background", **ASK).stats.plan
        while not readers.idle:
            pass
        return plan.loaded

    readers.cap = 5e5
    assert [loaded(), loaded()] == [6, 0]
    assert max(readers.rate(place) or 0 for place in (DISK, PAGE_CACHE)) < 1.2 * readers.cap
    readers.cap = None
    assert any(loaded() for _ in range(50)), readers.rate(PAGE_CACHE)


def traffic(rag):
    """Gives a function that serves requests at given real costs, and says which of them were fused."""
    planner = rag._runtime.engine.planner
    planner.costs = CostModel(planner._sizes, ComputeRates(flops_per_s=1e6))
    entry = type("Entry", (), {"spec": None, "place": "device"})()

    def serve(count, fused_cost, ordinary_s=None, tokens=3000):
        """`fused_cost` is in ordinary prefills, which take `ordinary_s` or else what was expected."""
        work, fused = PrefillSize(0, tokens + 30, 20, 0, 0.1, 1), []
        full_s = ordinary_s or planner.costs.full(work)
        for _ in range(count):
            decision = planner.decide([PlacedEntry(entry, range(tokens), 10)], work)
            fused.append(bool(decision.loaded))
            if decision.loaded:
                planner.observe(decision, fused_cost * full_s)
            else:
                planner.observe_full_prefill([range(work.end)], full_s)
        return fused

    return serve


def test_it_stops_fusing_when_that_gets_slow_and_begins_again_when_it_recovers(rag):
    serve = traffic(rag)
    assert 95 <= sum(serve(100, 0.2)) < 100, "it also times the ordinary prefill"
    assert sum(serve(20, 3)) <= 6
    assert 1 <= sum(serve(40, 3)) <= 2, "it also times fusion"
    assert sum(serve(100, 0.2)[70:]) >= 29


def test_it_learns_that_the_engines_own_prefill_is_quicker_than_it_seemed(rag):
    fused = traffic(rag)(500, 3.5, ordinary_s=0.01)
    assert not fused[19] or not fused[18]
    assert sum(fused[20:]) <= 8


def test_it_learns_that_by_a_trial_if_fusion_takes_what_was_expected(rag):
    serve, planner = traffic(rag), rag._runtime.engine.planner
    fused_s = planner.costs.recompute(PrefillSize(0, 3030, 20, 3000, 0.1, 1))
    fused = serve(500, 3.5, ordinary_s=fused_s / 3.5)
    assert fused[:13] == [True] * 11 + [False] * 2
    assert sum(fused[20:]) <= 8


def test_one_stall_does_not_stop_fusion_and_short_prompts_are_judged_apart(rag):
    serve = traffic(rag)
    serve(20, 0.2)
    assert all(serve(1, 100) + serve(10, 0.2))
    assert sum(serve(20, 3, tokens=300)[10:]) <= 1
    assert all(serve(10, 0.2))


def test_bench_planner_times_three_sides_at_each_rate(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--model", tiny(), "--dtype", "float32", "--limit", 1, "--slowdowns", 300, "--json"]
    free, capped = cli("bench", "planner", *options)[1]["cases"]
    assert (free["bytes_per_s"], capped["slowdown"]) == (None, 3)
    assert min(capped[f"{side}_ms"] for side in ("planned", "never", "always")) > 0
