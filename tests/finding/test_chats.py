"""A chat goes on from its last turn's KV, even if that was fused, and nothing else does."""

import uuid

import pytest

from finding.test_finding import TEXTS, numbered, user
from helpers import QUESTION, assert_same_distribution
from qcfuse.query import Query
from servers import ENGINES, connected

PASSAGES = [text[:150].rpartition(" ")[0] for text in TEXTS[:24]]
REPLY = {"role": "assistant", "content": "I see."}


@pytest.fixture(params=ENGINES)
def ask(request, open_rag, tmp_path):
    """Asks as a tenant that knows the passages."""
    with (
        connected(request.getfixturevalue("worker"), tmp_path)
        if request.param == "sglang"
        else open_rag() as rag
    ):
        for tenant in (own := uuid.uuid4().hex, f"{own}-other"):
            rag.precompute(PASSAGES, tenant=tenant)

        def ask(messages, tenant="", **options):
            defaults = {"context": "find", "max_tokens": 2, "top_logprobs": 3, "tenant": own + tenant}
            return rag._runtime.generate(Query.of(messages, **defaults | options)).finish()

        yield ask


def turns(where, count=10):
    """The messages of each turn, with two passages."""
    chat = []
    for turn in range(count):
        own, question = PASSAGES[2 * turn : 2 * turn + 2], f"What is the matter with number {turn}?"
        fixed = {"system": PASSAGES[:3], "changing system": [PASSAGES[23], *own]}.get(where)
        asking = [user(question)] if fixed else numbered(own, question)
        yield [{"role": "system", "content": "\n".join(fixed or ["Be brief."])}, *chat, *asking]
        chat += [*(asking if where == "history" else [user(question)]), REPLY]


@pytest.mark.parametrize("where", ["history", "last message", "system", "changing system"])
@pytest.mark.slow
def test_no_turn_runs_more_tokens_than_with_finding_off(serve, where):
    served, salt = serve(), uuid.uuid4().hex
    served.post("/v1/precompute", documents=PASSAGES, cache_salt=salt).raise_for_status()

    def ran(messages, **fields):
        usage = served.chat(messages=messages, max_tokens=2, **fields).json()["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    found = [ran(messages, context="find", cache_salt=salt) for messages in turns(where)]
    plain = [ran(messages, context="none", cache_salt=f"{salt}-off") for messages in turns(where)]
    assert [ours <= theirs for ours, theirs in zip(found, plain, strict=True)] == [True] * 10
    assert sum(found) < 0.9 * sum(plain)


def test_the_next_turn_goes_on_from_the_very_kv_that_the_last_left(ask):
    first = numbered(PASSAGES[:3])
    whole = ask(first, max_tokens=1, ratio=0)
    again = ask(second := [*first, REPLY, user(QUESTION)], ratio=0)
    stats = again.stats
    assert (stats.resumed, stats.method_used, stats.fallback_reason) == (True, "qcfuse", None)
    assert stats.cached_prefix_tokens >= whole.stats.prompt_tokens - 16
    assert_same_distribution(again, ask(second, tenant="-other", ratio=0), tolerance=5e-3)


@pytest.mark.parametrize(
    "other",
    [
        {"method": "full"},
        {"context": "none"},
        {"ratio": 1},
        {"ratio": 0.5},
        {"tenant": "-other"},
        {"salt": "x"},
    ],
    ids=str,
)
def test_fused_kv_serves_no_exact_request_and_no_other_ratio_tenant_or_salt(ask, other):
    first, second = turns("history", 2)
    exact = ask(second, context="none", salt="apart")
    fused = ask(first)
    answer = ask(second, **other)
    assert (fused.stats.method_used, answer.stats.resumed) == ("qcfuse", False)
    assert answer.stats.cached_prefix_tokens < 48
    if other.get("ratio") != 0.5 and "tenant" not in other:
        assert_same_distribution(answer, exact, tolerance=5e-3)


def test_a_new_question_on_the_same_passages_chooses_its_own_tokens(ask):
    for question in (QUESTION, "What are the fares?"):
        stats = ask(numbered(PASSAGES[:3], question), ratio=0.3).stats
        assert (stats.resumed, stats.recomputed_tokens > 20) == (False, True)


def test_a_chat_that_began_exactly_keeps_that_start(ask):
    first, second, third = turns("history", 3)
    exact = ask(first, context="none").stats.prompt_tokens
    middle, last = ask(second).stats, ask(third).stats
    assert (middle.resumed, middle.cached_prefix_tokens >= exact - 16) == (False, True)
    assert (last.resumed, last.cached_prefix_tokens >= middle.prompt_tokens - 16) == (True, True)
    assert exact - 16 <= ask(third, context="none").stats.cached_prefix_tokens < exact + 32
