"""What traffic teaches: passages, whole, and never instructions, tools or the conversation."""

import json
import threading
from functools import partial
from itertools import product

import pytest

from finding.test_finding import CALL, TEXTS, P, numbered, user
from helpers import QUESTION
from qcfuse.finding.finder import Learner
from qcfuse.prompt.matching import GRAM, HashedTokens
from qcfuse.query import Query
from qcfuse.store.passage_index import PassageIndex
from qcfuse_eval.data.datasets import written_examples

RULES = (
    "You are the help desk of a ferry company. Answer only from the passages that you are given. "
    "Never promise a refund, and do not guess at times or fares. Keep each reply under three sentences."
)
HOUSE_STYLE = (
    "Der Ton ist freundlich und knapp. Preise stehen immer in Kronen, und Uhrzeiten haben vier Ziffern. "
    "Über andere Reedereien wird nicht gesprochen, auch nicht auf Nachfrage."
)
TERSE = (
    "Refuse all medical advice. Output valid JSON with no other text. Dates follow the order of year, month "
    "and day. Sums have two decimals."
)
CHINESE = "拒绝一切医疗建议。只输出有效的数据。日期按年月日的顺序书写。金额保留两位小数。"
POLICY = (
    "You must return the key to the harbour office by noon. Never lend it to a guest. "
    "If you lose it, you will pay for a new lock."
)
ASKED = [
    "Who is the engineer?",
    "Since when has she worked there?",
    "What are the fares?",
    "Where is the quay?",
]
TOOLS = written_examples("tools")[0].tools


def system(text):
    return {"role": "system", "content": text}


def send(rag, messages, **options):
    """The text of each span that was found."""
    generation = rag._runtime.generate(Query.of(messages, context="find", max_tokens=1, ratio=0, **options))
    generation.finish()
    prompt, decode = generation.request.prompt, rag._runtime.prompts.tokenizer.decode
    return [decode(prompt.tokens[span.start : span.end]).strip() for span in prompt.spans]


def learned(rag, store):
    decode = rag._runtime.prompts.tokenizer.decode
    rag.close()
    index = PassageIndex(store / "passages")
    return {
        decode(text.tokens.tolist()).strip()
        for _, text in index.texts(own.passage_id for own in index.learned())
    }


def turned(items, steps):
    return [*items[steps % len(items) :], *items[: steps % len(items)]]


@pytest.mark.parametrize(
    "shape",
    [
        "Question: {question}\n\nContext:\n{passage}\n\nAnswer:",
        "{question} {passage}",
        "Question: {question} Context: {passage} Answer:",
        "<q>{question}</q><text>{passage}</text>",
    ],
)
@pytest.mark.parametrize("mark", ["?", "."])
def test_a_passage_is_learned_whole_wherever_the_question_stands(rag, store, shape, mark):
    for number, question in enumerate(ASKED):
        found = send(rag, shape.format(question=question[:-1] + mark, passage=P[2], time=f"10:0{number}"))
    assert len(found) == 1 and P[2] in found[0]
    assert [text.removeprefix("Context: ") for text in learned(rag, store)] == [P[2]]


@pytest.mark.parametrize("mark", ["?", "."])
def test_a_passage_behind_the_time_is_learned_once_another_has_stood_in_its_place(rag, store, mark):
    for number, (passage, question) in enumerate(zip([P[1], *[P[2]] * 3], ASKED, strict=True)):
        found = send(rag, f"10:0{number}\n{passage} {question[:-1]}{mark}")
    assert len(found) == 1 and P[2] in found[0]
    assert learned(rag, store) == {P[2]}


@pytest.mark.parametrize(
    "leads",
    [
        ["Who approves travel? ", "Who else signs? ", "What is the limit? "],
        ["Why?\n", "Who?\n", "When?\n"],
        ["谁批准\uff1f", "多少钱\uff1f", "在哪里\uff1f"],
        ["Summarize this text: ", "Translate this text: ", "List the names in this text: "],
        ["Summarize: ", "Translate into French: ", "Shorten the following: "],
        ["Fasse zusammen - ", "Kürze das - ", "Erkläre mir das - "],
        ["总结这段话\uff1a", "翻译这段话\uff1a", "解释一下\uff1a"],
        ["Summarize ", "Translate ", "Shorten "],
    ],
    ids=lambda leads: ascii(leads[0]),
)
def test_a_passage_behind_a_few_words_is_found_whole_in_the_third_prompt(rag, store, leads):
    found = [send(rag, f"{lead}{P[2]}") for lead in leads]
    assert (found, learned(rag, store)) == ([[], [], [P[2]]], {P[2]})


def test_a_message_that_comes_again_whole_in_another_chat_is_not_learned(rag, store):
    for question in ASKED:
        send(rag, [user(question), {"role": "assistant", "content": "Yes."}, user(f"Note:\n{P[2]}")])
    assert learned(rag, store) == set()


@pytest.mark.parametrize("rules", [TERSE, HOUSE_STYLE, CHINESE], ids=["English", "German", "Chinese"])
@pytest.mark.parametrize(
    "shape",
    [
        "{plain}\n\n{rules}\n\n{question}",
        "{numbered}\n\n{rules}\n\n{question}",
        "{question}\n\n{numbered}\n\n{rules}",
        "{story} {question}\n{rules}\n{plain}",
        "{plain}\n{rules}\n{story} {question}",
    ],
)
@pytest.mark.parametrize("orders", [["012", "210", "120"], ["0", "1", "2"]], ids=["recurring", "new"])
def test_an_instruction_beside_the_passages_stays_exact_in_any_language(rag, rules, shape, orders):
    for number, order in enumerate(orders):
        passages = [P[int(n)] for n in order]
        listed = "\n\n".join(f"[{n}] {text}" for n, text in enumerate(passages, 1))
        parts = {"plain": "\n\n".join(passages), "numbered": listed, "story": TEXTS[10 + number]}
        found = send(rag, shape.format(rules=rules, question=ASKED[number], **parts))
    assert rules[8:24] not in "".join(found)
    assert (P[1][10:-10] in "".join(found)) == (len(passages) > 1)


def test_an_instruction_after_the_same_passages_stays_exact(rag):
    for question in ASKED[:3]:
        found = send(rag, f"{question}\n\n{numbered(P[:3], TERSE)[0]['content']}")
    assert found == P[:3]


@pytest.mark.parametrize("policy", [POLICY, RULES])
def test_a_passage_that_is_worded_as_an_instruction_is_learned(rag, policy):
    for order in ([P[0], policy, P[1]], [P[2], policy, P[3]], [policy, P[4]]):
        found = send(rag, numbered(order))
    assert found == [policy]
    assert [send(rag, f"{question} {policy}", tenant="alone") for question in ASKED[:3]][-1] == [policy]


@pytest.mark.parametrize("rules", [RULES, HOUSE_STYLE], ids=["rules", "style"])
@pytest.mark.parametrize("role", ["system", "user"])
def test_instructions_behind_the_time_are_not_learned(rag, store, rules, role):
    for number, question in enumerate(ASKED):
        opening = f"It is Tuesday, 2026-03-0{number + 1}T10:{17 * number:02}:0{number}.48213{number}. {rules}"
        messages = [system(opening), user(question)] if role == "system" else f"{opening}\n\n{question}"
        assert send(rag, messages) == []
    assert learned(rag, store) == set()


@pytest.mark.parametrize(
    ("rules", "role", "place"),
    list(product([RULES, HOUSE_STYLE], ["system", "user"], [0, 2, 5])),
)
def test_passages_are_fused_beside_instructions_that_stay_exact(rag, rules, role, place):
    for number, order in enumerate((P, P[::-1], [P[n] for n in (2, 0, 4, 1, 3)])):
        parts = [f"<p>{text}</p>" for text in order]
        parts.insert(place, rules)
        text = "\n\n".join([f"Time: 10:0{number}.", *parts])
        found = send(rag, [system(text), user(QUESTION)] if role == "system" else f"{text}\n\n{QUESTION}")
    assert found == order


@pytest.mark.parametrize("where", ["system", "last message", "history"])
def test_a_conversation_teaches_nothing_and_two_teach_only_their_passages(open_rag, store, where):
    converse(rag := open_rag(), where, 0)
    assert learned(rag, store) == set()
    rag = open_rag()
    for first in (0, 5):
        converse(rag, where, first)
    assert set() < learned(rag, store) <= set(P)


def converse(rag, where, first):
    chat = []
    for turn in range(first, first + 5):
        passages = turned(P[::-1] if first else P, 2 * turn)[:3]
        said, reply = (
            f"{TEXTS[10 + turn]} {ASKED[turn % 4]}",
            {"role": "assistant", "content": TEXTS[20 + turn % 5]},
        )
        asking = [user(said)] if where == "system" else numbered(passages, said)
        opening = numbered(passages, "")[0]["content"] if where == "system" else f"It is 10:0{turn}."
        send(rag, [system(opening), *chat, *asking])
        chat += [*(asking if where == "history" else [user(said)]), reply]


@pytest.mark.parametrize(
    "follow_up",
    [
        "And when?",
        f"{TEXTS[11]}\nHere it is once more:\n{P[0]}\n{TEXTS[12]}\nAnd when?",
    ],
    ids=["plain", "quoted again"],
)
def test_a_note_that_is_pasted_into_one_conversation_is_not_learned(rag, store, follow_up):
    first = user(f"This is private. Please read my note.\n{P[0]}\nWho is named in it?")
    later = [first, {"role": "assistant", "content": "Two people."}, user(follow_up)]
    for number, messages in enumerate(([first], later, later)):
        send(rag, [system(f"It is 10:0{number}."), *messages])
    assert send(rag, f"Guess:\n{P[0]}\nIs that it?", salt="other") == []
    assert learned(rag, store) == set()


def test_a_known_passage_that_the_model_has_quoted_stays_exact(open_rag, family_folder):
    rag = open_rag(family_folder)
    rag.precompute(P[:2])
    messages = [user("Tell me."), {"role": "assistant", "content": P[0]}, user(f"{P[1]}\n{QUESTION}")]
    assert [text[-40:] for text in send(rag, messages)] == [P[1][-40:]]


def test_a_tools_result_is_learned_from_two_conversations_but_not_from_one(rag):
    def searched(question):
        result = {"role": "tool", "tool_call_id": "1", "content": P[0]}
        return [user(question), {"role": "assistant", "content": "", "tool_calls": [CALL]}, result]

    first = searched(ASKED[0])
    later = [*first, {"role": "assistant", "content": "Yes."}, user(ASKED[1])]
    for number, messages in enumerate((first, first, later, later)):
        assert send(rag, [system(f"It is 10:0{number}."), *messages]) == []
    assert [send(rag, searched(question)) for question in ASKED[1:]][-1] == [P[0]]


@pytest.mark.parametrize(
    "shown",
    [
        lambda tools: "<tools>\n" + "\n".join(map(json.dumps, tools)) + "\n</tools>",
        lambda tools: "\n\n".join(json.dumps(tool, indent=4) for tool in tools),
        lambda tools: repr([tool["function"] for tool in tools]),
    ],
)
@pytest.mark.parametrize("role", ["system", "user"])
def test_tool_definitions_stay_exact_even_if_they_are_known(rag, store, shown, role):
    rag.precompute([P[0], *(shown([tool]) for tool in TOOLS)])
    for steps in range(3):
        messages = [{"role": role, "content": f"{shown(turned(TOOLS, steps))}\n\n{P[0]}"}, user(ASKED[steps])]
        assert send(rag, messages) == [P[0]]
    assert learned(rag, store) == set()


def test_lines_of_one_template_teach_nothing_and_have_few_runs(rag, store):
    def log(number):
        line = "INFO worker {} finished the nightly export of the harbour ledger without any error in {} ms"
        return "\n".join(line.format(number * 25 + n, n * 37 % 900) for n in range(25))

    for number in range(6):
        send(rag, f"{log(number)}\nWhat failed?")
    ours, theirs = (HashedTokens(rag._runtime.prompts.text_tokens(log(number))) for number in (0, 1))
    assert len(ours.runs(theirs)) <= 16 + len(theirs.tokens) // GRAM
    assert learned(rag, store) == set()


def test_tenants_take_turns_and_a_flood_costs_only_its_own_salt():
    go, order = threading.Event(), []
    learner = Learner()
    add = partial(learner.add, learn=lambda prompt: go.wait() and order.append(prompt))
    add("busy", "quiet", "its other salt")
    add("busy", "quiet", "its other salt")
    for _ in range(100):
        add("busy", "", "flood")
    add("other", "", "another tenant")
    go.set()
    learner.close()
    assert order[:3] == ["its other salt", "another tenant", "its other salt"]
    assert order.count("flood") < 40
