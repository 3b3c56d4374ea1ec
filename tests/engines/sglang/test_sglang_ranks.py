"""Two tensor-parallel ranks of real SGLang: the disk does not hold them up, and they stay in step."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from helpers import QUESTION, ROOT, A, B, C, assert_same_distribution, counts, kv_files_of
from qcfuse import Selector
from qcfuse.config import Settings
from servers import connected, eventually, sglang_worker

pytestmark = [pytest.mark.sglang, pytest.mark.xdist_group("ranks")]

PLAIN = list(range(500, 540))
ASK = {"max_tokens": 4, "top_logprobs": 3}


class FailsOnOneRank(Selector):
    """The worker runs its own class of this name."""

    def score(self, context):
        raise AssertionError


@pytest.fixture(scope="module")
def ranks(tiny, tmp_path_factory):
    environment = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "OMP_NUM_THREADS": "1", "QCFUSE_DISK_DEADLINE": "20"}
    environment["QCFUSE_PLUGINS"] = str(ROOT / "tests" / "fixtures" / "slow_disk.py")
    store, settings = tmp_path_factory.mktemp("ranks"), Settings(cpu_budget=10**8)
    with sglang_worker(store, "--tp-size", 2, model=tiny(), settings=settings, **environment) as started:
        yield started


@pytest.fixture
def rag(ranks, tmp_path):
    with connected(ranks, tmp_path) as opened:
        opened.ask(QUESTION, passages=["Loads the plugin."], max_tokens=1)
        opened.precompute(["Waits for its write."])
        yield opened


@contextmanager
def stalled(worker, what):
    """Gives a function that waits until the worker is stuck."""
    (latch := worker.store / what).touch()
    try:
        yield lambda: eventually(latch.with_suffix(".begun").exists)
    finally:
        latch.unlink()
        latch.with_suffix(".begun").unlink(missing_ok=True)


def test_tokens_come_while_kv_is_being_written(rag, ranks):
    def written():
        return len(kv_files_of(ranks.store, [A, B, C], "writing"))

    with ThreadPoolExecutor(1) as pool:
        with stalled(ranks, "write") as until_stuck:
            precomputing = pool.submit(rag.precompute, [A, B], tenant="writing")
            until_stuck()
            assert len(ranks.generate(PLAIN, 16)["output_ids"]) == 16
            answer = rag.ask(QUESTION, passages=[A, C], tenant="writing", **ASK)
            assert (answer.stats.method_used, counts(answer)) == ("qcfuse", (1, 1))
            assert (precomputing.done(), written()) == (False, 0)
        assert precomputing.result() == 2
    eventually(lambda: written() == 2 * 3)


def test_tokens_come_while_kv_is_being_promoted(rag, ranks):
    def hits():
        stats = rag.ask(QUESTION, passages=[A, B], tenant="promoting", **ASK).stats
        assert stats.method_used == "qcfuse"
        return stats.tier_hits

    rag.precompute([A, B], tenant="promoting")
    with stalled(ranks, "promote") as until_stuck:
        hits()
        until_stuck()
        assert len(ranks.generate(PLAIN, 16)["output_ids"]) == 16
        assert hits() == {"disk": 2}
    eventually(lambda: hits() == {"cpu": 2})


def test_an_error_on_one_rank_makes_both_fall_back(rag, open_rag):
    answer = rag.ask(QUESTION, passages=[A, B], tenant="failing", method=FailsOnOneRank(), **ASK)
    assert (answer.stats.method_used, "another rank" in answer.stats.fallback_reason) == ("full", True)
    assert_same_distribution(answer, open_rag().ask(QUESTION, passages=[A, B], method="full", **ASK))
    assert rag.ask(QUESTION, passages=[B, A], tenant="failing", **ASK).stats.method_used == "qcfuse"


def test_the_ranks_carry_out_one_plan(rag, open_rag):
    passages = [f"{number} {A * 4} {B * 4}" for number in range(6)]
    rag.precompute([*passages, "Yes."], tenant="planning")
    little = rag.ask(QUESTION, passages=["Yes.", C], tenant="planning", on_miss="background", **ASK).stats
    assert (little.method_used, "would lose" in little.fallback_reason, little.plan.computed) == (
        "full",
        True,
        1,
    )
    (reference := open_rag()).precompute(passages)
    for turn in range(4):  # Whatever it decides, ranks that disagreed would hang or answer wrongly.
        options = {"passages": passages[turn:] + passages[:turn], "ratio": 0, **ASK}
        answer = rag.ask(QUESTION, tenant="planning", on_miss="background", **options)
        plan = answer.stats.plan
        assert plan.loaded + plan.computed == 6
        if plan.loaded in (0, 6):
            expected = reference.ask(QUESTION, method="qcfuse" if plan.loaded else "full", **options)
            assert_same_distribution(answer, expected, tolerance=5e-3)
