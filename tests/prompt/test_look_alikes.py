"""Passages of one wording are computed, and not trusted to their cached KV."""

import random
import uuid

import pytest

from helpers import QUESTION, A, B, C, assert_same_distribution
from qcfuse.models.spec import ModelSpec
from qcfuse.monitoring.controller import Target
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.look_alikes import find_forced_tokens
from qcfuse.types import Passage
from qcfuse_eval.data.datasets import written_examples
from qcfuse_eval.data.generated import look_alikes
from qcfuse_eval.data.sample import sentence_runs

PROSE = [" ".join(run) for run in sentence_runs(3)[::5]][:8]
KEYS = ["flour", "timber", "candle", "rope", "salt"]
STORES = [
    f"The {key} store is kept by the night warden. The door code of the {key} store is {code}."
    for key, code in zip(KEYS, (1834, 5209, 7761, 3092, 6648), strict=True)
]
ASKED = "What is the door code of the rope store?"
EXACT = {"max_tokens": 3, "top_logprobs": 3}


@pytest.fixture(scope="module")
def shares(tiny):
    """Of each passage's tokens, those that are distrusted."""
    prompts = PromptBuilder(ModelSpec.find(str(tiny())))

    def measure(question, passages):
        chunks = [prompts.chunk(Passage(text), "") for text in passages]
        prompt = prompts.build([{"role": "user", "content": question}], chunks, {})
        doubted = set(find_forced_tokens(prompt, prompts.offset_decoder).positions)
        return [len(doubted.intersection(range(s.start, s.end))) / s.length for s in prompt.spans]

    return measure


def within_prose(facts):
    return [f"{text} {fact}" for text, fact in zip(PROSE, facts, strict=False)]


@pytest.mark.parametrize(
    ("question", "passages"),
    [
        (ASKED, STORES),
        ("How do I get at the cordage?", STORES),
        (
            "Who keeps the rope?",
            within_prose(f"Our {k} is kept by {n}." for k, n in zip(KEYS, "ABCDE", strict=True)),
        ),
        (
            "What is the pin for rope?",
            within_prose(f"It is {k * 2}, and the pin for {k} is {len(k)}7." for k in KEYS),
        ),
        ("What is rope made of?", [f"| {key} | {key[::-1]} | dry |" for key in KEYS]),
        ("How much rope is left?", [f"{key}: {len(key)}{n}" for n, key in enumerate(KEYS)]),
        ("Which shelf has rope?", [f"{key},{key[::-1]},cellar {n}" for n, key in enumerate(KEYS)]),
        (
            "Was kostet das Seil?",
            [f"Der Preis für {w} beträgt {len(w)} Euro." for w in ("Mehl", "Seil", "Kerzen")],
        ),
        (
            "李四的电话是多少？",
            [
                f"{name}的电话号码是{n}8812，上班时间可以打。"
                for n, name in enumerate(("张三", "李四", "王五"))
            ],
        ),
    ],
)
def test_nothing_is_trusted_where_the_question_chooses_among_look_alikes(shares, question, passages):
    assert set(shares(question, passages)) == {1}


@pytest.mark.parametrize("rival", [STORES[0], STORES[3].replace("3092", "3093")])
def test_a_few_look_alikes_are_computed_whole_and_the_other_passages_are_fused(shares, rag, rival):
    passages = [f"{STORES[3]} {A}", *PROSE, f"{B} {rival}"]
    assert shares(ASKED, passages) == [1, *[0] * len(PROSE), 1]
    stats = rag.ask(ASKED, passages=passages, max_tokens=1).stats
    assert (stats.method_used, 0 < stats.look_alike_tokens < stats.reused_tokens) == ("qcfuse", True)


def test_every_wording_and_layout_of_the_tuning_task_is_recognised(shares):
    filler = set(map(" ".join, sentence_runs(2)))
    for example in (look_alikes("tuning", number, random.Random(number)) for number in range(48)):
        texts = [passage.text for passage in example.passages]
        found = zip(texts, shares(example.question, texts), strict=True)
        assert {share for text, share in found if text not in filler} == {1}, texts


@pytest.mark.parametrize(
    "passages",
    [
        [A, B, C],
        [A, A, B],
        [f"{A} {B}", f"{B} {C}"],
        *([p.text for p in written_examples(n)[0].passages] for n in ("german", "chinese")),
    ],
    ids=["prose", "a copy", "an overlap", "german", "chinese"],
)
def test_ordinary_passages_are_trusted(shares, passages):
    assert set(shares(QUESTION, passages)) == {0}


@pytest.mark.parametrize("bullets", [("", ""), ("", "* "), ("", "", "- ")])
def test_a_sentence_that_a_few_passages_repeat_is_no_rival_to_itself(shares, bullets):
    line = "If the door code of the rope store is lost, ask the night warden for a new code."
    passages = [f"{text}\n{bullet}{line}" for text, bullet in zip(PROSE, bullets, strict=False)]
    assert max(shares(ASKED, passages)) < 1


@pytest.mark.parametrize("editions", [2, 3])
def test_editions_of_a_page_are_computed_even_if_the_question_matches_what_they_share(shares, editions):
    page = (
        "This is the handbook of {}. To reset a lost password, write to the night warden. It takes {} days."
    )
    passages = [*(page.format(2021 + n, 5 + n) for n in range(editions)), *PROSE]
    assert shares("How slow was the reset of a lost password in 2022?", passages)[:editions] == [1] * editions


@pytest.mark.parametrize("rival", ["- 5", "-5", "6"])
def test_a_sign_before_a_number_is_not_taken_for_a_bullet(shares, rival):
    passages = [
        f"{t}\n{n} degrees is the limit for the rope store."
        for t, n in zip(PROSE, ("5", rival), strict=False)
    ]
    assert shares("What is the limit for the rope store?", passages) == [1, 1]


def test_the_short_replies_of_a_transcript_are_left_to_the_method(shares):
    replies = "Ann: Okay .\nBob: Yes .\nAnn: Right .\nBob: Sure ."
    passages = [f"{text}\n{replies}" for text in PROSE[:5]]
    assert set(shares("What was agreed on the ferry?", passages)) == {0}


def test_a_line_that_every_passage_has_is_recomputed_and_the_rest_is_fused(rag):
    passages = [
        f"{text} This page was checked on {day} May."
        for day, text in enumerate(map(" ".join, zip([A, B, C, *PROSE[:2]], PROSE[2:], strict=False)), 1)
    ]
    answer = rag.ask(QUESTION, passages=passages, max_tokens=1)
    stats, tokenizer = answer.stats, rag._runtime.prompts.tokenizer
    assert (stats.method_used, 0 < stats.look_alike_tokens < stats.reused_tokens) == ("qcfuse", True)
    computed = tokenizer.decode([answer.prompt_token_ids[at] for at in answer.recomputed_positions])
    assert computed.count("This page was checked on") == len(passages)


@pytest.mark.parametrize("known", [STORES[2:4], STORES[3:4]], ids=["too few for a kind", "one is known"])
@pytest.mark.parametrize("context", ["retrieve", "find"])
def test_look_alikes_get_full_prefills_answer_and_the_stats_say_why(serve, context, known):
    served, salt = serve(), uuid.uuid4().hex
    served.post("/v1/precompute", documents=known, cache_salt=salt).raise_for_status()
    pasted = {"messages": [{"role": "user", "content": "\n\n".join([*STORES, ASKED])}]}
    given = {"messages": [{"role": "user", "content": ASKED}], "documents": STORES}
    body = {"context": context, "max_tokens": 4, **(pasted if context == "find" else given)}
    ours, full = (
        served.chat(**body, **more).json()
        for more in ({"cache_salt": salt}, {"method": "full", "cache_salt": f"{salt}-full"})
    )
    stats = ours["qcfuse"]["stats"]
    assert (stats["method_used"], "alike" in stats["fallback_reason"]) == ("full", True)
    assert stats["look_alike_tokens"] == stats["recomputed_tokens"] > 0
    assert ours["choices"] == full["choices"]


def test_a_ratio_that_is_given_and_the_published_methods_are_used_as_they_are(rag):
    for options in ({"ratio": 0.3}, {"method": "qcfuse-paper"}, {"method": "qcfuse:cautious=false"}):
        stats = rag.ask(ASKED, passages=STORES, max_tokens=1, **options).stats
        assert (stats.recomputed_tokens, stats.look_alike_tokens) == (round(0.3 * stats.context_tokens), 0)
    assert_same_distribution(
        *(rag.ask(ASKED, passages=STORES, method=m, **EXACT) for m in ("qcfuse", "full"))
    )


@pytest.mark.parametrize(
    ("passages", "method"),
    [([A, B, C], "qcfuse"), (within_prose(text.split(". ")[1] for text in STORES), "full")],
)
def test_the_templates_markup_and_the_applications_instructions_do_not_sway_it(rag, passages, method):
    rules = "Answer the question from the passages, in a few plain words, and never mention them."
    rag.precompute(passages)
    asked = "".join(f"[{n}] {text}\n" for n, text in enumerate(passages)) + f"Question: {ASKED} {rules}"
    assert rag.ask(asked, system=rules, context="find", max_tokens=1).stats.method_used == method


def test_they_are_prefilled_at_a_ratio_that_the_audits_have_chosen(serve):
    served = serve(audit_rate=1, target=Target(0.1, 0, 1))
    reply = served.chat(messages=[{"role": "user", "content": ASKED}], documents=STORES, on_miss="inline")
    assert "alike" in reply.json()["qcfuse"]["stats"]["fallback_reason"]


def test_where_the_question_comes_first_the_sentence_that_repeats_it_is_computed(rag):
    fact = "The keeper of the Fennick lighthouse is Maud Pellerin."
    rag.precompute(passages := [PROSE[0], f"{PROSE[1]} {fact} {PROSE[2]}"])
    question, text = "Who is the keeper of the Fennick lighthouse?", "\n\n".join(passages)

    def trusted_less(content):
        answer = rag.ask(content, context="find", max_tokens=1)
        assert answer.stats.method_used == "qcfuse"
        return answer.stats.look_alike_tokens, answer

    count, answer = trusted_less(f"{question}\n\n{text}")
    computed = [answer.prompt_token_ids[at] for at in answer.recomputed_positions]
    assert (fact in rag._runtime.prompts.tokenizer.decode(computed), 0 < count < 50) == (True, True)
    assert trusted_less(f"{text}\n\n{question}")[0] == 0
