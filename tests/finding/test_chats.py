"""A request starts from the longest KV that an earlier one of its kind left, even if that was fused."""

import random
import uuid
from functools import partial
from itertools import product

import pytest

from finding.test_finding import TEXTS, numbered, user
from helpers import QUESTION, assert_same_distribution
from qcfuse.query import Query
from servers import ENGINES, connected

PASSAGES = [text[:150].rpartition(" ")[0] for text in TEXTS[:24]]
PRICES = [("Amber", 14), ("Birch", 19)]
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

        def generate(messages, tenant="", **options):
            defaults = {"context": "find", "max_tokens": 2, "top_logprobs": 3, "tenant": own + tenant}
            return rag._runtime.generate(Query.of(messages, **defaults | options))

        def ask(messages, **options):
            return generate(messages, **options).finish()

        ask.generate, ask.precompute = generate, partial(rag.precompute, tenant=own)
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


def test_a_new_question_on_the_same_passages_resumes(ask):
    first, second = (
        ask(numbered(PASSAGES[:3], own), ratio=0.3).stats for own in (QUESTION, "What are the fares?")
    )
    assert (first.resumed, first.recomputed_tokens > 20) == (False, True)
    assert (second.resumed, second.recomputed_tokens < 16) == (True, True)


def test_fused_kv_does_not_answer_a_later_choice_among_look_alikes(ask):
    prices = [f"The day ticket of the {name} line costs {n} crowns at the kiosk." for name, n in PRICES]
    passages = [
        *PASSAGES[:4],
        *(f"{price} {text}" for text, price in zip(PASSAGES[4:], prices, strict=False)),
    ]
    ask.precompute(passages)
    assert ask(numbered(passages, QUESTION)).stats.method_used == "qcfuse"
    choice = numbered(passages, "How many crowns is the day ticket of the Amber line at the kiosk?")
    answer = ask(choice)
    assert (answer.stats.resumed, answer.stats.method_used) == (False, "full")
    assert_same_distribution(answer, ask(choice, context="none", salt="apart"), tolerance=5e-3)
    another = ask.generate(
        numbered(passages, f"How many crowns is the day ticket of the {PRICES[1][0]} line?")
    )
    assert another.finish().stats.prompt_tokens - another.cached_tokens < 64


def changed(parts, draw):
    """The prompt grows, loses its start or its end, or has a part replaced or cut short."""
    new, at = draw.choice([*PASSAGES, f"Step {draw.random()}: go on."]), draw.randrange(len(parts))
    return draw.choice(
        [
            [*parts, new],
            [*parts, new, draw.choice(PASSAGES)],
            parts[at:],
            parts[: at + 1],
            [*parts[:at], new, *parts[at + 1 :]],
            [*parts[:at], parts[at][: draw.randrange(1, 90)]],
        ]
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", ["qcfuse", "qcfuse:cautious=false"])
def test_no_prompt_of_a_random_sequence_runs_more_tokens_than_with_finding_off(ask, method, seed):
    """One that chooses among look-alikes may, since resuming from fused KV could give it a wrong fact."""
    draw, ran, choosing = random.Random(seed), {"find": [], "none": []}, []
    prompts = [draw.sample(PASSAGES, 4)]
    for _ in range(14):
        prompts.append(changed(draw.choice(prompts[-3:]), draw))
    for parts, context in product(prompts, ran):
        text = "\n\n".join(["Plan a day from these notes.", *parts, "What next?"])
        options = {"raw": text if seed % 2 else None, "tenant": "-other" * (context == "none")}
        generation = ask.generate(text, context=context, method=method, **options)
        ran[context].append(generation.finish().stats.prompt_tokens - generation.cached_tokens)
        if context == "find":
            choosing.append(generation.request.look_alikes_start is not None)
    pairs = zip(*ran.values(), choosing, strict=True)
    assert [(ours, theirs) for ours, theirs, chooses in pairs if ours > theirs and not chooses] == []
    assert method == "qcfuse" or not any(choosing)
    assert sum(ran["find"]) < sum(ran["none"])


def test_a_hybrid_resumes_its_fused_chat(open_rag, tiny):
    rag, options = (
        open_rag(tiny("qwen3.5")),
        {"context": "find", "max_tokens": 1, "ratio": 0, "top_logprobs": 3},
    )
    rag.precompute(PASSAGES)
    *_, before, last = (rag.ask(own, **options) for own in turns("history", 3))
    assert (last.stats.resumed, last.stats.cached_prefix_tokens > before.stats.cached_prefix_tokens) == (
        True,
        True,
    )
    fresh = open_rag(tiny("qwen3.5")).ask(list(turns("history", 3))[-1], **options)
    assert not fresh.stats.resumed
    assert_same_distribution(last, fresh, tolerance=5e-3)


def test_a_chat_that_began_exactly_keeps_that_start(ask):
    first, second, third = turns("history", 3)
    exact = ask(first, context="none").stats.prompt_tokens
    middle, last = ask(second).stats, ask(third).stats
    assert (middle.resumed, middle.cached_prefix_tokens >= exact - 16) == (False, True)
    assert (last.resumed, last.cached_prefix_tokens >= middle.prompt_tokens - 16) == (True, True)
    assert exact - 16 <= ask(third, context="none").stats.cached_prefix_tokens < exact + 32
